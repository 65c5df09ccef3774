"""Images are private to each user: tag, load, save and login."""

import json

import pytest
from lab import cleanup, nodes, overrides, versions

pytestmark = pytest.mark.usefixtures("own_images")
NAMES = "sdocker images --format '{{.Repository}}:{{.Tag}}'"


def archive(who, text, name="test/made:1", path="image.tar"):
    """A `docker save` archive of an image that the node no longer has."""
    with overrides.image(name, f"echo {text} > /version"):
        nodes.admin("node1", "sh", "-c", f"docker save {name} > {who.directory}/{path}")


def test_a_tag_is_its_users_alone(user, other):
    user.out("sdocker tag lab/debian mine:1; sdocker image tag lab/debian lab/busybox")
    assert {"mine:1", "lab/busybox:latest"} <= {*user.out(NAMES).split()} and "mine" not in other.out(NAMES)
    shell = "srun sdocker run lab/busybox readlink /bin/sh"
    assert (user.out(shell), other.out(shell)) == ("dash", "busybox")
    assert other.out("sdocker inspect -f '{{json .RepoTags}}' lab/debian") == '["lab/debian:latest"]'
    other.refused("srun sdocker run sdocker.invalid/2001/tag/docker.io/library/mine:1 true", "sdocker's own")
    removed = user.out("sdocker rmi mine:1 lab/busybox").split()
    assert removed[:5] == ["Untagged:", "mine:1", "Untagged:", "lab/busybox:latest", "Deleted:"]
    assert "stays for the node's other users" in user.run("sdocker rmi lab/busybox").stderr
    assert user.out(shell) == "busybox" and user.run("sdocker rmi mine:1").returncode == 1


def test_load_and_save(user, other, docker):
    archive(user, "loaded")
    user.program("archive.py")
    script = """
    gzip < image.tar | sdocker load
    id=$(sdocker images -q test/made); echo $id > id; sdocker run --rm $id cat /version
    sdocker save -o again.tar test/made:1; sdocker rmi test/made:1 | cut -d' ' -f1 | uniq
    python3 archive.py oci again.tar oci.tar example.org/oci:2
    sdocker run oci.tar cat /version; sdocker run docker-archive:again.tar cat /version; sdocker image load -i oci.tar
    """
    loaded = ["Loaded image: test/made:1", "loaded", "Untagged:", "Deleted:", "loaded", "loaded"]
    assert user.job(script) == [*loaded, "Loaded image: example.org/oci:2"]
    other.refused(f"srun sdocker run {user.read('id').strip()} true", "no image that you may run")
    docker.write("again.tar", (user.files / "again.tar").read_bytes())
    assert docker.out("docker load -i again.tar; docker rmi test/made:1").startswith("Loaded image: test/made:1\n")


def test_an_archives_tags_replace_nobodys_image(user, other, docker):
    with overrides.image("test/shared", "echo real > /version"):
        for who in (user, docker):
            archive(who, "forged")
            who.program("archive.py")
            who.out("python3 archive.py renamed image.tar forged.tar test/shared:latest")
        show = "srun sdocker run test/shared cat /version"
        assert (user.out(f"sdocker load -i forged.tar >&2; {show}"), other.out(show)) == ("forged", "real")
        docker.out("docker tag test/shared test/real; docker load -i forged.tar")
        assert other.out(show) == "forged"
        cleanup.settle()
        docker.out("docker rmi test/real")


@pytest.mark.parametrize(("kind", "words"), [("claimed", "a layer is not the sha256:"), ("stacked", "damaged")])
def test_a_claimed_digest_gets_nobody_anothers_layer(user, other, docker, kind, words):
    if kind == "stacked" and not versions.has_containerd_store():
        pytest.skip("only the containerd store has this fault")
    archive(user, "secret")
    user.program("archive.py")
    user.out(f"sdocker load -i image.tar; python3 archive.py {kind} image.tar claim.tar test/claim:1")
    for who in (other, docker):
        who.write("claim.tar", (user.files / "claim.tar").read_bytes())
    assert words in other.run("sdocker load -i claim.tar").stderr
    other.refused("srun sdocker run ./claim.tar cat /version", words)
    docker.write("image.tar", (user.files / "image.tar").read_bytes())
    docker.out("docker load -i image.tar")
    stolen = docker.out(
        "docker load -i claim.tar >&2; docker run --rm test/claim:1 cat /version; docker rmi test/claim:1 test/made:1"
    )
    assert stolen.startswith("secret\n")


def test_bad_files_and_the_policy(user):
    archive(user, "x")
    user.out(
        "head -c 1000000 image.tar > cut.tar; gzip < image.tar | head -c 9000 > cut.tgz; echo text > text; : > empty"
    )
    for name in ("cut.tar", "cut.tgz", "text", "empty", "missing"):
        user.refused(f"srun sdocker run ./{name} true", name)
    with overrides.policy('[images]\nallow = ["lab"]'):
        user.refused("srun sdocker run image.tar true", "policy does not allow images from files")
        assert "policy" in user.run("sdocker load -i image.tar").stderr
    assert not cleanup.private_tags()


def test_a_file_in_direct_mode(direct):
    archive(direct, "direct")
    assert direct.out("srun -n2 sdocker run ./image.tar cat /version") == "direct\ndirect"


def test_a_login_pulls_for_its_user_alone(users, other, private_registry):
    user, name = users("user1", "export DOCKER_CONFIG=$PWD/config"), private_registry
    user.refused(f"srun sdocker run {name} true", "sdocker login")
    assert user.run("echo wrong | sdocker login -u ada --password-stdin node1:5001").returncode == 1
    assert user.out("echo secret | sdocker login -u ada --password-stdin node1:5001") == "Login Succeeded"
    assert (user.files / "config/config.json").stat().st_mode & 0o777 == 0o600
    ranks = user.run(f"srun -n4 sdocker run {name} cat /version")
    assert ranks.stdout == f"{name}\n" * 4 and ranks.stderr.count("pulling") == 1
    assert "Image is up to date" in user.out(f"sdocker pull {name}")
    digest = next(user.files.parents[1].glob("root/*/data/**/current/link")).read_text()
    image_id = user.out(f"sdocker inspect -f '{{{{.Id}}}}' {name}")
    for spelling in (name, f"{name[:-2]}@{digest}", image_id, image_id[7:19]):
        other.refused(f"srun sdocker run {spelling} cat /version")
    assert "private" not in other.out(NAMES)
    assert "private" not in nodes.admin("node1", "docker", "images", "--all")
    assert user.out("sdocker logout node1:5001; cat config/config.json").endswith('"auths": {}\n}')


def test_a_credential_helper_runs_as_the_user(users, private_registry):
    user = users("user1", "export DOCKER_CONFIG=$PWD PATH=$PWD:$PATH")
    user.write("config.json", json.dumps({"credHelpers": {"node1:5001": "lab"}, "other": 1}))
    helper = """#!/bin/sh
    id -un >> callers
    if [ $1 = store ]; then exec cat > kept; fi
    cat kept || { echo credentials not found in native keychain; exit 1; }
    """
    user.write("docker-credential-lab", helper, 0o755)
    user.out("echo secret | sdocker login -u ada --password-stdin http://node1:5001/v2/")
    assert "secret" not in user.read("config.json") and json.loads(user.read("config.json"))["other"] == 1
    assert "Downloaded newer image" in user.out(f"sdocker pull {private_registry}")
    assert {*user.read("callers").split()} == {"user1"}
