"""Things go wrong. After each test, as after all, nothing is left and no node is drained."""

import contextlib
import json
import secrets

import pytest
from lab import cleanup, driving, nodes, overrides

RUN = "srun sdocker run"
ECHO = "lab/busybox sh -c 'echo up; cat; exit 5'"


def test_sdockerd_killed_in_the_middle_of_starts(user):
    # The last start comes after the last kill, however fast or slow the others are.
    script = """
    echo go
    until [ -e end ]; do sdocker run --rm lab/busybox echo ran $((++tries)); done
    sdocker run lab/busybox echo tried $tries
    """
    user.write("script", script)
    job = user.start("srun bash script")
    job.expect("go")
    for delay in (0.1, 0.25, 0.4):
        user.out(f"sleep {delay}")
        driving.service("kill", "sdockerd")
        driving.service("start", "sdockerd")
    user.write("end", "")
    tries = int(job.expect(r"tried (\d+)\n")[1])
    # Each ran once or said why not.
    ran = [line for line in job.seen.splitlines() if line.startswith("ran")]
    assert job.finish() == 0 and len(set(ran)) == len(ran) == tries - job.seen.count("sdocker: error"), job.seen


def test_dockerd_killed(user):
    job = user.start(f"{RUN} {ECHO}")
    job.expect("up")
    driving.service("kill", "dockerd")
    try:
        assert user.out(f"{RUN} lab/busybox echo new") == "new"
        assert job.finish() == 5
    finally:
        driving.service("start", "dockerd")


def test_dockerd_hung(user, direct):
    job = user.start(f"srun --gres=gpu:1 sdocker run {ECHO}")
    job.expect("up")
    with overrides.policy("[docker]\ntimeout_seconds = 2"):
        driving.service("pause", "dockerd")
        try:
            direct.refused(f"{RUN} lab/busybox true", "did not answer")
            user.refused(f"{RUN} lab/busybox true", "did not answer")
            assert job.finish() == 5
            driving.cancel_jobs()
        finally:
            driving.service("resume", "dockerd")


def test_nvml_hung(user, root):
    job = user.start(
        "srun --gres=gpu:1 bash -c 'echo ready; read; sdocker run lab/debian true; "
        "CUDA_VISIBLE_DEVICES= sdocker run lab/debian echo no GPU'"
    )
    job.expect("ready")
    with overrides.policy("[gpus]\nnvml_timeout_seconds = 1"), overrides.replaced("/run/lab/nvml-hangs", ""):
        root.out("touch /dev/nvidiactl")  # As a reloaded driver would, this outdates the cached inventory.
        job.finish()
    assert "driver did not answer" in job.seen and job.seen.endswith("no GPU\n")
    assert "GPU-" in user.out("srun --gres=gpu:1 sdocker run lab/debian nvidia-smi -L")


@contextlib.contextmanager
def registry(user, fault, megabytes=4):
    path = f"test/{secrets.token_hex(4)}"
    with overrides.image(f"node1:5000/{path}", f"head -c {megabytes}000000 /dev/urandom > /large"):
        nodes.admin("node1", "docker", "push", f"node1:5000/{path}")
    user.program("bad_registry.py")
    server = user.start(f"python3 bad_registry.py {fault}")
    port = server.expect(r"port (\d+)\.")[1]
    try:
        yield f"node1:{port}/{path}", server
    finally:
        server.finish()


@pytest.mark.parametrize(
    ("fault", "words"),
    [("stall", "nothing arrived for 2 s"), ("corrupt", "damaged"), ("429", "limits pulls")],
)
def test_a_bad_registry(user, fault, words):
    # The corrupt registry pauses until the file `errors` shows that all ranks have come.
    seconds = 2 if fault == "stall" else 30
    policy = f"[images]\npull_stall_seconds = {seconds}"
    with registry(user, fault) as (name, server), overrides.policy(policy):
        errors = user.refused(f"set -o pipefail; srun -n4 sdocker run {name} true 2>&1 | tee errors >&2", words)
    assert errors.count("pulling") == 1 and errors.count("sdocker: error") == 4
    # One pull asks three times for the manifest, twice for the config and once for each layer.
    assert server.seen.count("GET /v2/test") <= 7
    assert name not in user.out("sdocker images") and user.out("find ~/.local/share/sdocker -name '*.sqsh'") == ""


def test_a_slow_pull_shows_progress_and_can_be_cancelled(user):
    with registry(user, "slow") as (name, _):
        first = user.start(f"srun --job-name=impatient sdocker run {name} true")
        first.expect("pulling")
        second = user.start(f"{RUN} {name} echo got it")
        second.expect("waiting for")
        user.out("scancel --signal=KILL --name=impatient")
        assert second.finish() == 0 and "got it" in second.seen and "iB of " in second.seen


def test_an_ended_container_does_not_keep_the_disk_full(user, root):
    script = """
    sdocker run --name small lab/busybox touch /f; sdocker cp small:/f f
    sdocker run --name large lab/busybox cp /dev/zero /f 2>&1 | grep -o 'No space' || true
    until [ $(df --output=avail -m /small | tail -1) -gt 30 ]; do sleep 0.1; done
    sdocker run lab/busybox echo next
    sdocker cp large:/f f 2>&1 | grep -o 'full disk' || true
    """
    root.out("mkdir /small; mount -t tmpfs -o size=40m,mode=755 tmpfs /small")
    try:
        with overrides.policy('[images]\nwork_directory = "/small"\nmin_free_space = "8m"'):
            assert user.job(script) == ["No space", "next", "full disk"]
            cleanup.settle()
    finally:
        root.out("umount --lazy /small; rmdir /small")


STUBBORN = (
    'srun --gres=gpu:1 sdocker run --name train lab/debian bash -c \'trap "" TERM; '
    "echo start ${SLURM_RESTART_COUNT:-0}.; sleep 600'"
)


def test_time_limit(user, root):
    job = user.batch(STUBBORN, "--gres=gpu:1 --time=5")
    user.wait_for("start 0.")
    root.out(f"scontrol update job={job} EndTime=now+1")
    # Slurm looks at time limits twice a minute.
    root.out(f"for _ in $(seq 60); do grep -q LIMIT {user.directory}/out && break; sleep 1; done")
    assert "TIME LIMIT" in user.wait_job(job)


def test_requeue(user, root):
    job = user.batch(STUBBORN, "--gres=gpu:1 --requeue")
    user.wait_for("start 0.")
    root.out(f"scontrol requeue {job}")
    driving.until(lambda: user.out(f"squeue --noheader --jobs={job} --format=%t") == "PD", "the requeue")
    cleanup.settle()
    root.out(f"for _ in $(seq 60); do grep -q 'start 1' {user.directory}/out && break; sleep 1; done")
    user.wait_for("start 1.")


def test_preemption_of_an_interactive_job(user, other):
    shell = user.terminal(
        "a=$(stty -g); srun --gres=gpu:4 --pty sdocker run -it lab/debian bash --norc; "
        "[ $a = $(stty -g) ]; echo same=$?"
    )
    shell.expect(r"\$ ")
    assert other.out("srun --partition=urgent --gres=gpu:4 sdocker run lab/debian nvidia-smi -L").count("GPU-") == 4
    shell.expect("same=0")


def test_job_container_tmpfs(user, direct, root):
    with (
        overrides.replaced("/etc/slurm/job_container.conf", "AutoBasePath=true\nBasePath=/var/spool/jobtmp\n"),
        overrides.reconfigured("/etc/slurm/slurm.conf", lambda text: text + "JobContainerType=job_container/tmpfs\n"),
    ):
        private = "echo private > /tmp/f; echo shared > /dev/shm/f;"
        assert (
            user.out(f"srun bash -c '{private} sdocker run -v /tmp:/t --ipc host lab/busybox cat /t/f /dev/shm/f'")
            == "private\nshared"
        )
        assert root.run("ls /tmp/f /dev/shm/f").stdout == ""
        assert direct.out(f"{RUN} lab/busybox echo works") == "works"
        direct.refused(f"{RUN} -v /tmp:/t lab/busybox true", "private to this job")


def test_a_root_squashed_home(user, docker, root):
    root.program("squash.py")
    root.out(
        "mkdir -p /export/home/data /nfs; echo in > /export/home/data/f; "
        "chown -R user1: /export/home; chmod 700 /export/home"
    )
    root.out("python3 squash.py /export /nfs </dev/null >/dev/null 2>&1")
    try:
        assert "Permission denied" in root.run("cat /nfs/home/data/f").stderr
        assert (
            "permission denied"
            in docker.run("docker run --rm -u 2001 -v /nfs/home/data:/d lab/busybox cat /d/f").stderr
        )
        flags = "-v ./data:/d -v ./new:/d/nested -w /d/made"
        assert (
            user.out(f"cd /nfs/home; {RUN} {flags} lab/busybox sh -c 'cat ../f; echo out > ../nested/g; pwd'")
            == "in\n/d/made"
        )
        assert user.out(f"cd /nfs/home/new; {RUN} lab/busybox cat g") == "out"
    finally:
        root.out("umount --lazy /nfs; rm -r /export /nfs")


def test_bad_and_flooding_requests_leave_others_alone(user, other):
    user.program("flood.py")
    with overrides.policy("[limits]\nconnections_per_user = 20"):
        flood = user.start("/opt/sdocker/bin/python flood.py")
        try:
            flood.expect("flooding")
            assert other.out("srun --gres=gpu:1 sdocker run lab/debian nvidia-smi -L").count("GPU-") == 1
        finally:
            status = flood.finish()
    assert status == 0
    answers = " ".join(json.loads(flood.seen.splitlines()[-1]))
    for words in ("the limit is", "not in sdocker's format", "too many descriptors", "the site's limit"):
        assert words in answers


def test_users_cannot_reach_each_other(user, other):
    victim = other.start(
        "srun --gres=gpu:1 sdocker run --name same --pid host -e SECRET=x lab/busybox sh -c 'echo x > /tmp/f; "
        "echo pid $$.; cat; exit 5'"
    )
    pid = victim.expect(r"pid (\d+)\.")[1]
    tries = (
        f"kill {pid}; cat /proc/{pid}/environ; ls /proc/{pid}/root/tmp; ls /host/var/cache/sdocker/jobs/*.2002; "
        "cat /host/var/log/sdocker/audit.log; ls /host/home/user2"
    )
    done = user.run(f"{RUN} --name same --pid host -v /:/host lab/busybox sh -c '{tries}'")
    assert done.stdout == "" and done.stderr.count("Permission denied") == 5 and "not permitted" in done.stderr
    assert "permission denied" in user.run("docker ps").stderr
    user.refused(f"{RUN} --pid container:same lab/busybox true")
    assert victim.finish() == 5
