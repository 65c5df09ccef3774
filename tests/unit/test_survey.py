"""What is noted of a squashfs file for its mounts, and the mounts that follow the node's."""

import os
import subprocess
from types import SimpleNamespace

from slurm_docker.common import mountinfo, streams
from slurm_docker.images import index, squashfs, survey
from slurm_docker.keeper import start
from slurm_docker.wire.run import Source
from slurm_docker.wire.values import Image, Mount


def surveyed(path):
    with open(path, "rb") as file:
        return survey.of_image([file.fileno()])


def test_a_file_of_ours_is_not_listed_and_another_gives_the_same(tmp_path, squashfs_programs, monkeypatch):
    closed, plain = streams.header("a b", 0, 1700000046, 7), streams.header("plain", 0)
    closed.mode = 0
    squashfs.pack(path := f"{tmp_path}/image", [(closed, ()), (plain, ())])
    wanted = survey.Survey(["a b"], {0, 1700000046}, {0, 7})
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "Popen")
        assert surveyed(path) == wanted
    assert index.is_whole(path) and os.path.getsize(path) % 4096 == 0
    (tmp_path / "other").write_bytes((tmp_path / "image").read_bytes().partition(survey.MARK)[0])
    assert surveyed(tmp_path / "other") == wanted


def test_only_a_writable_mount_shows_later_automounts(monkeypatch):
    monkeypatch.setattr(mountinfo, "read", lambda kind: [mountinfo.Entry(1, "", "/", "/data/auto", kind, [])])
    mounts = [Mount("bind", "/rw", "/data"), Mount("bind", "/ro", "/data", True, origin="site")]
    plan = SimpleNamespace(mounts=mounts, image=Image("", ""), read_only=False)
    found = start._attachments(plan, dict.fromkeys(("/rw", "/ro"), Source("/data", False, 0, 0)))
    assert [each.mount.follows_host for each in found] == [True, False]
