"""The rows that a job is copied for, and the lists of numbers that `--array` and `--rows` take."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dispatcher.model.errors import InvalidInput
from dispatcher.model.plan import CONTAINERS_MAX

_RANGE = re.compile(r"(\d{1,15})(?:-(\d{1,15})(?::(0*[1-9]\d{0,14}))?)?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Row:
    number: str
    """What selects it, in `--rows` or `--array`."""
    label: str
    """Unique, and the same however the sheet was saved."""
    place: str
    """Where to find it, for errors."""
    cells: Mapping[str, str]
    """By the names that the job uses."""


def in_rows(problem: str, rows: Sequence[Row]) -> str:
    if not rows:
        return problem
    others = f"; also for {as_ranges(row.number for row in rows[1:])}" if rows[1:] else ""
    return f"{rows[0].place}{others}: {problem}"


def numbers(text: str, option: str) -> list[str]:
    """`1-3,10-30:10` gives 1, 2, 3, 10, 20, 30. Leading zeros set the width."""
    found: list[str] = []
    for part in text.replace(" ", "").split(","):
        if not (match := _RANGE.fullmatch(part)):
            raise InvalidInput(
                f"{option}: {part!r} is not a number or a range like 1-100 or 0-90:10"
            )
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not span:
            raise InvalidInput(f"{option}: {part!r} ends before it starts")
        if len(found) + len(span) > CONTAINERS_MAX:
            raise InvalidInput(f"{option}: more than the limit of {CONTAINERS_MAX:,} numbers")
        width = len(match[1]) if match[1].startswith("0") else 0
        found += (str(number).zfill(width) for number in span)
    [(commonest, times)] = Counter(map(int, found)).most_common(1)
    if times > 1:
        raise InvalidInput(f"{option}: {commonest} appears twice")
    return found


def as_ranges(given: Iterable[str]) -> str:
    """The inverse of `numbers`."""
    runs: list[list[str]] = []
    for number in sorted(set(given), key=int):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(run) for run in runs)


def array_rows(text: str, names: Iterable[str]) -> list[Row]:
    return [
        Row(index, f"index={index}", f"index {index}", dict.fromkeys(names, index))
        for index in numbers(text, "--array")
    ]
