"""What sdockerd hands to a job's keeper, and whom it refuses."""

import json
import os

from lab import driving, nodes, overrides

HOLD = "srun {} sdocker run --name held lab/busybox sh -c 'echo job $SLURM_JOB_ID.; cat'"
ASK = "/opt/sdocker/bin/python -c 'from slurm_docker.wire import sdockerd; print(sdockerd.{})'"
LIST_GPUS = "/opt/sdocker/bin/python -c 'from slurm_docker.devices import published; print(published.of_site().gpus)'"


def keeper_of(root, job):
    """The keeper's forks have its name too."""
    return root.out(f"pgrep --oldest --full '^sdocker-keeper {job}'")


def test_the_keeper_is_its_users_and_its_jobs(user, other, root):
    job = user.start("ulimit -c 123; export SECRET=s; " + HOLD.format("")).expect(r"job (\d+)\.")[1]
    proc = nodes.path("node1", f"/proc/{keeper_of(root, job)}")
    status = dict(line.split(":", 1) for line in (proc / "status").read_text().splitlines())
    assert {*status["Uid"].split()} == {str(user.uid)} and int(status["CapPrm"], 16) == 0
    assert {*status["Groups"].split()} == {*user.out("id -G").split()}
    assert "/step_extern" in (proc / "cgroup").read_text()
    assert str(123 * 1024) in (proc / "limits").read_text()
    held = [os.readlink(path) for path in (proc / "fd").iterdir()]
    assert not [path for path in held if "/private" in path or "sdockerd.log" in path]
    name = f"{job}.{user.uid}.{user.uid}"
    for path in (f"/run/sdocker/keepers/{name}", f"/var/cache/sdocker/jobs/sdocker-job-{name}"):
        assert user.run(f"test -w {path}").returncode == 0 and other.run(f"test -r {path} -o -w {path}").returncode == 1


def test_tasks_that_ask_at_once_get_one_keeper(user):
    script = f"{ASK.format('start_keeper()')}; stat -c %i /run/sdocker/keepers/$SLURM_JOB_ID.*"
    user.write("script", script)
    lines = user.out("srun -n4 sh script").split()
    assert lines.count("True") == 4 and len({*lines}) == 2


def test_only_a_job_gets_a_keeper_but_anyone_a_namespace(user):
    assert "only inside a Slurm job" in user.run(ASK.format("start_keeper()")).stderr
    maps = user.out(ASK.format("make_namespace()[1]"))
    assert all(f"({group}, {group}, 1)" in maps for group in user.out("id -G").split())
    assert "user namespace" in user.run(f"unshare --user --map-current-user {ASK.format('make_namespace()')}").stderr


def test_the_nodes_gpus_are_published_beyond_the_device_filter(user, root):
    root.out("rm -f /run/sdocker/gpus.json")
    assert user.out(f"srun --gres=gpu:1 {LIST_GPUS}").count("uuid=") == 4
    driving.service("stop", "sdockerd")
    try:
        assert user.out(f"srun --gres=gpu:1 {LIST_GPUS}").count("uuid=") == 4
    finally:
        driving.service("start", "sdockerd")


def test_one_users_open_connections_do_not_keep_another_out(user, other):
    hold = """
import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(3)]
for each in held:
    each.connect("/run/sdocker/socket")
print(held[-1].recv(4096), flush=True)
sys.stdin.read()
"""
    user.write("hold.py", hold)
    with overrides.policy("[limits]\nconnections_per_user = 2"):
        flood = user.start("python3 hold.py")
        flood.expect("you have 2 requests open")
        assert "lab/busybox" in other.out("sdocker images")
        flood.finish()
    assert "lab/busybox" in user.out("sdocker images")


def test_admin_ps_lists_every_users_containers(user, other, root):
    jobs = [each.start(HOLD.format("--gres=gpu:1")).expect(r"job (\d+)\.")[1] for each in (user, other)]
    rows = json.loads(root.out("sdocker admin ps --json"))["containers"]
    found = [(str(row["job"]), row["user"], row["name"], row["state"], len(row["gpus"])) for row in rows]
    assert found == [(jobs[0], "user1", "held", "running", 1), (jobs[1], "user2", "held", "running", 1)]
    assert f"{jobs[0]}.0" in root.out("sdocker admin ps")
    user.refused("sdocker admin ps", "only root")


def test_a_work_directory_of_an_earlier_release_is_opened_to_users(user, root):
    root.out("mkdir -m 700 /var/cache/sdocker/work")
    try:
        with overrides.policy('[images]\nwork_directory = "/var/cache/sdocker/work"'):
            job = user.start(HOLD.format(""))
            number = job.expect(r"job (\d+)\.")[1]
            assert root.out("ls /var/cache/sdocker/work") == f"sdocker-job-{number}.{user.uid}.{user.uid}"
            assert job.finish() == 0
            driving.until(lambda: not root.out("ls /var/cache/sdocker/work"), "the directory to go")
    finally:
        root.out("rm -r /var/cache/sdocker/work")
