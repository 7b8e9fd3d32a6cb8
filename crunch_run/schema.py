"""Reading and writing JSON by the annotations of a NamedTuple, with only the standard library.

A record is an object: unknown keys are ignored, and a field at its default may be left out. The
annotations are read as they stand, so the module of a record must not postpone them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, Union, cast, get_args, get_origin

from crunch_run.protocol import Json, Refused

T = TypeVar("T")
_Reader = Callable[[Any], Any]

LOCAL = "local"
"""In `Annotated`: the runner fills this field in itself, and never reads it."""

_ROWS: set[type] = set()
_SCALARS = {bool: "true or false", int: "a whole number", str: "text"}


class Rule:
    """In `Annotated`: what a value must satisfy beside its type."""

    def __init__(self, holds: Callable[[Any], object], expected: str) -> None:
        self.holds = holds
        self.expected = expected


class _Invalid(Exception):
    place = ""


def between(low: float, high: float) -> Rule:
    return Rule(lambda value: low <= value <= high, f"from {low:g} to {high:g}")


def row(record: type[T]) -> type[T]:
    """Marks a record that travels as a list of its fields."""
    _ROWS.add(record)
    return record


def read(record: type[T], value: object, name: str) -> T:
    """Raise Refused, which gives the place of the first fault, beginning with `name`."""
    try:
        return cast(T, _reader(cast(Any, record))(value))
    except _Invalid as error:
        raise Refused(f"{name}{error.place}: must be {error}") from None


def write(record: NamedTuple) -> Json:
    defaults = record._field_defaults
    return {
        name: _written(value)
        for name, value in zip(record._fields, record)
        if name not in defaults or value != defaults[name]
    }


def _written(value: Any) -> object:
    if isinstance(value, (list, tuple)):
        is_record = hasattr(value, "_fields") and type(value) not in _ROWS
        return write(cast(Any, value)) if is_record else [*map(_written, value)]
    if isinstance(value, (str, int, float)) or value is None:
        return value
    return {key: _written(item) for key, item in value.items()}


@cache
def _reader(kind: Any) -> _Reader:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _checked(_reader(parts[0]), parts[1:])
    if origin is Union:  # Only Optional.
        given = _reader(parts[0])
        return lambda value: None if value is None else given(value)
    if origin is tuple:
        return _row_reader(parts, tuple)
    if origin is Sequence:
        each = _reader(parts[0])
        return lambda value: [_at(n, each, item) for n, item in enumerate(_of(list, value))]
    if origin in (Mapping, dict):
        each = _reader(parts[1])
        return lambda value: {key: _at(key, each, item) for key, item in _of(dict, value).items()}
    if kind in _ROWS:
        return _row_reader(kind.__annotations__.values(), kind._make)
    if kind in _SCALARS:
        return lambda value: _of(kind, value)
    if kind is Any:
        return lambda value: value
    return _number if kind is float else _record_reader(kind)


def _record_reader(kind: Any) -> _Reader:
    fields = kind.__annotations__.items()
    readers = {name: _reader(field) for name, field in fields if LOCAL not in get_args(field)}
    required = dict.fromkeys(name for name in readers if name not in kind._field_defaults)

    def read_record(value: Any) -> Any:
        given = {**required, **_of(dict, value)}.items()
        return kind(**{key: _at(key, readers[key], item) for key, item in given if key in readers})

    return read_record


def _row_reader(kinds: Any, make: _Reader) -> _Reader:
    readers = [*map(_reader, kinds)]

    def read_row(value: Any) -> Any:
        if len(_of(list, value)) != len(readers):
            raise _Invalid(f"a list of {len(readers)}")
        return make(map(_at, range(len(readers)), readers, value))

    return read_row


def _checked(reader: _Reader, rules: Sequence[Rule]) -> _Reader:
    def read_checked(value: Any) -> Any:
        value = reader(value)
        for rule in rules:
            if not rule.holds(value):
                raise _Invalid(rule.expected)
        return value

    return read_checked


def _at(key: int | str, reader: _Reader, value: object) -> Any:
    try:
        return reader(value)
    except _Invalid as error:
        error.place = (f"[{key}]" if isinstance(key, int) else f".{key[:100]}") + error.place
        raise


def _of(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise _Invalid({**_SCALARS, list: "a list", dict: "an object"}[kind])
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise _Invalid("a number")
    return float(value)
