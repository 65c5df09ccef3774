"""Modes and owners that only root could cope with, and what a commit gives back of them and of sdocker's own files."""

import io
import tarfile

import pytest
from lab import build, stacks

STRAY = 1700000046
SETUP = "export SDOCKER_STORE=$PWD/.store"


def write_image(user, *entries):
    user.write(
        "image.tar", stacks.image_archive([build.image("lab/busybox").read_bytes(), stacks.layer(*entries)], "a")
    )


def headers(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {info.name.removeprefix("./"): info for info in tar}


def top_layer(user, name):
    return stacks.layers_of((user.files / name).read_bytes())[-1]


def test_closed_files_are_yours_and_keep_their_modes_in_images(either):
    write_image(either, ("ro/", {"mode": 0o555}), ("ro/deep/", {"mode": 0}), ("ro/deep/shadow", {"mode": 0}))
    either.write("mine", "secret", 0)
    either.write("change", "set -e; touch /ro/new; echo x >> /ro/deep/shadow; cat /ro/deep/shadow; ! cat mine")
    lines = either.job("""
    sdocker load -qi image.tar > id
    sdocker run --name c a sh change
    sdocker commit c b > id; sdocker save -o b.tar b; sdocker export -o flat.tar c
    mkdir -p tree/ro/deep; tar -xf flat.tar -C tree bin; touch tree/ro/deep/shadow; chmod 555 tree/ro
    mksquashfs tree other.sqsh -quiet -no-progress -all-root -p 'ro/deep/shadow m 0 0 0' > id
    sdocker run ./other.sqsh sh change
    """)
    assert lines == ["x", "x"]
    for archive in (top_layer(either, "b.tar"), (either.files / "flat.tar").read_bytes()):
        found = headers(archive)
        assert [found[name].mode for name in ("ro", "ro/deep", "ro/deep/shadow", "ro/new")] == [0o555, 0, 0, 0o644]


@pytest.mark.parametrize("caller", ["user1", "user2"])
def test_root_changes_files_whose_ids_are_beyond_the_range(users, caller):
    user = users(caller, SETUP)
    closed = {"uid": STRAY, "gid": STRAY + 1}
    write_image(user, ("far/", closed | {"mode": 0o700}), ("far/f", closed | {"mode": 0o600}))
    lines = user.job("""
    sdocker load -qi image.tar > id
    sdocker run --name c -u 0 a sh -ec 'echo x >> /far/f; cat /far/f; stat -c %u /far/f; chown 65534 /bin/busybox'
    sdocker commit c b > id; sdocker save -o b.tar b
    """)
    assert lines == ["x", str(STRAY) if caller == "user1" else "0"]
    file = headers(top_layer(user, "b.tar"))["far/f"]
    assert (file.uid, file.gid, file.size) == (STRAY, STRAY + 1, 2)


def test_a_commit_has_the_users_changes_and_nothing_of_ours(user):
    user.job("""
    sdocker tag lab/busybox a
    sdocker run --name root -u 0 a sh -ec 'echo x > ~/f; grep -q libcuda /etc/ld.so.cache'
    sdocker run --name plain a sh -c 'echo added:x:77:77::/:/bin/sh >> /etc/passwd'
    srun --container-image=a --container-name=steps --container-remap-root sh -c 'echo added:x:77: >> /etc/group'
    srun --container-name=steps --container-save=./saved.sqsh true
    for name in root plain steps; do sdocker commit $name b; sdocker save -o $name.tar b; done
    sdocker run --name same a true; sdocker export -o same.tar same
    sdocker save -o a.tar a
    """, "--gres=gpu:1")  # fmt: skip
    image = stacks.stacked(map(stacks.unpacked, stacks.layers_of((user.files / "a.tar").read_bytes())))
    for name, path, added in (
        ("root", "/root/f", b"x"),
        ("plain", "/etc/passwd", b"added"),
        ("steps", "/etc/group", b"added"),
    ):
        layer = top_layer(user, f"{name}.tar")
        assert {f"/{name}" for name, info in headers(layer).items() if not info.isdir() or f"/{name}" not in image} == {
            path
        }
        before = image[path].content if path in image else b""
        with tarfile.open(fileobj=io.BytesIO(layer)) as tar:
            content = tar.extractfile(headers(layer)[path[1:]]).read()
        assert content.startswith(before + added) and content.count(b"\n") == before.count(b"\n") + 1
    exported = stacks.reference([(user.files / "same.tar").read_bytes()])
    assert {path: file[3] for path, file in exported.items()} == {
        path: file[3] for path, file in stacks.described(image).items()
    }
    listed = user.out("unsquashfs -l -d '' saved.sqsh").split("\n")
    assert {*listed} - {*image, "", "/etc/rc", "/etc/environment"} == set()
