"""Copies the entries of a job for each row, and refuses what cannot be meant."""

import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from crunch_run.staging import patterns
from dispatcher.cli.batch import sheet, template
from dispatcher.cli.batch.template import Row, array_rows, as_ranges, in_rows, numbers
from dispatcher.cli.terminal import complain
from dispatcher.client.replies import Json, succeeded
from dispatcher.model.errors import InvalidInput
from dispatcher.model.plan import CONTAINERS_MAX

REQUEST_BYTES_MAX = 64 * 2**20

Locate = Callable[[int, template.Path, str], str]
"""Puts the place of an entry's field before a cause."""


@dataclass(frozen=True, slots=True)
class Copies:
    """Where the containers of a request came from."""

    origins: list[tuple[int, Row | None]]
    """For each, the index of the entry that it was made from, and its row."""
    option: str
    """The one that selects rows."""

    def option_for_failed(self, containers: Sequence[Json]) -> str | None:
        """What repeats the rows that did not succeed, unless that is all of them or none."""
        pairs = list(zip((row for _, row in self.origins), containers, strict=True))
        failed = {row.number for row, container in pairs if row and not succeeded(container)}
        if not failed or failed == {row.number for row, _ in pairs if row}:
            return None
        return f"{self.option} {as_ranges(failed)}"


def make_copies(
    entries: Sequence[Any], each: str | None, array: str | None, only: str | None, locate: Locate
) -> tuple[list[Any], Copies]:
    if each is not None and array is not None:
        raise InvalidInput("--each and --array cannot be combined; add a column to the sheet")
    if each is None and only is not None:
        raise InvalidInput("--rows: needs --each")
    uses = [list(template.placeholders(entry)) for entry in entries]
    rows = _rows(uses, each, array, locate)
    if only is not None:
        rows = _chosen(rows, only)
    if not any(uses):
        complain("the job has no {{...}}, so it is made once and not for each row")
    if (total := sum(len(rows) if used else 1 for used in uses)) > CONTAINERS_MAX:
        raise InvalidInput(
            f"{total:,} containers are more than the limit of {CONTAINERS_MAX:,}; "
            "submit them in parts, by --rows or a shorter --array"
        )

    made: list[Any] = []
    copies = Copies([], "--array" if each is None else "--rows")
    size = 0
    for index, (entry, used) in enumerate(zip(entries, uses, strict=True)):
        bare_size = len(json.dumps(entry)) - sum(len(name) + 4 for name, _ in used)
        for row in rows if used else [None]:
            size += bare_size + sum(len(row.cells[name]) for name, _ in used if row)
            if size > REQUEST_BYTES_MAX:
                raise InvalidInput("the copies are larger than the limit of 64MiB; split the rows")
            try:
                copy = template.filled(entry, row.cells if row else {})
            except KeyError as key:
                raise InvalidInput(
                    in_rows(locate(index, (), f"has {key} twice"), [row] if row else [])
                ) from None
            made.append(copy | {"row": row.label} if row and type(copy) is dict else copy)
            copies.origins.append((index, row))
    return made, copies


def _rows(
    uses: Sequence[Sequence[tuple[str, template.Path]]],
    each: str | None,
    array: str | None,
    locate: Locate,
) -> list[Row]:
    places: dict[str, tuple[int, template.Path]] = {}
    for index, used in enumerate(uses):
        for name, path in used:
            places.setdefault(name, (index, path))
    if "" in places:
        cause = "a {{ has no name and }} after it; write {{{{ for a literal {{"
        raise InvalidInput(locate(*places[""], cause))
    try:
        if each is not None:
            return sheet.read_rows(each, list(places))
        if unknown := [name for name in places if sheet.key_of(name) != "index"]:
            raise sheet.UnknownColumns(unknown, ["index"], "--array")
        return array_rows(array or "", places)
    except sheet.UnknownColumns as error:
        pairs = zip(error.names, error.problems, strict=True)
        raise InvalidInput(*(locate(*places[name], cause) for name, cause in pairs)) from None


def _chosen(rows: Sequence[Row], only: str) -> list[Row]:
    wanted = sorted(map(int, numbers(only, "--rows")))
    if wanted[0] < 1 or wanted[-1] > len(rows):
        raise InvalidInput(f"--rows: the sheet has rows 1 to {len(rows)}, counted below its header")
    return [rows[number - 1] for number in wanted]


def refuse_shared_outputs(entries: Sequence[Any], copies: Copies, locate: Locate) -> None:
    writers: dict[str, Row] = {}
    for entry, (index, row) in zip(entries, copies.origins, strict=True):
        for position, destination in _destinations(entry):
            if (
                row
                and (first := writers.setdefault(posixpath.normpath(destination), row)) is not row
            ):
                cause = (
                    f"{first.place} writes {destination!r} too; "
                    "the destination needs a {{column}} that differs between them"
                )
                raise InvalidInput(in_rows(locate(index, ("outputs", position), cause), [row]))


def _destinations(entry: Any) -> Iterator[tuple[int, str]]:
    """Which files a glob will match is not known yet. A wrong shape is the server's to name."""
    outputs = entry.get("outputs") if isinstance(entry, dict) else None
    for position, output in enumerate(outputs if isinstance(outputs, list) else ()):
        match output:
            case {"path": str(path), "url": str(url)} if not patterns.split(path):
                name = posixpath.basename(path.rstrip("/")) if url.endswith("/") else ""
                yield position, url + name
