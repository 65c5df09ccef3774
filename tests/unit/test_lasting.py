"""Volumes' directories, and the changes between two saves of a kept container."""

import mmap
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_docker.common.errors import NotFound, SdockerError
from slurm_docker.images import cuts, lasting, volumes
from slurm_docker.images.index import Store
from slurm_docker.keeper import kept, sole_use
from slurm_docker.rootfs import unsaved
from slurm_docker.slurm import controller
from slurm_docker.wire.operations import CHANGED, DELETED, REPLACED


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "current_jobs", lambda: None)
    return Store(f"{tmp_path}/store")


def test_of_many_who_make_a_volume_one_does(store):
    with ThreadPoolExecutor(8) as pool:
        made = [*pool.map(lambda number: volumes.create(store, "data", {"by": str(number)}), range(16))]
    assert made == [made[0]] * 16 and os.listdir(f"{store.path}/volumes") == ["data"]


def test_a_pin_that_comes_during_a_removal_wins_or_is_refused(store, monkeypatch):
    directory = os.path.dirname(volumes.create(store, "data")["Mountpoint"])
    with monkeypatch.context() as patch:
        patch.setattr(lasting, "users", lambda _: [])
        pin = lasting.pin(directory, "container", "node")
        with pytest.raises(lasting.InUse):
            volumes.remove(store, "data")
    lasting.unpin(pin)
    os.rmdir(f"{directory}/pins")
    with pytest.raises(SdockerError, match="being removed"):
        lasting.pin(directory, "container", "node")
    volumes.remove(store, "data")
    assert os.listdir(f"{store.path}/volumes") == []


@pytest.mark.parametrize("name", ["", ".", "..", "../volumes/data", "data/_data", "data/"])
def test_no_name_leads_out(store, name):
    volumes.create(store, "data")
    with pytest.raises(NotFound):
        volumes.remove(store, name)


def test_a_damaged_record_costs_only_the_labels(store):
    volumes.create(store, "data", {"a": "b"})
    os.truncate(f"{store.path}/volumes/data/record", 5)
    with pytest.raises(SdockerError, match="can't read"):
        volumes.inspect(store, "data")
    assert [(each["Name"], each["Labels"]) for each in volumes.listing(store, {})] == [("data", None)]
    assert volumes.prune(store, {}) == ([], 0)


def test_only_what_its_own_job_has_left_over_lets_a_kept_container_start(store):
    directory = f"{store.path}/kept/dev"
    lasting.create(directory, {}, [])
    node = os.uname().nodename
    lasting.pin(directory, "before-the-requeue", "elsewhere 1 7")
    lasting.pin(directory, "of-a-dead-keeper", f"{node} 2 0")
    own = kept._pin_alone(directory, run=2)
    assert [each.path for each in lasting.users(directory)] == [own]
    with pytest.raises(lasting.InUse):
        kept._pin_alone(directory, run=2)
    lasting.unpin(own)
    lasting.pin(directory, "on-another-node", "elsewhere 2 7")
    with pytest.raises(lasting.InUse, match="on elsewhere"):
        kept._pin_alone(directory, run=2)


def test_another_keeper_of_the_job_keeps_its_container_while_it_lives(store):
    directory = f"{store.path}/kept/dev"
    lasting.create(directory, {}, [])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as keeper:
        lasting.pin(directory, "of-another-group", f"{os.uname().nodename} 2 {keeper.pid}")
        with pytest.raises(lasting.InUse):
            kept._pin_alone(directory, run=2)
    own = kept._pin_alone(directory, run=2)
    assert [each.path for each in lasting.users(directory)] == [own]


def test_containers_of_one_keeper_share_a_sole_pin_without_asking_slurm(store, monkeypatch):
    directory = os.path.dirname(volumes.create(store, "data")["Mountpoint"])
    questions = []
    monkeypatch.setattr(controller, "current_jobs", lambda: questions.append("squeue"))
    # One pin in 256 would tidy up.
    monkeypatch.setattr(os, "urandom", lambda size: b"x" * size)
    lasting.pin(directory, "a-reader", "elsewhere")
    own = [sole_use.pin(directory, name, 2, is_shared_in_keeper=True) for name in ("db", "backup", "db")]
    assert len({*own}) == 2 and not questions
    lasting.pin(directory, "on-another-node", "elsewhere 2 7")
    with pytest.raises(sole_use.Taken):
        sole_use.pin(directory, "third", 2, is_shared_in_keeper=True)
    assert questions and len(lasting.all_pins(directory)) == 4


def test_of_two_who_come_at_once_the_one_who_sees_the_other_gives_way(store, monkeypatch):
    directory = os.path.dirname(volumes.create(store, "data")["Mountpoint"])
    pin = lasting.pin

    def beside_another(directory, container, text):
        pin(directory, "rival", "elsewhere 2 7")
        return pin(directory, container, text)

    monkeypatch.setattr(lasting, "pin", beside_another)
    with pytest.raises(sole_use.Taken):
        sole_use.pin(directory, "db", 2, is_shared_in_keeper=True)
    assert [each.container for each in lasting.all_pins(directory)] == ["rival"]


def test_a_last_save_that_a_signal_has_cut_off_is_made_before_the_container_ends():
    keeping = mock.Mock(**{"_save_all.side_effect": [SdockerError("python was killed"), None]})
    container = mock.Mock(has_unsaved_output=False)
    assert kept.Keeping._save_last(keeping, container) == ""
    assert keeping._save_all.call_count == 2 and not container.has_unsaved_output


def directory(version, kind=CHANGED):
    return kind, True, 0, (version,)


def file(version):
    return CHANGED, False, 1, (version,)


def test_a_save_has_only_what_is_new():
    before = {b"a": directory(1), b"a/b": directory(1), b"a/b/same": file(1), b"a/b/edited": file(1)}
    before |= {b"a/gone": directory(1), b"a/gone/too": file(1), b"kept": directory(1, REPLACED), b"kept/x": file(1)}
    now = {path: state for path, state in before.items() if b"gone" not in path} | {b"a/b/edited": file(2)}
    assert unsaved.difference(before, before) == {}
    assert unsaved.difference(before, now) == {
        b"a": CHANGED,
        b"a/b": CHANGED,
        b"a/b/edited": CHANGED,
        b"a/gone": DELETED,
    }


def test_a_directory_that_now_hides_the_images_is_saved_whole():
    before = {b"a": directory(1), b"a/same": file(1)}
    assert unsaved.difference(before, before | {b"a": directory(2, REPLACED)}) == {b"a": REPLACED, b"a/same": CHANGED}


def test_a_mapped_file_is_saved_again_although_its_times_stand_still(tmp_path):
    (tmp_path / "base").write_bytes(b"old")
    with open(tmp_path / "base", "r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        memory[0] = 0
        before, mapped = unsaved.listing(str(tmp_path)), unsaved.mapped_for_writing([os.getpid()])
        memory[1] = 0
        now = unsaved.listing(str(tmp_path))
    assert b"base" in mapped
    assert unsaved.difference(unsaved.doubting(before, [b"base"]), now) == {b"base": CHANGED}


@given(st.lists(st.integers(1, 2**30), min_size=1, max_size=300))
def test_saves_stay_few(sizes):
    stack = []
    for size in sizes:
        stack.append(size)
        count = cuts.saves_to_join(stack)
        stack[-count:] = [sum(stack[-count:])]
    assert len(stack) <= 8 and all(size > cuts.WORTH_A_FILE for size in stack[:-1])
