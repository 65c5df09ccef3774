"""A function that runs in a worker gives its output and its errors to the caller, and ends when they stop."""

import errno
import os
import select
import signal

import pytest

from slurm_docker.api import image_work
from slurm_docker.common import forks, workers
from slurm_docker.common.errors import NotFound, SdockerError
from slurm_docker.common.streams import file_entry


def test_an_error_keeps_its_kind_and_its_hint(tmp_path, monkeypatch):
    monkeypatch.setenv("SDOCKER_STORE", str(tmp_path))
    with pytest.raises(NotFound, match="No such image: absent") as caught:
        workers.result(image_work.remove, "absent", False)
    assert "sdocker images" in caught.value.hint


@pytest.mark.parametrize(
    ("number", "words"),
    [(errno.ENOTCONN, "squashfuse_ll"), (errno.ECONNABORTED, "squashfuse_ll"), (errno.EIO, "usual")],
)
def test_a_dead_fuse_server_is_not_blamed_on_the_image(number, words):
    with pytest.raises(SdockerError) as caught, forks.doing("mount /dev", "the usual hint"):
        raise OSError(number, os.strerror(number))
    assert words in caught.value.hint


def test_a_fault_is_an_error_with_no_traceback():
    with pytest.raises(SdockerError, match=r"^file_entry failed: TypeError"):
        workers.result(file_entry)


def test_closing_the_output_ends_the_worker_and_a_kill_is_an_error(tmp_path, monkeypatch):
    source = "import os, time\ndef idle():\n    yield str(os.getpid()).encode()\n    time.sleep(600)"
    (tmp_path / "idling.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    chunks = workers.output(__import__("idling").idle)
    pid = int(next(chunks))
    pidfd = os.pidfd_open(pid)
    chunks.close()
    assert select.select([pidfd], [], [], 60)[0]
    os.close(pidfd)

    chunks = workers.output(__import__("idling").idle)
    os.kill(int(next(chunks)), signal.SIGKILL)
    with pytest.raises(SdockerError, match="was killed"):
        next(chunks)
