"""What a handler has at hand: the keeper's long-lived parts, and one client."""

import contextlib
import socket
from dataclasses import dataclass, field

from ..wire.config import Config
from .connection import Connection
from .facts import Memory, TaskFacts
from .job import Job


@dataclass
class Context:
    config: Config
    connection: Connection
    job: Job
    memory: Memory
    # Whether the keeper goes on after its last client, and whether its directory is on a disk of the site's.
    is_lasting: bool
    is_sites: bool
    # This is closed when the handler has returned.
    cleanup: contextlib.ExitStack
    # This is closed after that, once it is clear that the keeper goes on.
    farewell: contextlib.ExitStack
    is_quiet: bool = False
    facts: TaskFacts = field(init=False)

    def __post_init__(self) -> None:
        self.facts = TaskFacts(self.connection, self.job.storage, self.memory, self.progress, self.cleanup)

    def progress(self, line: str) -> None:
        self.connection.progress("" if self.is_quiet else line)

    def close_when_done(self, line: socket.socket) -> None:
        """A task ends when its line closes. A keeper that lives in the task's step has to end before that."""
        if self.is_lasting:
            line.close()
        else:
            self.farewell.enter_context(line)
