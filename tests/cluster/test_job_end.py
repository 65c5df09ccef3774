"""A job's end, its signals and a keeper's death, as its containers meet them."""

import pytest
from lab import driving, overrides

# It needs its image, and some time, after its signal.
SERVICE = """
trap 'sleep 1; ls /usr/bin/perl > stopped; exit' $1
echo up > up
while :; do sleep 0.1; done
"""
START = """
sdocker run lab/busybox true
sdocker run -d --stop-signal USR2 lab/debian sh service USR2 > id
until [ -e up ]; do sleep 0.1; done
"""
KEEPER = "$(pgrep --oldest -u $UID -x sdocker-keeper)"


@pytest.mark.parametrize("ending", ["exit", "scancel", pytest.param("time limit", marks=pytest.mark.slow)])
def test_a_service_gets_its_stop_signal_and_its_time(either, root, ending):
    either.write("service", SERVICE)
    job = either.batch(START if ending == "exit" else f"{START} sleep 600", "--time=5")
    either.wait_for("up", "up")
    if ending == "scancel":
        either.out(f"scancel {job}")
    if ending == "time limit":
        root.out(f"scontrol update job={job} EndTime=now+1")
        # Slurm looks at time limits twice a minute.
        root.out(f"for _ in $(seq 60); do grep -q LIMIT {either.directory}/out && break; sleep 1; done")
    assert "sdocker" not in either.wait_job(job)
    assert either.read("stopped") == "/usr/bin/perl\n"


RESTARTED = """
import docker, os
script = "trap 'echo stop >> events; exit 1' TERM; echo start >> events; while :; do sleep 0.1; done"
options = {"working_dir": "/here", "volumes": [f"{os.getcwd()}:/here"], "network_mode": "none"}
docker.from_env().containers.run(
    "lab/busybox", ["sh", "-c", script], name="always", detach=True, restart_policy={"Name": "always"}, **options
)
"""


@pytest.mark.parametrize("ending", ["exit", "scancel"])
def test_a_restart_policy_ends_with_the_job(either, ending):
    """The first stop is the control. The slow service keeps the job going for longer than a restart takes."""
    either.write("service", SERVICE)
    either.write("restarted.py", RESTARTED)
    script = f"""{START}
    await() {{ until [ "$(grep -c start events)" = $1 ]; do sleep 0.1; done; }}
    touch events; sdocker as-docker /opt/sdocker/bin/python restarted.py; await 1
    kill $(sdocker top always -o pid,args | awk '/echo start/ {{print $1; exit}}'); await 2
    echo restarted; {"sleep 600" if ending == "scancel" else ""}
    """
    job = either.batch(script)
    either.wait_for("restarted\n")
    if ending == "scancel":
        either.out(f"scancel {job}")
    either.wait_job(job)
    assert either.read("events").split() == ["start", "stop", "start", "stop"]
    assert either.read("stopped") == "/usr/bin/perl\n"


def test_a_service_on_another_node_is_stopped_when_salloc_ends(either):
    either.write("service", SERVICE)
    either.write("script", "srun sdocker run -d lab/debian sh service TERM; until [ -e up ]; do sleep 0.1; done")
    either.out("salloc --quiet --nodelist=node2 bash script")
    either.wait_for("perl", "stopped")


def test_the_image_outlasts_signals_and_the_sigterm_before_a_checkpoint(either):
    """Here Slurm signals every process, so the keeper and the image's servers get each signal too."""
    either.write("task", f"trap 'echo got >> signals' USR1 HUP INT\n{SERVICE}")
    with overrides.reconfigured("/etc/slurm/cgroup.conf", lambda text: text + "SignalChildrenProcesses=yes\n"):
        job = either.batch("sdocker run lab/debian true; srun sdocker run --pid host lab/debian bash task TERM")
        either.wait_for("up", "up")
        for count, name in enumerate(("USR1", "HUP"), 1):
            either.out(f"scancel --signal={name} {job}")
            either.wait_for("got\n" * count, "signals")
        either.out(f"scancel {job}")
        either.wait_job(job)
    assert either.read("stopped") == "/usr/bin/perl\n"


def test_containers_outlast_a_signal_to_the_job_by_more_than_killwait(user):
    """The control is a job without containers, whose extern step that signal ends."""
    task = "sh -c 'trap : USR1; echo up; until [ -e go ]; do sleep 0.1; done; ls /bin/sh'"
    job = user.batch(f"srun sdocker run lab/debian {task}")
    control = user.batch(f"srun {task}")
    user.wait_for("up\nup\n")
    user.out(f"scancel --signal=USR1 {job}; sleep 1; scancel --signal=USR1 {control}")
    driving.until(lambda: user.run(f"pgrep -f '^slurmstepd: .{control}.extern'").returncode, "the control's step")
    user.write("go", "")
    user.wait_job(control)
    assert user.wait_job(job).count("/bin/sh\n") == 2


def test_a_killed_keeper_ends_its_containers_and_the_next_run_works(either):
    script = f"""
    sdocker run -d --name c lab/busybox sleep 6543 > id
    sdocker run lab/busybox sh -c 'touch up; exec sleep 6543' 2> said &
    until [ -e up ]; do sleep 0.1; done
    sdocker logs other 2> control || true
    kill -KILL {KEEPER}
    wait $! || echo $?
    while pgrep -u $UID -f '^sleep 6543|squashfus[e]' > /dev/null; do sleep 0.1; done
    sdocker exec c true 2> later || true
    sdocker run --name c lab/busybox echo again
    """
    assert either.job(script) == ["137", "again"]
    assert "keeper on the node has died" in either.read("said")
    assert "earlier keeper of this job on the node has died" in either.read("later")
    assert "No such container" in either.read("control") and "keeper" not in either.read("control")


def test_sdockerd_passes_on_that_the_node_allows_no_user_namespace(docker, user):
    user.program("no_userns.c")
    unit, wrapped = "/etc/systemd/system/sdockerd.service", f"ExecStart={user.directory}/no_userns "
    with overrides.reconfigured(unit, lambda text: text.replace("ExecStart=", wrapped), "sdockerd"):
        done = docker.run("srun sdocker run lab/busybox ls /.dockerenv")
        assert done.stdout == "/.dockerenv\n" and "using direct mode" in done.stderr, done.stderr
        user.refused("srun sdocker run lab/busybox true", "user namespace", "doctor")


def test_a_restarting_sdockerd_never_leads_to_direct_mode(docker):
    docker.out("sdocker tag lab/busybox stored")
    driving.service("stop", "sdockerd")
    try:
        done = docker.run("srun sdocker run stored sh -c 'grep -c step_ /proc/self/cgroup'")
    finally:
        driving.service("start", "sdockerd")
    assert int(done.stdout) and "direct" not in done.stderr


@pytest.mark.parametrize("is_back", [True, False])
def test_the_next_start_sweeps_a_keeper_that_was_killed_while_sdockerd_was_down(docker, is_back):
    docker.out("sdocker tag lab/busybox stored; SDOCKER_MODE=direct srun sdocker run lab/busybox true")
    left = "ls /tmp/sdocker-$UID /var/tmp/sdocker-$UID"
    driving.service("stop", "sdockerd")
    try:
        task = docker.start("srun sdocker run stored sh -c 'echo job $SLURM_JOB_ID.; sleep 600'")
        job = task.expect(r"job (\d+)\.")[1]
        docker.out(f"kill -KILL {KEEPER}")
        task.finish()
        before = docker.out(left).split()
        if is_back:
            driving.service("start", "sdockerd")
        docker.out("srun sdocker run stored true")
    finally:
        driving.service("start", "sdockerd")
    after = docker.out(left).split()
    assert [sum(name.startswith(job) for name in names) for names in (before, after)] == [2, 0]
    assert "calls" in after, "direct mode's directory has gone"


def test_a_sites_keeper_leaves_with_the_first_step_only_if_nothing_is_lost(user):
    gone = 'while pgrep -f "^sdocker-keeper $SLURM_JOB_ID" > /dev/null; do sleep 0.1; done'
    later = "srun sdocker logs other 2> said; srun sdocker run lab/busybox echo again"
    user.write("removed", f"srun sdocker run --rm lab/busybox true; {gone}; {later}")
    user.write("kept", "srun sdocker run lab/busybox true; sleep 0.5; srun sdocker ps -aq | wc -l")
    assert user.out("salloc --quiet bash removed; salloc --quiet bash kept") == "again\n1"
    assert "No such container" in user.read("said") and "has died" not in user.read("said")
