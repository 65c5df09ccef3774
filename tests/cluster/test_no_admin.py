"""A user with no range and no Docker, on nodes with no sdockerd, and where that user's keeper lives."""

from lab import cleanup, nodes, overrides

STEP = "grep -o 'step_[a-z0-9]*' | sort -u"
# Prints the step of each of the user's processes that serve an image. Those are a keeper's children.
HOMES = f"for pid in $(pgrep -u $UID squashfuse); do cat /proc/$pid/cgroup; done | {STEP}"
SERVICE = """
srun -n1 --gres=gpu:1 sdocker run -d --name c lab/debian sh -c 'echo kept > /tmp/f; nvidia-smi -L; sleep 600' > id
until srun -n1 sdocker logs c | grep -q GPU; do sleep 0.1; done
srun -n1 sdocker exec c cat /tmp/f
srun -n1 sdocker logs c | wc -l
squeue --steps --noheader --format=%j | grep sdocker-
srun --exclusive --gres=gpu:2 nvidia-smi -L | wc -l
"""


def test_each_rank_on_two_nodes_has_its_own_gpu(alone):
    launch = "ON= srun -N2 -n4 --gpus-per-task=1 --label"
    native = sorted(alone.out(f"{launch} nvidia-smi -L").splitlines())
    assert len(native) == 4
    assert sorted(alone.out(f"{launch} sdocker run lab/debian nvidia-smi -L").splitlines()) == native


def test_a_service_outlives_its_step_under_sbatch_and_salloc(alone):
    expected = ["kept", "1", "sdocker-keeper", "2"]
    assert alone.job(SERVICE, "--gres=gpu:2") == expected
    assert alone.out("salloc --quiet --gres=gpu:2 bash job").splitlines() == [*expected, "finished"]


def test_each_node_has_its_own_service(alone):
    script = """
    srun sdocker run -d --name c lab/busybox sh -c 'hostname > /tmp/f; sleep 600' > id
    srun sdocker exec c sh -c 'until cat /tmp/f 2> /dev/null; do sleep 0.1; done' | sort
    """
    assert alone.job(script, "-N2 --nodelist=node1,node2") == ["node1", "node2"]


def test_a_task_uses_only_a_keeper_that_outlasts_it(alone):
    alone.write("homes", f"echo $({HOMES})")
    alone.write(
        "look",
        "sdocker run lab/busybox sh -c 'echo; cat' < <(until [ -e seen ]; do sleep 0.1; done) | "
        "{ read; bash homes; touch seen; }; rm seen",
    )
    script = """
    srun bash look; bash homes
    bash look; bash homes
    srun bash look
    sdocker run --name c lab/busybox true; srun bash look
    """
    # A step's keeper goes with its container. The batch step's stays, but a cancelled script would take it along.
    assert alone.job(script) == ["step_0", "", "step_batch", "step_batch", "step_1 step_batch", "step_2 step_batch"]


def test_a_container_is_still_found_once_the_job_has_a_keeper_of_its_own(either):
    script = """
    sdocker run lab/busybox sh -c 'echo > up; exec sleep 600' &
    until [ -e up ]; do sleep 0.1; done
    first=$(sdocker ps -q)
    sdocker run -d --name service lab/busybox sleep 600 > /dev/null
    sdocker ps -q | wc -l
    sdocker exec $first echo found
    sdocker stop -t 0 $(sdocker ps -q) | wc -l
    wait
    sdocker ps -q | wc -l
    """
    assert either.job(script) == ["2", "found", "2", "0"]


def test_a_steps_keeper_is_gone_before_its_last_task(alone):
    """Slurm sleeps for a second if a step's tasks leave a process behind."""
    script = """
    others() { for pid in $(pgrep -u $UID -f 'sdocker|squashfuse'); do grep -ls step_ /proc/$pid/cgroup; done; }
    for line in "run lab/busybox true" "run --pid host lab/busybox false" "ps -q" "logs none"; do
        sdocker $line 2> /dev/null; others
    done
    ls -A /tmp/sdocker-$UID | grep "^$SLURM_JOB_ID[.-]"
    (exec -a sdocker sleep 600) & until [ "$(others)" ]; do sleep 0.1; done; kill $!; echo control
    """
    alone.write("task", script)
    assert alone.out("srun bash task") == "control"


def test_the_next_start_sweeps_what_a_killed_keeper_has_left(alone):
    job = alone.start("srun sdocker run lab/busybox sh -c 'mkdir -m 0 /d; echo job $SLURM_JOB_ID.; sleep 600'")
    number = job.expect(r"job (\d+)\.")[1]
    alone.out("kill -KILL $(ps -o ppid= -p $(pgrep -u $UID squashfuse))")
    job.finish()
    cleanup.settle()
    left = f"ls -A /tmp/sdocker-$UID | grep -c '^{number}[.-]'; true"
    assert alone.out(left) != "0"
    alone.out("srun sdocker run lab/busybox true")
    assert alone.out(left) == "0"


def test_pull_commit_push_save_and_load(alone):
    with overrides.image("node1:5000/test/alone", "echo pulled > /a"):
        nodes.admin("node1", "docker", "push", "node1:5000/test/alone")
    script = """
    sdocker pull node1:5000/test/alone > /dev/null
    srun sdocker run --name c -u 0 node1:5000/test/alone sh -c 'echo committed > /b'
    srun sdocker commit c node1:5000/test/alone:2 > /dev/null
    sdocker push node1:5000/test/alone:2 > /dev/null
    sdocker save node1:5000/test/alone:2 > saved.tar
    SDOCKER_STORE=$PWD/pulled srun sdocker run node1:5000/test/alone:2 cat /a /b
    SDOCKER_STORE=$PWD/loaded sdocker load < saved.tar > /dev/null
    SDOCKER_STORE=$PWD/loaded srun sdocker run --pull never node1:5000/test/alone:2 cat /a /b
    """
    assert alone.job(script) == ["pulled", "committed"] * 2


def test_direct_mode_is_chosen_only_without_user_namespaces(docker, other):
    for user in (docker, other):
        user.program("no_userns.c")
    with overrides.no_admin():
        done = docker.run("srun setpriv --no-new-privs ./no_userns sdocker run lab/busybox ls /.dockerenv")
        assert done.stdout == "/.dockerenv\n" and "using direct mode" in done.stderr, done.stderr
        other.refused(
            "srun setpriv --no-new-privs ./no_userns sdocker run lab/busybox true", "user namespace", "doctor"
        )
