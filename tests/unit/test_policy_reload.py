"""sdockerd's two threads share one reading of the policy."""

import threading

import pytest

from slurm_docker import config
from slurm_docker.errors import SdockerError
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
