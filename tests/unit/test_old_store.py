"""A store that release 0.2 wrote opens whole, loses its ghosts, and is not built on by what is fetched anew."""

import os
import posix
import shutil
import subprocess
import sys

import pytest
from lab import releases, stacks

from slurm_docker.images import archives, cleanup, pins, places, writers
from slurm_docker.images.callbacks import User
from slurm_docker.images.finder import Finder
from slurm_docker.images.index import Store
from slurm_docker.wire.config import Config
from slurm_docker.wire.run import RunRequest
from slurm_docker.wire.store import LAYER

pytestmark = pytest.mark.skipif(
    not (shutil.which("tar2sqfs") and releases.is_available()), reason="needs squashfs-tools-ng and git's history"
)
PLACES = places.of_node(Config())
BASE = [stacks.layer("bin/", ("bin/sh", "shell"), "var/", "var/old", "gone")]
CHAIN = [stacks.layer(f"file{number}") for number in range(9)]
CHAIN[5:7] = stacks.layer("var/", "var/.wh..wh..opq"), stacks.layer(".wh.var")
IMAGES = {
    "base": BASE,
    "ghost": [*BASE, stacks.layer("app/", "app/keep", "app/tmp"), stacks.layer("app/", "app/.wh.tmp")],
    "opaque": [*BASE, stacks.layer("var/", "var/.wh..wh..opq", "var/new", ".wh.gone")],
    # The ninth file made that release merge the upper ones, and it lost what lay below the replaced directory.
    **{f"chain{count}": CHAIN[:count] for count in range(1, 10)},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not hasattr(posix, "memfd_create"):
        pytest.skip("that release can't run on a Python without memfd_create, such as conda-forge's 3.10")
    top = tmp_path_factory.mktemp("released")
    source = subprocess.check_output([*releases.GIT, "archive", releases.WITH_STORES, "slurm_docker"])
    subprocess.run(["tar", "-x", "-C", top], input=source, check=True)
    for name, layers in IMAGES.items():
        archive, env = stacks.image_archive(layers, name), os.environ | {"SDOCKER_STORE": f"{top}/store"}
        subprocess.run([sys.executable, "-m", "slurm_docker", "load"], input=archive, cwd=top, env=env, check=True)
    return top / "store"


@pytest.fixture
def store(written, tmp_path, monkeypatch, squashfs_programs):
    monkeypatch.setenv("SDOCKER_STORE", path := str(shutil.copytree(written, tmp_path / "store")))
    return Store(path)


def whole(name):
    return f"docker.io/library/{name}:latest"


def tables(paths):
    return [stacks.unpacked(subprocess.check_output(["sqfs2tar", path])) for path in paths]


def files(paths):
    return stacks.described(stacks.stacked(tables(paths)))


def for_a_job(name):
    image = Finder(User(), RunRequest(name, pull="never")).image()
    return [part.removeprefix(LAYER) for part in reversed(image.parts)]


@pytest.mark.parametrize("name", ["base", "ghost", "opaque"])
def test_it_opens_whole(store, name):
    before = store.find(whole(name))
    assert before.entry.version == 1 and {each.name for each in store.names()} == {*map(whole, IMAGES)}
    assert files(for_a_job(name)) == stacks.reference(IMAGES[name])
    after = store.find(whole(name))
    assert after.entry.id == before.entry.id and after.is_unverified() and not after.needs_migration()


def test_its_ghosts_go(store):
    assert "/app/tmp" in tables(store.find(whole("ghost")).paths())[1]
    assert "/app/tmp" not in tables(for_a_job("ghost"))[1]


def test_a_job_that_reads_the_old_files_keeps_them(store, monkeypatch):
    old = store.find(whole("ghost"))
    for_a_job("ghost")
    monkeypatch.setattr(pins, "remove_ended", lambda _: None)
    monkeypatch.setenv("SLURM_JOB_ID", "another")
    cleanup.collect(store)
    assert old.is_whole()
    shutil.rmtree(f"{store.path}/pins")
    assert cleanup.collect(store) and not old.is_whole() and store.find(whole("ghost")).is_whole()


def test_a_load_does_not_reuse_a_wrongly_merged_file(store):
    assert "/file4" not in files(store.find(whole("chain9")).paths())
    archive = stacks.image_archive(CHAIN, "chain9")
    with writers.opened(store, PLACES) as writer, archives.opened("test", [archive]) as (image,):
        writer.name(writer.add_packed(image), whole("chain9"))
    stored = store.find(whole("chain9"))
    assert files(stored.paths()) == stacks.reference(CHAIN)
    assert not stored.is_unverified() and len(store.names()) == len(IMAGES)
