"""Which version of a changing policy sdockerd goes by."""

from types import SimpleNamespace

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.helper import policy as reloading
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
    monkeypatch.setattr(config, "read", lambda _: config.parse(path.read_bytes() if path.exists() else b""))
    return path


@pytest.fixture
def policy(file, clock):
    policy = reloading.Policy()
    policy.refresh()
    return policy


@pytest.fixture
def after(policy, clock):
    """The value of evict_below that eviction gets some seconds on, if it may run."""

    def look(seconds):
        clock.now += seconds
        policy.refresh()
        return policy.last_valid.images.evict_below if policy.is_settled() else None

    return look


def test_eviction_waits_until_a_change_has_stood(file, after):
    assert after(2) == "100g"
    file.write_text('[images]\nevict_below = "0"')
    assert [after(60), after(1), after(1)] == [None, None, "0"]


def test_a_request_gets_a_change_at_once(file, policy):
    file.write_text('[images]\ndeny = ["a"]')
    policy.refresh()
    assert policy.current().images.deny == ("a",)


@pytest.mark.parametrize("gap", [lambda file: file.write_text(""), lambda file: file.unlink()], ids=["empty", "absent"])
def test_a_file_that_is_being_saved_evicts_nothing(file, after, gap):
    gap(file)
    assert after(60) is None
    file.write_text('[images]\nevict_below = "O"')
    assert [after(1), after(60)] == [None, None]
    # The control: a gap that lasts brings the defaults.
    gap(file)
    assert [after(0), after(2)] == [None, "10g"]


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
    assert [after(0), after(60)] == [None, None]
    with pytest.raises(SdockerError, match=words):
        policy.current()
    assert caplog.text.count(words) == 1
    assert policy.last_valid.images.evict_below == "100g"
