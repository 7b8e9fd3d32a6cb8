"""What both kinds of queue have in common."""

from collections.abc import Callable, Sequence
from enum import StrEnum

from dispatcher.model.container import Container

Listener = Callable[[Sequence[Container]], None]


class Restoration(StrEnum):
    """Whether the queue came from a backup, and so may lack what the nodes have."""

    NEVER = "never"
    UNSURVEYED = "unsurveyed"
    """Not every instance has been probed since."""
    SURVEYED = "surveyed"
