"""Handles on other processes."""

import contextlib
import os
import subprocess

import pytest

from slurm_docker.privileged.process import Process


@pytest.fixture
def child():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as running,
        contextlib.closing(Process(running.pid)) as process,
    ):
        yield running, process


@pytest.mark.parametrize("reading", [Process.status, Process.has_nodes_ids, Process.mount_namespace])
def test_a_process_that_has_gone_is_reported_as_ended(child, reading):
    """sdockerd takes this error for a cancelled task. Any other goes to its log as a fault."""
    running, process = child
    running.communicate()
    with pytest.raises(ProcessLookupError):
        reading(process)


def test_so_is_one_that_has_left_its_namespaces_before_its_pidfd_says_so(child, monkeypatch):
    running, process = child
    running.kill()
    os.waitid(os.P_PID, running.pid, os.WEXITED | os.WNOWAIT)
    monkeypatch.setattr(process, "wait", lambda seconds: False)
    with pytest.raises(ProcessLookupError):
        process.mount_namespace()


def test_a_file_that_a_live_process_lacks_is_still_an_error(child):
    with pytest.raises(FileNotFoundError):
        child[1].read("missing")


def test_only_the_handle_on_a_mount_namespace_stays_open(child):
    before = len(os.listdir("/proc/self/fd"))
    with open(child[1].mount_namespace(), "rb") as namespace:
        assert os.path.samestat(os.fstat(namespace.fileno()), os.stat("/proc/self/ns/mnt"))
        assert not os.get_inheritable(namespace.fileno())
    assert len(os.listdir("/proc/self/fd")) == before
