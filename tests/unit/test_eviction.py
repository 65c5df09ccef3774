"""The order of holds and evictions, which the lab can't arrange at will."""

import contextlib
import logging
import threading
from types import SimpleNamespace

import pytest

from slurm_docker.config import Config
from slurm_docker.engine import images
from slurm_docker.model import Image
from slurm_docker.node.images import pulls, sources
from slurm_docker.node.images.disk import Ledger
from slurm_docker.node.images.shelf import Shelf


class Seen:
    def __init__(self, image_id):
        self.id, self.image, self.stored = image_id, self, self


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "remove", lambda *_: [])
    return Ledger(str(tmp_path))


def evict(ledger, image_id):
    return ledger._remove_unless_held(None, image_id, [image_id])


def test_a_hold_waits_for_its_own_images_removal_alone(ledger, monkeypatch):
    seen = {}

    def hold(image_id):
        with ledger.holding(image_id, 1000):
            seen[image_id] = ledger.evictions

    late, other = (threading.Thread(target=hold, args=[name], daemon=True) for name in ("going", "another"))

    def remove(*_):
        late.start()
        other.start()
        other.join(60)
        # A hold that did not wait would get in here.
        late.join(0.1)

    monkeypatch.setattr(images, "remove", remove)
    assert evict(ledger, "going")
    late.join(60)
    assert seen == {"another": 0, "going": 1}


def test_other_images_evictions_cost_one_more_look(ledger):
    shelf, looks = Shelf(Config(), None, ledger, 1000, None), [Seen("wanted")] * 10

    def look():
        evict(ledger, "another")
        return looks.pop()

    with shelf.held:
        assert shelf.take(look).id == "wanted" and len(looks) == 8
        assert not evict(ledger, "wanted")
    assert evict(ledger, "wanted")


def test_an_image_can_make_room_for_its_new_version(ledger, monkeypatch):
    shelf = Shelf(Config(), None, ledger, 1000, None)
    monkeypatch.setattr(shelf, "find", lambda _: Seen("old"))
    monkeypatch.setattr(pulls, "pull", lambda *_: Seen("new"))
    with shelf.held:
        assert sources.by_name(shelf, "debian", "always").id == "new" and evict(ledger, "old")
        assert sources.by_name(shelf, "debian", "missing").id == "old" and not evict(ledger, "old")


def test_each_holder_is_logged_once(ledger, caplog):
    with caplog.at_level(logging.INFO), contextlib.ExitStack() as held:
        for uid in (1001, 1002, 1002):
            held.enter_context(ledger.holding("kept", uid))
            assert not evict(ledger, "kept")
    assert caplog.messages == [f"can't evict the image kept while uid {uid} uses it" for uid in (1001, 1002)]


@pytest.mark.parametrize(("evicted", "wanted"), [("first", "second"), ("another", "first")])
def test_a_late_rank_looks_again_only_if_the_shared_image_has_gone(ledger, monkeypatch, evicted, wanted):
    versions = iter(["first", "second"])
    monkeypatch.setattr(sources, "_launches", {})
    monkeypatch.setattr(sources, "RANKS_SECONDS", 3600)
    monkeypatch.setattr(sources, "by_name", lambda *_: SimpleNamespace(image=Image("", next(versions))))
    monkeypatch.setattr(images, "find", lambda _, image_id: None if image_id == evicted else Seen(image_id))
    request = SimpleNamespace(image="debian", pull="missing", dry_run=False, task=SimpleNamespace(launch="1"))

    def rank():
        shelf = Shelf(Config(), None, ledger, 1000, None)
        with shelf.held:
            image = sources.obtain_for_ranks(shelf, request, SimpleNamespace(job=1, step="0"))
            assert not evict(ledger, image.id)
        return image.id

    assert [rank(), rank()] == ["first", "first"]
    assert evict(ledger, evicted)
    assert [rank(), rank()] == [wanted, wanted]
