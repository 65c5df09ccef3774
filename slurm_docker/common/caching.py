"""A cache for answers that may change, but not while a node's ranks start."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


def for_seconds(seconds: float) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """An answer is used again for at most so long."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.lru_cache(maxsize=64)
        def within(_period: int, *arguments: Hashable) -> T:
            return function(*arguments)

        return lambda *arguments: within(int(time.monotonic() / seconds), *arguments)

    return decorate
