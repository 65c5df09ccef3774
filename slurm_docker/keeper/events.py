"""What has lately happened to the job's containers, for Docker's `events`."""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Iterator

from ..common.errors import SdockerError
from ..wire.operations import Event, ReadEvents
from .container import Container

KEPT = 4096


class Events:
    def __init__(self) -> None:
        self._added = threading.Condition()
        self._latest: collections.deque[Event] = collections.deque(maxlen=KEPT)
        self._count = 0

    def add(self, container: Container, action: str, **details: str) -> None:
        labels = container.first.request.metadata.labels
        image = container.plan.image.name
        with self._added:
            self._latest.append(Event(time.time_ns(), action, container.id, container.name, image, labels, details))
            self._count += 1
            self._added.notify_all()

    def follow(self, wanted: ReadEvents, waiting: Callable[[], None]) -> Iterator[Event]:
        """`waiting` is called now and then, and raises if the client has gone."""
        with self._added:
            seen = self._count - len(self._latest)
        is_over = False
        while not is_over:
            waiting()
            is_over = 0 < wanted.until < time.time_ns()
            with self._added:
                if seen == self._count and not is_over:
                    self._added.wait(1)
                if self._count - seen > KEPT:
                    raise SdockerError(f"the client has fallen more than {KEPT} events behind")
                newest = [*itertools.islice(reversed(self._latest), self._count - seen)]
                seen = self._count
            for event in reversed(newest):
                if wanted.since <= event.nanoseconds and not 0 < wanted.until < event.nanoseconds:
                    yield event
