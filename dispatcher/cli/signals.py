"""Signals as exceptions in the main thread, so that `with` blocks clean up."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dispatcher.client.background import ENDING as ENDING


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number)


def _handle_with(handler: Callable[[int, object], None]) -> None:
    for number in ENDING:
        # nohup, and `&` in a script, ask us to ignore some.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def raise_on_signals() -> None:
    _handle_with(_interrupt)


@contextmanager
def first_signal_deferred() -> Iterator[None]:
    """Let the block finish before a signal takes effect, unless a second one comes."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        raise_on_signals()

    _handle_with(note)
    try:
        yield
    finally:
        raise_on_signals()
    if received:
        raise Interrupted(received[0])
