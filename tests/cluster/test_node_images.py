"""The images of the node's Docker: converted once, not by root, and always the one that has the name now."""

import contextlib
import os

import pytest
from lab import driving, nodes, overrides

STORE = "/var/cache/sdocker/sdocker-node-images"
NOBODY = 65534
RUN = "srun sdocker run --rm"


def docker_id(name):
    return nodes.admin("node1", "docker", "images", "--quiet", "--no-trunc", name).strip()


def entry(name):
    return nodes.path("node1", f"{STORE}/images/{docker_id(name)[-64:]}")


@contextlib.contextmanager
def stopped(name):
    driving.service("stop", name)
    try:
        yield
    finally:
        driving.service("start", name)


def test_an_image_is_converted_once_for_all_and_not_by_root(user, other):
    with overrides.image("test/converted", "head -c 9 /dev/urandom > /random; echo one > /f") as image:
        first = user.run(f"srun -n2 sdocker run --rm {image} cat /f")
        assert first.stdout == "one\none\n" and "converting" in first.stderr
        written = entry(image).stat()
        later = other.run(f"{RUN} {image} cat /f; {RUN} {docker_id(image)[7:19]} cat /f")
        assert (later.stdout, later.stderr) == ("one\none\n", "")
        assert entry(image).stat().st_ino == written.st_ino and written.st_uid == NOBODY
        assert user.run(f"touch {STORE}/names/forged").returncode == 1


def test_a_name_gives_the_image_that_has_it_now(user):
    with overrides.image("test/old", "echo old > /f"), overrides.image("test/new", "echo new > /f"):
        for version in ("old", "new", "old"):
            nodes.admin("node1", "docker", "tag", f"test/{version}", "node1:5000/test/moving")
            assert user.out(f"{RUN} node1:5000/test/moving cat /f") == version
        nodes.admin("node1", "docker", "rmi", "node1:5000/test/moving")
        user.refused(f"{RUN} node1:5000/test/moving true", "can't pull")


def test_what_was_converted_runs_while_docker_is_stopped(user):
    user.out(f"{RUN} lab/busybox true")
    with stopped("dockerd"):
        assert user.out(f"{RUN} lab/busybox echo ran") == "ran"
        assert "lab/busybox" in user.out("sdocker images")


def test_a_node_needs_no_docker(user):
    user.out("sdocker tag lab/busybox mine")
    with overrides.policy('[docker]\nsocket = "/run/no-docker.sock"'):
        assert user.out(f"{RUN} mine echo ran") == "ran"


@pytest.mark.slow
def test_a_removed_image_is_freed_once_no_container_uses_it(user, root):
    def age_and_ask():
        for path in (converted, nodes.path("node1", "/run/sdocker/private/store-updated")):
            os.utime(path, (1, 1))
        user.out("sdocker images")

    with overrides.image("test/going", "head -c 9 /dev/urandom > /random; echo kept > /f") as image:
        job = user.start(f"{RUN} {image} sh -c 'echo up; read x; cat /f'")
        job.expect("up")
        converted, name = entry(image), nodes.path("node1", f"{STORE}/names")
    age_and_ask()
    driving.until(lambda: not [*name.glob("*going*")], "the name to go")
    driving.until(lambda: not root.run("pgrep -u nobody").stdout, "the store's update to end")
    age_and_ask()
    driving.until(lambda: converted.stat().st_mtime > 1, "its use to be noted")
    job.type("\n")
    assert job.expect("kept") and job.finish() == 0
    driving.cancel_jobs()
    age_and_ask()
    driving.until(lambda: not converted.exists(), "the image to be freed")


@pytest.mark.usefixtures("own_images")
def test_a_private_image_of_release_0_1_moves_to_its_owners_store(user, other):
    tag = f"sdocker.invalid/{user.uid}/tag/node1__5000/test/secret:v1"
    name = "node1:5000/test/secret:v1"
    with overrides.image("test/secret", "head -c 9 /dev/urandom > /random; echo secret > /f") as image:
        nodes.admin("node1", "docker", "tag", image, tag)
        identifier, converted = docker_id(image), entry(image)
    assert "secret" not in other.out("sdocker images") and "test/secret" in user.out("sdocker images")
    for text in (name, identifier, tag):
        assert other.run(f"{RUN} {text} cat /f").returncode == 125
    assert user.out(f"srun -n2 sdocker run --rm {name} cat /f") == "secret\nsecret"
    assert not docker_id(tag) and not converted.exists()
    assert user.out(f"sdocker image inspect --format '{{{{.Id}}}}' {name}") == identifier
