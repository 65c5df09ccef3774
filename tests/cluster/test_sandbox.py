"""Docker starts only blank sandboxes, and never sees what an image says."""

import json
import os
import re

import pytest
from lab import cleanup, driving, nodes, overrides, versions

WAIT = "sh -c 'echo up; read _; cat /content; ls /bin | wc -l'"


def docker(*words):
    return nodes.admin("node1", "docker", *words)


def blank():
    return {name for name in cleanup.standing().values() if name.startswith("sdocker-0-")}


def test_a_task_takes_a_ready_sandbox_that_is_used_once(user, root):
    # This comes first, since the last test may have outdated the sandboxes that stand.
    with overrides.no_standing_containers():
        assert user.out("srun sdocker run lab/busybox echo ok") == "ok"
    ready = driving.until(lambda: len(found := blank()) == 4 and found, "the sandboxes")
    task = user.start("srun --gres=gpu:1 sdocker run --name mine lab/debian sh -c 'echo up; cat'")
    task.expect("up")
    (row,) = json.loads(root.out("sdocker admin ps --json"))["containers"]
    assert (row["user"], row["name"], row["image"]) == ("user1", "mine", "docker.io/lab/debian:latest")
    assert (
        row["sandbox"] in ready and f"{row['job']}.0" in root.out("sdocker admin ps") and row["gpus"][0][:4] == "GPU-"
    )
    (seen,) = json.loads(docker("inspect", row["sandbox"]))
    assert (seen["Config"]["Image"], seen["HostConfig"]["Devices"]) == ("sdocker.invalid/empty:latest", None)
    user.refused("sdocker admin ps", "only root")
    task.finish()
    driving.until(lambda: len(blank()) == 4 and row["sandbox"] not in docker("ps", "-a"), "a new sandbox")


def test_a_ready_sandbox_has_the_nodes_current_hosts(user):
    driving.until(blank, "a sandbox")
    with overrides.replaced("/etc/hosts", nodes.path("node1", "/etc/hosts").read_text() + "10.77.0.9 new\n"):
        assert user.out("srun sdocker run lab/busybox grep -c new /etc/hosts") == "1"


def test_an_images_links_and_variables_never_reach_root(user):
    links = "rm /etc/group /etc/passwd; ln -s /dev/ptmx /etc/group; ln -s /dev/mqueue/planted /etc/passwd"
    with overrides.image("test/links", links, ["ENV MARK=of-the-image", "VOLUME /dev/.sdocker"]):
        task = user.start("srun sdocker run --ipc host test/links sh -c 'id -un; echo $MARK; cat'")
        task.expect("user1\nof-the-image")
        # An outdated sandbox may go between the two commands.
        seen = nodes.admin("node1", "sh", "-c", "docker inspect $(docker ps -q); true")
        assert cleanup.only_container() in seen
        assert "of-the-image" not in seen and not nodes.path("node1", "/dev/mqueue/planted").exists()
        assert task.finish() == 0
        # The control: Docker hands an image's variables to runc.
        control = docker("create", "test/links").strip()
        assert "of-the-image" in docker("inspect", control)
        docker("rm", "-v", control)


def test_layers_outlast_an_admins_rmi_and_prune(user):
    with overrides.image("test/doomed", "echo whole > /content"):
        image_id = docker("inspect", "--format={{.Id}}", "test/doomed").strip()
        task = user.start(f"srun sdocker run test/doomed {WAIT}")
        task.expect("up")
        listing = "docker ps; ctr -a /run/docker/containerd/containerd.sock -n moby snapshots ls; true"
        driving.until(lambda: f"hold-{image_id[7:19]}" in nodes.admin("node1", "sh", "-c", listing), "the hold")
        docker("rmi", "--force", "test/doomed")
        docker("system", "prune", "--force")
        assert image_id not in docker("images", "-qa", "--no-trunc")
        assert task.finish() == 0 and re.search(r"whole\n\d{3}", task.seen)
        docker("tag", "lab/busybox", "test/doomed")


def test_a_hold_that_a_restart_cut_short_is_removed(user, root):
    if versions.has_containerd_store():
        pytest.skip("only the classic store's holds are containers")
    root.program("late_answer.py")
    with overrides.image("test/halfway", f"echo {user.directory} > /content"):
        name = f"sdocker-hold-{docker('inspect', '--format={{.Id}}', 'test/halfway')[7:19]}"
        relay = root.start(f"python3 late_answer.py /run/late.sock 'create?name={name}'")
        relay.expect("listening")
        with overrides.policy('[docker]\nsocket = "/run/late.sock"'):
            driving.service("restart", "sdockerd")
            task = user.start("srun sdocker run test/halfway sh -c 'echo up; cat'")
            task.expect("up")
            relay.expect("holding HTTP/1.1 201")
            # While the image is in use, the next sdockerd would take the hold anew.
            assert task.finish() == 0
            records = nodes.path("node1", "/var/lib/sdocker/containers")
            driving.until(lambda: not os.listdir(records), "the task's record to go")
            driving.service("stop", "sdockerd")
        try:
            assert docker("inspect", "--format={{.State.Status}}", name).strip() == "created"
        finally:
            driving.service("start", "sdockerd")
            relay.finish()
        driving.until(lambda: name not in docker("ps", "--all"), "the hold to go")


def test_an_image_whose_layers_cannot_be_used_is_converted_once(user):
    if versions.has_containerd_store():
        pytest.skip("only the classic store limits the layers")
    dockerfile = "FROM lab/busybox\n" + "".join(f"COPY f /f{number}\n" for number in range(121))
    nodes.admin("node1", "sh", "-ec", "mkdir -p /tmp/deep; echo deep > /tmp/deep/f")
    nodes.path("node1", "/tmp/deep/Dockerfile").write_text(dockerfile)
    nodes.admin("node1", "env", "DOCKER_BUILDKIT=0", "docker", "build", "-qt", "test/deep", "/tmp/deep")
    try:
        first, again = (user.run("srun sdocker run test/deep sh -ec 'cat /f120; rm /f0'") for _ in range(2))
        assert (first.stdout, again.stdout, again.stderr) == ("deep\n", "deep\n", "") and "converting" in first.stderr
    finally:
        docker("rmi", "test/deep")


def test_a_containers_changes_are_closed_to_other_users(user):
    task = user.start("srun sdocker run lab/busybox sh -c 'touch /made; echo up; cat'")
    task.expect("up")
    work = nodes.path("node1", "/var/lib/docker/sdocker")
    assert [path.name for path in work.glob("containers/*/upper/made")] == ["made"]
    assert os.stat(work).st_mode & 0o777 == 0o700
    assert task.finish() == 0
