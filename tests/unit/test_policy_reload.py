"""Which version of a changing policy sdockerd goes by."""

import pytest

from slurm_docker.common.errors import SdockerError
from slurm_docker.helper import policy as reloading
from slurm_docker.wire import config


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    path.write_text('[images]\nmin_free_space = "100g"')
    monkeypatch.setattr(config, "PATH", str(path))
    # The real one takes only root's files.
    monkeypatch.setattr(config, "read", lambda _: config.parse(path.read_bytes() if path.exists() else b""))
    return path


@pytest.fixture
def policy(file):
    policy = reloading.Policy()
    policy.refresh()
    return policy


def test_a_request_gets_a_change_at_once(file, policy):
    file.write_text('[images]\ndeny = ["a"]')
    policy.refresh()
    assert policy.current().images.deny == ("a",)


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
def test_a_mistake_refuses_requests_and_is_logged_once(file, policy, caplog, text, words):
    file.write_text(text)
    policy.refresh()
    policy.refresh()
    with pytest.raises(SdockerError, match=words):
        policy.current()
    assert caplog.text.count(words) == 1
    assert policy.last_valid.images.min_free_space == "100g"
