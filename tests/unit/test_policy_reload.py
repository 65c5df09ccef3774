"""Which version of a changing policy each of sdockerd's threads gets."""

import threading
from types import SimpleNamespace

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.daemon import policy as reloading
from slurm_docker.wire import config


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(reloading, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    path.write_text('[images]\nevict_below = "100g"')
    monkeypatch.setattr(config, "PATH", str(path))
    # The real one takes only root's files.
    monkeypatch.setattr(config, "read", lambda: config.parse(path.read_bytes() if path.exists() else b""))
    return path


@pytest.fixture
def policy(file, clock):
    return reloading.Policy()


@pytest.fixture
def after(policy, clock):
    """The values of evict_below that eviction and reaping get, some seconds on."""

    def look(seconds):
        clock.now += seconds
        return tuple(each and each.images.evict_below for each in (policy.for_evicting(), policy.for_reaping()))

    return look


def test_a_change_holds_with_no_request_once_it_has_stood(file, after):
    assert after(2) == ("100g", "100g")
    file.write_text('[images]\nevict_below = "0"')
    assert [after(60), after(1), after(1)] == [(None, "100g"), (None, "100g"), ("0", "0")]


def test_a_request_gets_a_change_at_once(file, policy):
    file.write_text('[images]\ndeny = ["a"]')
    assert policy.for_request().images.deny == ("a",)


@pytest.mark.parametrize("gap", [lambda file: file.write_text(""), lambda file: file.unlink()], ids=["empty", "absent"])
def test_a_file_that_is_being_saved_does_not_bring_the_defaults(file, after, gap):
    gap(file)
    assert after(60) == (None, "100g")
    file.write_text('[images]\nevict_below = "O"')
    assert [after(1), after(60)] == [(None, "100g")] * 2
    # The control: a gap that lasts does.
    gap(file)
    assert [after(0), after(2)] == [(None, "100g"), ("10g", "10g")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[images]\nalow = []", "images.alow"),
        (f"version = {'9' * 5000}", "too long"),
        (f"version = 0x{'f' * 5000}", "too long"),
        (f"version = {'[' * 5000}", "too deeply"),
    ],
    ids=["typo", "long", "hexadecimal", "deep"],
)
def test_a_mistake_refuses_requests_and_is_logged_once(file, policy, after, caplog, text, words):
    file.write_text(text)
    assert [after(0), after(60)] == [(None, "100g")] * 2
    with pytest.raises(SdockerError, match=words):
        policy.for_request()
    assert caplog.text.count(words) == 1


def test_a_slow_reading_does_not_replace_a_newer_one(file, policy, monkeypatch):
    read, seen = config.read, []
    request = threading.Thread(target=lambda: seen.append(policy.for_request()), daemon=True)

    def slow():
        old = read()
        monkeypatch.setattr(config, "read", read)
        file.write_text('[images]\ndeny = ["new/denial"]')
        request.start()
        # A request that did not wait would get in here.
        request.join(0.2)
        seen.append(old)
        return old

    file.write_text("")
    monkeypatch.setattr(config, "read", slow)
    policy.for_reaping()
    request.join()
    assert [each.images.deny for each in seen] == [(), ("new/denial",)]
    assert policy.for_request().images.deny == ("new/denial",)
