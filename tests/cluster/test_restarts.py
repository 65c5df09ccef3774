"""Tasks go on, or say why not, when the node's daemons restart or their disk is full."""

import contextlib
import json

import pytest
from lab import cleanup, driving, nodes, overrides

RECORDS = "/var/lib/sdocker/containers"
ECHO = "lab/busybox sh -c 'echo up; cat; exit 5'"


def after_the_reaper_has_looked(docker):
    """It goes through the records, then the strays in any order. Only a second search shows that the first is over."""
    stray = "sdocker-1-0123456789ab"
    for cause_a_search in (
        lambda: driving.service("start", "sdockerd"),
        # To sdockerd, this is a restart of Docker.
        nodes.path("node1", "/run/docker.sock").touch,
    ):
        docker.out(f"docker create --name {stray} --label sdocker.job=1 lab/busybox")
        cause_a_search()
        driving.until(lambda: stray not in cleanup.containers(), "the reaper")


@pytest.mark.parametrize("change", [{"added_later": 1}, {"version": 99}], ids=["key", "version"])
def test_a_later_releases_record_ends_no_task(user, docker, change):
    job = user.start(f"srun sdocker run {ECHO}")
    job.expect("up")
    driving.service("stop", "sdockerd")
    (record,) = nodes.path("node1", RECORDS).iterdir()
    record.write_text(text := json.dumps(json.loads(record.read_text()) | change))
    after_the_reaper_has_looked(docker)
    assert record.read_text() == text
    log = nodes.path("node1", "/var/log/lab/sdockerd.log").read_text()
    assert (f"can't read {RECORDS}/{record.name}" in log) == ("version" in change)
    job.process.stdin.write(b"still here\n")
    assert job.finish() == 5 and "still here" in job.seen


def test_control_a_container_with_no_record_is_ended(user, docker):
    job = user.start(f"srun sdocker run {ECHO}")
    job.expect("up")
    driving.service("stop", "sdockerd")
    next(nodes.path("node1", RECORDS).iterdir()).unlink()
    after_the_reaper_has_looked(docker)
    assert job.finish() == 137


@contextlib.contextmanager
def small_disk_for_records(root):
    root.out(f"mount -t tmpfs -o size=64k,mode=700 tmpfs {RECORDS}")
    try:
        yield lambda: root.out(f"cat /dev/zero > {RECORDS}/.filler; true")
    finally:
        root.out(f"umount --lazy {RECORDS}")


def test_ending_and_removing_need_no_free_space(user, root):
    script = """
        sdocker run -d --name hog lab/busybox sleep 600; sdocker run -d --name other lab/busybox sleep 600
        echo started; read
        sdocker run lab/busybox true
        sdocker rm -f hog; sdocker stop other; sdocker ps -a --format '{{.Names}} {{.State}}'; sdocker rm other
        echo done; read
    """
    with small_disk_for_records(root) as fill:
        user.write("script", script)
        job = user.start("srun bash script")
        job.expect("started")
        fill()
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        # The control: the disk is too full for a start.
        job.expect("No space left.*\n.*\nhog\nother\nother exited\nother\ndone")
        assert root.out(f"ls -A {RECORDS}") == ".filler"
        job.finish()


def test_tasks_exec_and_logs_go_on_while_docker_restarts(user):
    script = """
        sdocker run -d --name server lab/busybox sh -c \\
            'echo before; until [ -e go ]; do sleep 0.1; done; echo after; until [ -e end ]; do sleep 0.1; done; exit 3'
        sdocker logs -f server > followed & sdocker exec server sh -c 'echo entered; cat; echo left'
        touch go; sdocker exec server echo again
        until grep -q after followed; do sleep 0.1; done
        touch end; sdocker wait server; wait; sdocker logs server
    """
    user.write("script", script)
    task, job = user.start(f"srun sdocker run {ECHO}"), user.start("srun bash script")
    task.expect("up")
    job.expect("entered\n")
    user.wait_for("before", "followed")
    cleanup.await_full_pool()
    driving.service("restart", "dockerd")
    assert task.finish() == 5 and task.seen.startswith("up\n") and "sdocker" not in task.seen
    assert job.finish() == 0 and job.seen.endswith("entered\nleft\nagain\n3\nbefore\nafter\n")
    assert user.read("followed") == "before\nafter\n"


def test_without_live_restore_the_task_and_the_doctor_say_so(user):
    def edit(text):
        return json.dumps(json.loads(text) | {"live-restore": False})

    assert "systemctl reload docker" not in user.run("sdocker doctor").stdout
    with overrides.reconfigured("/etc/docker/daemon.json", edit, "dockerd"):
        assert "systemctl reload docker" in user.run("sdocker doctor").stdout
        job = user.start(f"srun sdocker run {ECHO}")
        job.expect("up")
        cleanup.await_full_pool()
        driving.service("restart", "dockerd")
        assert job.finish() != 0 and "restarted Docker without live-restore" in job.seen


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
