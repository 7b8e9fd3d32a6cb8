"""Which attempts wait for their image, for the dispatcher to tell their owners."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from crunch_run.protocol import Json, status
from crunch_run.state.directory import Directory


@contextmanager
def shown(directory: Directory, attempt: str | None) -> Iterator[None]:
    if attempt is None:
        yield
        return
    os.close(os.open(_marker(directory, attempt), os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(_marker(directory, attempt))


def fields(directory: Directory, attempt: str) -> Json:
    """What the status of a running attempt gains."""
    return {"pulling": True} if os.path.exists(_marker(directory, attempt)) else {}


class Herald:
    """Announces the start and the end of a pull, which the next probe would show only later."""

    def __init__(self, directory: Directory, send: Callable[[Json], None]) -> None:
        self._directory = directory
        self._send = send
        self._pulling: set[str] = set()

    def review(self, present: list[str]) -> None:
        pulling = {attempt for attempt in present if fields(self._directory, attempt)}
        for attempt in sorted((pulling ^ self._pulling).intersection(present)):
            news = {**status(attempt, "", "running"), "pulling": attempt in pulling}
            self._send({"event": "pull", "status": news})
        self._pulling = pulling


def _marker(directory: Directory, attempt: str) -> str:
    return f"{directory.attempt(attempt)}/pulling"
