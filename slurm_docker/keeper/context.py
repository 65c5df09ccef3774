"""What a handler has at hand: the keeper's long-lived parts, and one client."""

import socket

from ..wire.config import Config
from .connection import Connection
from .facts import Memory, TaskFacts
from .job import Job


class Context:
    def __init__(
        self, config: Config, connection: Connection, job: Job, memory: Memory, is_lasting: bool, is_sites: bool
    ) -> None:
        self.config = config
        self.connection = connection
        self.job = job
        # Whether the keeper goes on after its last client, and whether its directory is on a disk of the site's.
        self.is_lasting = is_lasting
        self.is_sites = is_sites
        self.is_quiet = False
        self.cleanup = connection.cleanup
        self.facts = TaskFacts(connection, job.storage, memory, self.progress)

    def progress(self, line: str) -> None:
        self.connection.progress("" if self.is_quiet else line)

    def close_when_done(self, line: socket.socket) -> None:
        """A task ends when its line closes. A keeper that lives in the task's step has to end before that."""
        if self.is_lasting:
            line.close()
        else:
            self.connection.farewell.enter_context(line)
