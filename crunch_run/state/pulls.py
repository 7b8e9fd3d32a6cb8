"""Which attempts wait for their image, for the dispatcher to tell their owners."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from crunch_run.protocol import Json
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


def _marker(directory: Directory, attempt: str) -> str:
    return f"{directory.attempt(attempt)}/pulling"
