"""What the build cache keeps, and when it frees the rest."""

import hashlib

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.images import build_cache
from slurm_docker.images.index import Store
from slurm_docker.wire import schema
from slurm_docker.wire.store import Entry

IMAGE = "sha256:" + "1" * 64
CONTENT = b"a layer"
DIGEST = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def store(tmp_path):
    """It has one image, and the cache of that image's build."""
    (tmp_path / "store/images").mkdir(parents=True)
    (tmp_path / "store/images" / IMAGE[-64:]).write_bytes(schema.encode(Entry(IMAGE, "{}", ())))
    (tmp_path / "blob").write_bytes(CONTENT)
    store = Store(str(tmp_path / "store"))
    with build_cache.opened(store, ["project"]) as project:
        project.save(IMAGE, DIGEST, {DIGEST: str(tmp_path / "blob")})
    return store


def test_no_blob_is_removed_while_a_build_may_read_it(store):
    with build_cache.opened(store, ["project"]) as project:
        _, blobs = project.last_build()
        build_cache.prune(store, everything=True)
        with open(blobs[DIGEST], "rb") as file:
            assert file.read() == CONTENT
    assert build_cache.size(store) == 0


def test_each_architecture_has_its_own(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(build_cache, "architecture", lambda: "riscv64")
        with build_cache.opened(store, ["project"]) as project:
            assert project.last_build() is None
    with build_cache.opened(store, ["project"]) as project:
        assert project.last_build()[0] == DIGEST


def test_a_build_beyond_the_limit_is_not_kept(store, tmp_path, monkeypatch):
    monkeypatch.setenv("SDOCKER_BUILD_CACHE_SIZE", "5")
    with build_cache.opened(store, ["other"]) as project, pytest.raises(SdockerError, match="more than the limit"):
        project.save(IMAGE, DIGEST, {DIGEST: str(tmp_path / "blob")})
    assert build_cache.size(store) == 0
