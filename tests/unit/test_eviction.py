"""The order of holds and evictions, which the lab can't arrange at will."""

import contextlib
import logging
import threading
from types import SimpleNamespace

import pytest

from slurm_docker.images import holds, pulls, sources
from slurm_docker.images.cache import ImageCache
from slurm_docker.images.store import ImageStore
from slurm_docker.runtime import images
from slurm_docker.wire.config import Config
from slurm_docker.wire.values import Image


class Seen:
    def __init__(self, image_id):
        self.id, self.image, self.stored = image_id, self, self
        self.digests, self.details = [], {"RootFS": {}}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "remove", lambda *_: [])
    monkeypatch.setattr(holds, "release", lambda *_: None)
    return ImageCache(str(tmp_path))


def evict(cache, image_id):
    return cache._remove_unless_held(None, image_id, [image_id])


def test_a_hold_waits_for_its_own_images_removal_alone(cache, monkeypatch):
    seen = {}

    def hold(image_id):
        with cache.holding(image_id, 1000):
            seen[image_id] = cache.evictions

    late, other = (threading.Thread(target=hold, args=[name], daemon=True) for name in ("going", "another"))

    def remove(*_):
        late.start()
        other.start()
        other.join(60)
        # A hold that did not wait would get in here.
        late.join(0.1)

    monkeypatch.setattr(images, "remove", remove)
    assert evict(cache, "going")
    late.join(60)
    assert seen == {"another": 0, "going": 1}


def test_other_images_evictions_cost_one_more_look(cache):
    store, looks = ImageStore(Config(), None, None, cache, 1000, None), [Seen("wanted")] * 10

    def look():
        evict(cache, "another")
        return looks.pop()

    with store.held:
        assert store.take(look).id == "wanted" and len(looks) == 8
        assert not evict(cache, "wanted")
    assert evict(cache, "wanted")


def test_an_image_can_make_room_for_its_new_version(cache, monkeypatch):
    store = ImageStore(Config(), SimpleNamespace(info=dict), None, cache, 1000, None)
    for name, found in (("find", Seen("old")), ("public", Seen("old")), ("own", None)):
        monkeypatch.setattr(store, name, lambda _, found=found: found)
    monkeypatch.setattr(pulls, "pull", lambda *_: Seen("new"))
    with store.held:
        assert sources.Finder(store).by_name("debian", "always").image.id == "new" and evict(cache, "old")
        assert sources.Finder(store).by_name("debian", "missing").image.id == "old" and not evict(cache, "old")


def test_each_holder_is_logged_once(cache, caplog):
    with caplog.at_level(logging.INFO), contextlib.ExitStack() as held:
        for uid in (1001, 1002, 1002):
            held.enter_context(cache.holding("kept", uid))
            assert not evict(cache, "kept")
    assert caplog.messages == [f"can't evict the image kept while uid {uid} uses it" for uid in (1001, 1002)]


@pytest.mark.parametrize(("evicted", "wanted"), [("first", "second"), ("another", "first")])
def test_a_late_rank_looks_again_only_if_the_shared_image_has_gone(cache, monkeypatch, evicted, wanted):
    versions = iter(["first", "second"])

    def obtain(store, *_):
        store.hold(image_id := next(versions))
        return Image("", image_id)

    monkeypatch.setattr(sources, "RANKS_SECONDS", 3600)
    monkeypatch.setattr(sources, "obtain", obtain)
    monkeypatch.setattr(images, "find", lambda _, image_id: None if image_id == evicted else Seen(image_id))
    request = SimpleNamespace(image="debian", pull="missing", dry_run=False, task=SimpleNamespace(launch="1"))

    def rank():
        store = ImageStore(Config(), None, None, cache, 1000, None)
        with store.held:
            image = sources.obtain_for_ranks(store, request, SimpleNamespace(job=1, step="0"))
            assert not evict(cache, image.id)
        return image.id

    assert [rank(), rank()] == ["first", "first"]
    assert evict(cache, evicted)
    assert [rank(), rank()] == [wanted, wanted]
