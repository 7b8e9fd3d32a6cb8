"""`dataclasses.replace` in half the time, for the values that every container goes through."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")


def changed(value: T, /, **changes: object) -> T:
    """A copy of a dataclass with two or more fields, all of them positional."""
    kind: type = type(value)
    read, positions = _layout(kind)
    values = list(read(value))
    for name, new in changes.items():
        values[positions[name]] = new
    copy: T = kind(*values)
    return copy


@cache
def _layout(kind: type) -> tuple[Callable[[Any], tuple[object, ...]], dict[str, int]]:
    names = [field.name for field in fields(kind)]
    return attrgetter(*names), {name: position for position, name in enumerate(names)}
