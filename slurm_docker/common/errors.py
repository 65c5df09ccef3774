"""The one kind of failure that users see: what went wrong, and what to do next."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

from . import delegation

EXIT_FAILED = 125
_collecting: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("collecting", default=None)


class SdockerError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class NotFound(SdockerError):
    """No container or image has this name. Docker's commands end with 1 for that."""


class NoImage(NotFound):
    """A container's image is not there, and was not to be pulled."""


class NotRunning(NotFound):
    """The container has ended, has not started yet, or is paused."""


class Conflict(SdockerError):
    """A name is taken, or the thing is in use."""


class AlreadyRunning(SdockerError):
    """A container was to be started, and runs."""


class NeedsAdmin(SdockerError):
    """The node lacks something that only an admin can provide."""


class NoNamespaces(SdockerError):
    """The node allows this user no user namespace."""


class OutsideJob(SdockerError):
    """The caller is in no step of a job. `claimed_job` is its SLURM_JOB_ID, which only chooses the words."""

    def __init__(self, claimed_job: str = "") -> None:
        if claimed_job:
            super().__init__(
                f"this process is in no step of a Slurm job, although SLURM_JOB_ID is {claimed_job[:20]}",
                "in salloc's shell, put srun in front; under srun, the site needs ProctrackType=proctrack/cgroup",
            )
        else:
            super().__init__(
                "sdocker runs only inside a Slurm job",
                "put srun in front, or use a batch script; for a job that runs: srun --jobid=JOB --overlap",
            )


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Gathers what this thread has to `tell`, for a server whose stderr nobody sees."""
    lines: list[str] = []
    token = _collecting.set(lines)
    try:
        yield lines
    finally:
        _collecting.reset(token)


def tell(text: str) -> None:
    """One write, so that the lines of several ranks don't mix."""
    if (gathered := _collecting.get()) is not None:
        gathered.append(text)
        return
    lines = "".join(f"sdocker: {line}\n" for line in text.splitlines()).encode(errors="replace")
    with contextlib.suppress(OSError):
        if task := delegation.task.get():
            task.write(lines)
        else:
            os.write(2, lines)


def report(error: SdockerError) -> None:
    tell(f"error: {error.message}" + (f"\nhint: {error.hint}" if error.hint else ""))


def last_reported(output: str) -> SdockerError | None:
    """Returns the last error that another of sdocker's processes has written to this output, as `report` does."""
    _, mark, text = output.rpartition("sdocker: error: ")
    if not mark:
        return None
    message, _, hint = text.strip().partition("\nsdocker: hint: ")
    return SdockerError(message, hint)


def suggest(word: str, known: list[str], otherwise: str) -> str:
    """A hint that names the nearest of `known`."""
    import difflib

    near = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {near[0]}?" if near else otherwise
