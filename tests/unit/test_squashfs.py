"""What squashfs-tools would change or lose if it were left to itself, and how programs are found."""

import os
import random
import subprocess
import sys
import tarfile

import pytest
from lab import stacks

from slurm_docker.common import programs, streams
from slurm_docker.common.errors import SdockerError
from slurm_docker.images import squashfs, squashfs_ng, squashfs_tools

FIELDS = ("name", "type", "mode", "uid", "gid", "mtime", "size", "linkname", "devmajor", "devminor", "pax_headers")


@pytest.fixture
def path(tmp_path, squashfs_programs):
    if squashfs.toolset() is not squashfs_tools:
        pytest.skip("needs squashfs-tools 4.6")
    return f"{tmp_path}/image.sqsh"


def described(members):
    return {info.name: ([getattr(info, field) for field in FIELDS], b"".join(content)) for info, content in members}


def pack(path, *entries):
    squashfs.pack(path, streams.entries([stacks.layer(*entries)]))


def link(target):
    return {"type": tarfile.SYMTYPE, "linkname": target, "mode": 0o777}


def test_odd_entries_come_back_as_they_went_in(path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    values = {"user.empty": "", "user.plain": "0t\\101", "user.binary": "\\001\0\n", "user.hex": "0x41"}
    entries = [
        ("#", "# START OF DATA - DO NOT MODIFY\n#\n"),
        ("attributes", {"pax_headers": {stacks.XATTR + name: value for name, value in values.items()}}),
        ("device", {"type": tarfile.BLKTYPE, "devmajor": 259, "devminor": 70000}),
        ("holes", "\0" * 300_000 + "x" + "\0" * 300_000),
        ("ids", {"uid": 4_000_000_000, "gid": 1_700_000_046, "mtime": 3_000_000_000}),
        ("lines", link("one\ntwo words\n\n")),
        ("spaces", link(" \\ ")),
        ("tab\t\r\\", "text"),
        ("z", {"type": tarfile.LNKTYPE, "linkname": "tab\t\r\\"}),
    ]
    pack(path, *entries)
    wanted = described(streams.entries([stacks.layer(*entries)]))
    for fields, _ in wanted.values():
        fields[-1] = {key: value for key, value in fields[-1].items() if key.startswith(stacks.XATTR)}
    assert described(squashfs.members(path)) == wanted
    assert [*squashfs.listing([path]).children] == [*wanted]


def test_owners_depend_neither_on_the_nodes_accounts_nor_on_the_caller(path):
    pack(path, "./", ("implicit/file", {"uid": 77, "gid": 78, "uname": "root", "gname": "root"}))
    listed = subprocess.check_output([programs.require("unsquashfs"), "-lln", path], text=True).splitlines()
    assert [line.split()[:2] for line in listed] == [["drwxr-xr-x", "0/0"]] * 2 + [["-rw-r--r--", "77/78"]]


@pytest.mark.parametrize("entry", ["a", ("b", {"type": tarfile.LNKTYPE, "linkname": "absent"})], ids=["twice", "link"])
def test_an_entry_that_mksquashfs_leaves_out_is_an_error(path, entry):
    with pytest.raises(SdockerError, match="mksquashfs failed"):
        pack(path, "a", entry)


def test_a_node_with_many_cpus_packs_within_the_memory(path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(256))
    pack(path, ("a", "text"))
    assert squashfs.text_of(path, "a") == "text"


def test_damaged_content_is_an_error(path):
    pack(path, ("a", random.Random(0).randbytes(200_000).hex()))
    assert len(squashfs.text_of(path, "a")) == 400_000 and squashfs.text_of(path, "*") == ""
    with open(path, "r+b") as file:
        file.seek(100)
        file.write(bytes(1000))
    with pytest.raises(SdockerError, match="unsquashfs failed"):
        described(squashfs.members(path))


def test_old_tools_are_not_used(tmp_path, monkeypatch):
    def install(name, greeting):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{greeting}'")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setattr(programs, "find", lambda name: str(tmp_path / name))
    install("unsquashfs", "unsquashfs version 4.5.1 (2022/03/17)")
    install("tar2sqfs", "tar2sqfs (squashfs-tools-ng) 1.1.3")
    assert squashfs.toolset.__wrapped__() is squashfs_ng
    install("tar2sqfs", "tar2sqfs (squashfs-tools-ng) 1.1.2")
    with pytest.raises(SdockerError, match=r"squashfs-tools 4\.6 or later"):
        squashfs.toolset.__wrapped__()
    install("unsquashfs", "unsquashfs version 4.6 (2023/03/17)")
    assert squashfs.toolset.__wrapped__() is squashfs_tools


def test_a_program_beside_python_is_found(tmp_path, monkeypatch):
    os.symlink("/bin/true", tmp_path / "rare-program")
    with pytest.raises(SdockerError) as missing:
        programs.require("rare-program")
    assert "micromamba install" in missing.value.hint and "-c conda-forge rare-program" in missing.value.hint
    monkeypatch.setattr(sys, "executable", f"{tmp_path}/python")
    assert programs.require("rare-program") == f"{tmp_path}/rare-program"
