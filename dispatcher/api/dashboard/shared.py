"""Answers that all open dashboards share, so that ten cost little more than one."""

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

FRESH_S = 0.5
REST_FACTOR = 100
"""An answer is kept this many times as long as it took, so it never has more of the loop."""

T = TypeVar("T")


class Shared(Generic[T]):
    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[float, T]] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        now = time.monotonic()
        self._kept = {name: kept for name, kept in self._kept.items() if kept[0] > now}
        if key not in self._kept:
            began_s = time.thread_time()
            answer = make()
            took_s = time.thread_time() - began_s
            self._kept[key] = now + min(10, max(FRESH_S, took_s * REST_FACTOR)), answer
        return self._kept[key][1]
