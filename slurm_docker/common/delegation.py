"""Tells code on a task's side whether it runs in the task, or in a thread of the keeper's that speaks for the task.

Such a thread has the task's directory and umask, and finds the task's variables in `os.environ`. For the rest it has
to ask here. It shares its modules with all other tasks' threads, so nothing of one task's may be cached.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    pid: int
    parent: int
    # The path that the program was called by.
    called: str
    variables: dict[str, str]
    # Writes to its stderr.
    write: Callable[[bytes], object]
    # As `access_errors` in devices/observe.py, under the task's device filter.
    access_errors: Callable[[Sequence[str]], list[tuple[int, int]]]
    # As `terminal` there.
    terminal: Callable[[], bytes]


class Declined(BaseException):
    """The task has to start Python, and do all of the work itself."""


task: contextvars.ContextVar[Task | None] = contextvars.ContextVar("task", default=None)


def pid() -> int:
    """Returns the task's pid for the calls that take 0 for the caller's own."""
    return found.pid if (found := task.get()) else 0


def leave_to_task() -> None:
    """For work that is long, or changes the whole process."""
    if task.get():
        raise Declined
