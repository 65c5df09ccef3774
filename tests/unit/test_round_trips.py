"""Whatever way a random image takes through a store, it has the files that the reference says."""

import io
import itertools
import os
import random
import shutil
import stat
import subprocess
import tarfile
import threading
from functools import partial

import pytest
from lab import stacks

from slurm_docker.common import streams
from slurm_docker.common.errors import SdockerError
from slurm_docker.images import archives, cuts, exports, merger, places, squashfs, writers
from slurm_docker.images.index import Store
from slurm_docker.images.packed import Layer, Packed
from slurm_docker.wire.config import Config
from slurm_docker.wire.store import MAX_FILES, Blob

pytestmark = pytest.mark.skipif(not shutil.which("tar2sqfs"), reason="needs squashfs-tools-ng")
SEEDS = int(os.environ.get("SDOCKER_TEST_SEEDS", "40"))


def seeds(count):
    """The second half tries the same as the first, so it is left to the slow tests."""
    return [*range(count // 2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(count // 2, count))]


@pytest.fixture
def writer(tmp_path, squashfs_programs):
    with writers.opened(Store(f"{tmp_path}/store"), places.of_node(Config())) as opened:
        yield opened


def load(writer, layers):
    with archives.opened("test", [stacks.image_archive(layers, "test:1")]) as (image,):
        return writer.add_packed(image)


def source(layer):
    return lambda: streams.entries([layer])


def mounted(paths):
    """What an overlay of these files shows. A whiteout that hides nothing could show too, so there may be none."""
    tables = [stacks.unpacked(subprocess.check_output(["sqfs2tar", path])) for path in paths]
    for count, table in enumerate(tables):
        whiteouts = {path for path, file in table.items() if file.kind == "whiteout"}
        assert whiteouts <= stacks.stacked(tables[:count]).keys()
    return stacks.described(stacks.stacked(tables))


def on_disk(top):
    inodes, files = {}, {}
    for path in top.rglob("*"):
        status = path.lstat()
        kinds = {stat.S_IFDIR: "directory", stat.S_IFLNK: "symbolic", stat.S_IFIFO: "fifo", stat.S_IFREG: "file"}
        file = stacks.File(kinds[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode))
        if file.kind in ("file", "symbolic"):
            file.content = path.read_bytes() if file.kind == "file" else os.fsencode(os.readlink(path))
        files[f"/{path.relative_to(top)}"] = inodes.setdefault(status.st_ino, file)
    return stacks.described(files)


@pytest.mark.parametrize("seed", range(10))
def test_a_merge_gives_the_references_files(seed):
    """With no program to start, this tries many more stacks than the others."""
    for each in range(seed * SEEDS, (seed + 1) * SEEDS):
        layers, results = stacks.random_layers(each), []
        merge = merger.Merge([*map(source, layers)])
        merge.run(lambda members, results=results: results.append(b"".join(streams.archive(members))))
        assert stacks.reference(results) == stacks.reference(layers), f"seed {each}"


@pytest.mark.parametrize("seed", seeds(SEEDS))
def test_an_image_comes_back_as_it_went_in(writer, tmp_path, seed):
    layers = stacks.random_layers(seed, tops=("", "t", "u"))
    wanted, dice = stacks.reference(layers), random.Random(seed)
    for count in range(1, len(layers)):
        if dice.random() < 0.5:
            assert mounted(load(writer, layers[:count]).paths()) == stacks.reference(layers[:count])
    stored = load(writer, layers)
    assert mounted(stored.paths()) == wanted

    saved = b"".join(exports.docker_archive([(stored, "test:1")]))
    assert stacks.reference(stacks.layers_of(saved)) == wanted

    exports.write_squashfs(stored, f"{tmp_path}/one.sqsh")
    assert {path: file for path, file in mounted([f"{tmp_path}/one.sqsh"]).items() if path[:4] != "/etc"} == wanted

    (tmp_path / "unpacked").mkdir()
    squashfs.unpack([*map(squashfs.source, stored.paths())], f"{tmp_path}/unpacked")
    # Unpacked files are the caller's, and a user can't give them capabilities.
    as_callers = {path: (kind, mode, 0, text, {}, link) for path, (kind, mode, _, text, _, link) in wanted.items()}
    assert on_disk(tmp_path / "unpacked") == as_callers


def as_pulled(layers, reads):
    """Each layer claims to be large, so that it gets a file of its own."""
    blob = Blob("test", "", "", cuts.WORTH_A_FILE)
    return Packed(stacks.config(layers), [Layer(read, blob=blob) for read in reads])


@pytest.fixture
def many_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))


@pytest.mark.parametrize("seed", seeds(SEEDS // 5))
def test_files_that_are_written_side_by_side_may_end_in_any_order(writer, many_cpus, seed):
    layers = stacks.random_layers(seed, most=4)
    was_read = [threading.Event() for _ in layers]

    def after_the_one_above(number):
        assert number == len(layers) - 1 or was_read[number + 1].wait(60)
        yield layers[number]
        was_read[number].set()

    stored = writer.add_packed(as_pulled(layers, [partial(after_the_one_above, n) for n in range(len(layers))]))
    assert len(stored.paths()) == len(layers) and mounted(stored.paths()) == stacks.reference(layers)


def test_a_damaged_layer_ends_the_wait_for_another(writer, many_cpus):
    layers = [stacks.layer("late"), stacks.layer("damaged")]
    image = as_pulled(layers, [lambda: itertools.repeat(b""), lambda: [stacks.layer("other")]])
    with pytest.raises(SdockerError, match="that the image says it is"):
        writer.add_packed(image)


@pytest.mark.parametrize("seed", seeds(SEEDS // 5))
def test_a_long_chain_of_commits_keeps_every_file(writer, seed):
    layers = [layer for part in range(5) for layer in stacks.random_layers((seed * 5) + part, most=4)]
    stored = None
    for count, layer in enumerate(layers, 1):
        stored = writer.add_layer(stored, stacks.config(layers[:count]), source(layer))
    assert len(layers) > MAX_FILES >= len(stored.paths())
    assert mounted(stored.paths()) == stacks.reference(layers)


def test_a_directory_that_is_made_and_removed_hides_nothing_else(writer):
    layers = [stacks.layer("bin/", "bin/sh"), stacks.layer("build/"), stacks.layer(".wh.build")]
    assert {*mounted(load(writer, layers).paths())} == {"/bin", "/bin/sh"}


def test_a_file_that_is_made_and_removed_on_a_base_leaves_no_ghost(writer):
    layers = [stacks.layer("base"), stacks.layer("app/", "app/keep", "app/tmp"), stacks.layer("app/", "app/.wh.tmp")]
    load(writer, layers[:1])
    stored = load(writer, layers)
    assert len(stored.paths()) == 2 and {*mounted(stored.paths())} == {"/base", "/app", "/app/keep"}


@pytest.mark.parametrize("end", [0, 512 + 3, 1024], ids=["no bytes", "no padding", "no end"])
def test_a_layer_that_ends_early_as_docker_allows(writer, end):
    assert [*mounted(load(writer, [stacks.layer(("a", "abc"))[:end]]).paths())] == ["/a"][:end]


def test_a_path_cannot_lead_out(writer):
    assert [*mounted(load(writer, [stacks.layer("../../x")]).paths())] == ["/x"]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (stacks.layer("a", "a/x"), "no directory"),
        (stacks.layer(("a", {"type": tarfile.SYMTYPE, "linkname": "a"}), "a/x"), "no directory"),
        (stacks.layer(("a", {"type": tarfile.LNKTYPE, "linkname": "absent"})), "hard link to 'absent'"),
        (stacks.layer(("a", {"type": b"Z"})), "unknown type"),
        (stacks.layer("a")[:512] + b"?" * 512 + stacks.layer("b"), "cut short or damaged"),
    ],
    ids=range(5),
)
def test_a_layer_that_cannot_be_is_refused(writer, layer, words):
    with pytest.raises(SdockerError, match=words):
        load(writer, [layer])


def test_a_layer_cannot_give_overlayfs_orders(writer):
    orders = {f"{stacks.XATTR}user.overlay.redirect": "/b", f"{stacks.XATTR}user.kept": "yes"}
    stored = load(writer, [stacks.layer(("a/", {"pax_headers": orders}))])
    assert mounted(stored.paths())["/a"][4] == {"user.kept": "yes"}


def test_two_images_share_a_large_base(writer, monkeypatch):
    monkeypatch.setattr(cuts, "WORTH_A_FILE", 10_000)
    base = [stacks.layer(("large", "x" * 10_000)), stacks.layer("small")]
    first, second = (load(writer, [*base, stacks.layer(name)]).paths() for name in "ab")
    assert first[0] == second[0] and len(first) == len(second) == 2


def test_a_purged_file_is_written_again(writer):
    layers = [stacks.layer("a"), stacks.layer("b")]
    load(writer, layers[:1])
    stored = load(writer, layers)
    os.truncate(stored.paths()[0], 100)
    with pytest.raises(SdockerError, match="missing or cut short"):
        stored.check_whole()
    assert load(writer, layers).paths() == stored.paths() and {*mounted(stored.paths())} == {"/a", "/b"}


def test_a_commit_lies_on_its_own_bases_files(writer, tmp_path):
    """Its base comes from another store, and this one has that base's layers in other files."""
    layers = [stacks.layer(name) for name in "abcd"]
    with writers.opened(Store(f"{tmp_path}/cache"), writer.places) as cache:
        load(cache, layers[:1])
        base = load(cache, layers[:3])
    load(writer, layers[:2])
    stored = writer.add_layer(writer.add_stored(base), stacks.config(layers), source(layers[3]))
    assert mounted(stored.paths()) == stacks.reference(layers)


def test_an_archive_with_a_damaged_header_is_not_taken_for_a_shorter_one():
    damaged = stacks.layer("a")[:512] + b"?" * 512 + stacks.layer("b")
    with tarfile.open(fileobj=io.BytesIO(damaged), mode="r|") as control:
        assert [info.name for info in control] == ["a"]
    with pytest.raises(tarfile.ReadError):
        list(streams.entries([damaged]))
