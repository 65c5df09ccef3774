"""Tasks go on when the node's daemons are stopped, killed or restarted."""

import pytest
from lab import cleanup, driving, nodes, overrides

ECHO = "lab/busybox sh -c 'echo up; cat; exit 5'"


@pytest.mark.parametrize(("action", "daemon"), [("stop", "sdockerd"), ("kill", "sdockerd"), ("stop", "dockerd")])
def test_tasks_exec_and_logs_go_on_without_a_daemon(user, action, daemon):
    script = """
        sdocker tag lab/busybox mine
        sdocker run -d --name server lab/busybox sh -c \\
            'echo before; until [ -e go ]; do sleep 0.1; done; echo after; until [ -e end ]; do sleep 0.1; done; exit 3'
        sdocker logs -f server > followed & sdocker exec server sh -c 'echo entered; cat; echo left'
        touch go; sdocker exec server echo again; sdocker run --rm mine echo new
        until grep -q after followed; do sleep 0.1; done
        touch end; sdocker wait server; wait; sdocker logs server
    """
    user.write("script", script)
    task, job = user.start(f"srun sdocker run {ECHO}"), user.start("srun bash script")
    task.expect("up")
    job.expect("entered\n")
    user.wait_for("before", "followed")
    driving.service(action, daemon)
    try:
        assert task.finish() == 5 and "sdocker" not in task.seen.partition("up\n")[2]
        assert job.finish() == 0 and job.seen.endswith("entered\nleft\nagain\nnew\n3\nbefore\nafter\n")
    finally:
        driving.service("start", daemon)
    assert user.read("followed") == "before\nafter\n"


def test_a_restarted_sdockerd_finds_the_keeper_and_logs_its_containers(user):
    job = user.start("srun sh -c 'sdocker run -d --name a lab/busybox sleep 600; echo job $SLURM_JOB_ID.; cat'")
    number = job.expect(r"job (\d+)\.")[1]
    driving.service("kill", "sdockerd")
    driving.service("start", "sdockerd")
    assert user.out(f"srun --jobid={number} --overlap sh -c 'sdocker exec a echo in; sdocker rm -f a'") == "in\na"
    job.finish()
    cleanup.settle()
    assert nodes.path("node1", "/var/log/sdocker/audit.log").read_text().count(f'"job": {number},') == 1


def test_sdockerd_starts_with_a_broken_policy_and_gives_the_reason(user):
    with overrides.policy("[images]\nalow = []"):
        driving.service("restart", "sdockerd")
        user.refused("srun sdocker run lab/busybox true", "images.alow", "did you mean allow?")
    assert user.out("srun sdocker run lab/busybox echo mended") == "mended"


def test_a_stop_by_the_user_blames_nobody(user):
    script = "sdocker run -d --name a lab/busybox sleep 600 > id; sdocker stop a; sdocker logs a 2>&1"
    assert user.job(script) == ["a"]


def test_a_step_saves_after_a_restart_of_sdockerd(user):
    job = user.start(
        "srun --container-image=lab/busybox --container-save=./a.sqsh sh -c 'echo in > /tmp/f; echo up; cat'"
    )
    job.expect("up")
    driving.service("restart", "sdockerd")
    assert job.finish() == 0, job.seen
    assert user.out("rdsquashfs --cat tmp/f a.sqsh") == "in"
