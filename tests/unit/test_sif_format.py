"""SIF files and sandboxes: their parser, and what a store reads from them and writes to them."""

import contextlib
import io
import os
import shutil
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import stacks

from slurm_docker.common import streams
from slurm_docker.common.errors import SdockerError
from slurm_docker.common.units import architecture
from slurm_docker.images import apptainer_files, files, places, sif, squashfs, survey, writers
from slurm_docker.images.index import Store
from slurm_docker.plan import references
from slurm_docker.plan.command import DEFAULT_PATH, SCRIPTS
from slurm_docker.wire.config import Config

HERE = next(code for code, name in sif.CODES.items() if name == architecture())
SQUASHFS = b"hsqs".ljust(40, b"\0") + (100).to_bytes(8, "little") + bytes(52)
SIGNATURE = 0x4005


def part(kind=sif.PARTITION, file_system=1, role=sif.ROOT, code=HERE, group=1, is_used=True, content=SQUASHFS):
    return kind, file_system, role, code, 0xF0000000 | group, is_used, content


def made(*parts, table=4096, gap=0):
    """Returns a file, and the offset of each part."""
    end = table + len(parts) * sif.DESCRIPTOR.size
    descriptors, data, offsets = b"", b"", []
    for number, (kind, file_system, role, code, group, is_used, content) in enumerate(parts, 1):
        offsets.append(end + len(data) + gap)
        place = (offsets[-1], len(content), len(content))
        descriptors += sif.DESCRIPTOR.pack(
            kind, is_used, number, group, 0, *place, 0, 0, 0, 0, b"", file_system, role, code
        )
        data += bytes(gap) + content
    header = sif.HEADER.pack(b"", sif.MAGIC, sif.VERSION, HERE, b"", 0, 0, 0, len(parts), table, 0, end, len(data))
    return header.ljust(table, b"\0") + descriptors + data, offsets


def locate(data, **options):
    return sif.locate(io.BytesIO(data), "x.sif", **options)


OTHERS = st.lists(
    st.sampled_from(
        [
            part(SIGNATURE, content=b"-----"),
            part(role=sif.DATA),
            part(is_used=False),
            part(role=sif.OVERLAY, group=2),
            part(role=sif.OVERLAY, is_used=False),
        ]
    ),
    max_size=4,
)


@given(OTHERS, OTHERS, st.integers(128, 5000), st.integers(0, 5000))
def test_the_root_is_found_among_other_parts(before, after, table, gap):
    data, offsets = made(*before, part(), *after, table=table, gap=gap)
    assert locate(data) == (offsets[len(before)], len(SQUASHFS))


@given(st.data())
def test_a_file_that_is_cut_anywhere_is_refused(choices):
    data, _ = made(part(), part(SIGNATURE, content=b"-----"), table=128)
    with pytest.raises(SdockerError, match=r"x\.sif is cut short"):
        locate(data[: choices.draw(st.integers(42, len(data) - 1))])


@given(st.lists(st.tuples(st.integers(42, 360), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4))
def test_a_damaged_file_is_refused_or_has_a_whole_squashfs(changes):
    data = bytearray(made(part(), table=128)[0])
    for offset, new in changes:
        data[offset : offset + len(new)] = new
    with contextlib.suppress(SdockerError):
        offset, size = locate(data)
        assert data[offset : offset + size] == SQUASHFS


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (made(part(file_system=5))[0], "encrypted"),
        (made(part(file_system=6))[0], "encrypted"),
        (made(part(file_system=2))[0], "not squashfs"),
        (made(part(code=b"11\0"))[0], "for s390x"),
        (made(part(), part(file_system=2, role=sif.OVERLAY))[0], "overlay"),
        (made(part(sif.OCI_INDEX))[0], "OCI-SIF"),
        (made(part(role=sif.DATA))[0], "no root"),
        (made(part(content=bytes(100)))[0], "damaged"),
        (made(part(content=SQUASHFS[:-1]), part(SIGNATURE))[0], "cut short"),
        (sif.LAUNCH_LINE + bytes(1080) + sif.EXT_MAGIC, "ext3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_whole_is_refused_by_name(data, words):
    with pytest.raises(SdockerError, match=words) as refusal:
        locate(data)
    assert "x.sif" in refusal.value.message and refusal.value.hint


def test_the_other_forms():
    assert locate(SQUASHFS) == (0, 100)
    assert locate(sif.LAUNCH_LINE + SQUASHFS) == (31, 100)
    assert locate(made(part(code=b"00\0"))[0])
    assert locate(stacks.layer()) is None and locate(b"") is None
    data, offsets = made(part(), part(role=sif.DATA))
    assert locate(data, as_data=True).offset == offsets[1]


@pytest.mark.parametrize("size", [100, sif.CHUNK, 2 * sif.CHUNK + 5])
def test_wrapping_keeps_every_byte(tmp_path, size):
    (path := tmp_path / "x").write_bytes(content := SQUASHFS + os.urandom(size - 100))
    sif.wrap(path)
    assert b"".join(squashfs.bare_content(path)) == content


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bio:1.sif").write_bytes(made(part())[0])
    assert files.resolve("bio:1.sif").is_squashfs and not files.is_file("other:1.sif")
    assert files.resolve("docker://debian:12").name == "debian:12"
    assert references.parse("docker://debian") == references.parse("debian")
    with pytest.raises(SdockerError, match="is no image"):
        files.resolve(".")
    with pytest.raises(SdockerError, match="no directory"):
        files.resolve("bio:1.sif", in_place=True)


@pytest.fixture
def writer(tmp_path, squashfs_programs, monkeypatch):
    if not (shutil.which("tar2sqfs") or shutil.which("mksquashfs")):
        pytest.skip("needs squashfs-tools")
    monkeypatch.setenv("SDOCKER_STORE", f"{tmp_path}/store")
    with writers.opened(Store(f"{tmp_path}/store"), places.of_node(Config())) as opened:
        yield opened


def old_image(tmp_path):
    """In Singularity 2's form, with a shell that is a link."""
    texts = {"90-environment.sh": b"export PATH=/tools:$PATH", "91-late.sh": b"export A=$(id)"}
    members = [(streams.header(f".singularity.d/env/{name}", len(text)), [text]) for name, text in texts.items()]
    link = streams.header("bin/sh", 0)
    link.type, link.linkname = tarfile.SYMTYPE, "/bin/busybox"
    squashfs.pack(f"{tmp_path}/bare", [*members, (streams.header("bin/busybox", 1, uid=7), [b"x"]), (link, ())])
    bare = (tmp_path / "bare").read_bytes()
    (tmp_path / "old").write_bytes(sif.LAUNCH_LINE + bare[: int.from_bytes(bare[40:48], "little")])
    return f"{tmp_path}/old"


@pytest.mark.parametrize("write", [apptainer_files.write_sif, apptainer_files.write_sandbox])
def test_each_script_takes_effect_once_after_a_round_trip(writer, tmp_path, write):
    loaded = files.add_to(writer, old_image(tmp_path))
    wanted = {"PATH": f"/tools:{DEFAULT_PATH}", SCRIPTS: "/bin/sh:/.singularity.d/env/91-late.sh"}
    assert loaded.image("").env == wanted
    write(loaded, f"{tmp_path}/again")
    again = files.add_to(writer, f"{tmp_path}/again").image("")
    assert (again.env, again.command) == (wanted, ("/bin/sh",))


def test_a_sandbox_replaces_nothing_and_leaves_nothing(writer, tmp_path):
    (tmp_path / "place/taken/mine").mkdir(parents=True)
    with pytest.raises(SdockerError, match="not empty"):
        apptainer_files.write_sandbox(files.add_to(writer, old_image(tmp_path)), f"{tmp_path}/place/taken")
    assert [path.name for path in (tmp_path / "place").rglob("*")] == ["taken", "mine"]


def test_a_tree_is_listed_only_for_its_ids(writer, tmp_path):
    if not shutil.which("unsquashfs"):
        pytest.skip("needs squashfs-tools")
    with open(old_image(tmp_path)) as file:
        assert survey.of_image([file.fileno()]) == survey.Survey(offset=31, lacks_ids=True)
        assert 7 in survey.of_image([file.fileno()], needs_ids=True).uids
