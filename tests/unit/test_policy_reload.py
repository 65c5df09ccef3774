"""sdockerd's threads share one reading of the policy."""

import threading
from types import SimpleNamespace

import pytest

from slurm_docker import config
from slurm_docker.errors import SdockerError
from slurm_docker.node import daemon
from slurm_docker.node.daemon import Policy


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    path.write_text('[images]\nevict_below = "100g"')
    monkeypatch.setattr(config, "PATH", str(path))
    # The real one takes only root's files.
    monkeypatch.setattr(config, "read", lambda: config.parse(path.read_bytes()))
    return path


def test_the_reaper_sees_a_change_with_no_request(file):
    policy = Policy()
    assert policy.current().images.evict_below == "100g"
    file.write_text('[images]\nevict_below = "0"')
    assert policy.last_good().images.evict_below == "0"


def test_a_mistake_that_the_reaper_saw_first_refuses_requests_and_is_logged_once(file, caplog):
    policy = Policy()
    good = policy.current()
    file.write_text("[images]\nalow = []")
    assert policy.last_good() == policy.last_good() == good
    with pytest.raises(SdockerError, match="alow"):
        policy.current()
    assert caplog.text.count("images.alow") == 1


def test_a_slow_reading_does_not_replace_a_newer_one(file, monkeypatch):
    policy, read, seen = Policy(), config.read, []
    request = threading.Thread(target=lambda: seen.append(policy.current()), daemon=True)

    def slow():
        old = read()
        monkeypatch.setattr(config, "read", read)
        file.write_text('[images]\ndeny = ["new/denial"]')
        request.start()
        request.join(0.2)
        seen.append(old)
        return old

    monkeypatch.setattr(config, "read", slow)
    policy.last_good()
    request.join()
    assert [each.images.deny for each in seen] == [(), ("new/denial",)]
    assert policy.current().images.deny == ("new/denial",)


def evictions(policy, monkeypatch, meanwhile=lambda: None):
    seen = []
    monkeypatch.setattr(daemon, "time", SimpleNamespace(sleep=lambda _: meanwhile()))
    ledger = SimpleNamespace(make_room=lambda _, used: seen.append(used.images.evict_below))
    assert daemon._evict_if_settled(policy, ledger) == bool(seen)
    return seen


def test_a_file_that_is_being_saved_evicts_nothing(file, monkeypatch):
    policy = Policy()
    file.write_text("")
    assert evictions(policy, monkeypatch, lambda: file.write_text('[images]\nevict_below = "0"')) == []
    assert evictions(policy, monkeypatch) == ["0"]
    assert evictions(policy, monkeypatch, lambda: file.write_text("")) == []
    # The control: a file that stays empty means the defaults.
    assert evictions(policy, monkeypatch) == ["10g"]


def test_a_broken_file_evicts_nothing(file, monkeypatch):
    policy = Policy()
    assert evictions(policy, monkeypatch) == ["100g"]
    file.write_text('[images]\nevict_below = "O"')
    with pytest.raises(SdockerError, match="evict_below"):
        evictions(policy, monkeypatch)


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 5000], ids=["long", "deep"])
def test_a_value_that_the_parser_gives_up_on_does_not_stop_the_reaper(file, value):
    policy = Policy()
    good = policy.current()
    file.write_text(f"version = {value}")
    assert policy.last_good() == good
    with pytest.raises(SdockerError):
        policy.current()
