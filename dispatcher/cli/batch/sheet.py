"""Reads a sample sheet as a spreadsheet saves it. Cells stay text; what is ambiguous is refused.

The columns that the job asks for tell the header from a title, and so the separator too.
"""

import csv
import difflib
import io
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from dispatcher.cli.batch.template import INDEX, Row
from dispatcher.model.errors import InvalidInput
from dispatcher.model.plan import CONTAINERS_MAX

SHEET_BYTES_MAX = 16 * 2**20
HEADER_WITHIN_ROWS = 50
LABEL_LENGTH_MAX = 60
_SEPARATORS = ",;\t|"
_FOOTERS = ("total", "totals", "grand total")
_COLUMNS_SHOWN = 20


class UnknownColumns(InvalidInput):
    """Has one problem for each of `names`."""

    def __init__(
        self, names: Sequence[str], columns: Sequence[str], source: str, line: int = 0
    ) -> None:
        by_key = {key_of(column): column for column in columns if column}
        listed = ", ".join(repr(column[:60]) for column in islice(by_key.values(), _COLUMNS_SHOWN))
        problems = []
        for name in names:
            close = difflib.get_close_matches(key_of(name), by_key, n=1, cutoff=0.75)
            hint = f"did you mean {{{{{by_key[close[0]]}}}}}? It" if close else "it"
            literal = "" if close else " Write {{{{ for a literal {{"
            problems.append(f"{source} has no column {{{{{name}}}}}; {hint} has {listed}.{literal}")
        super().__init__(*problems)
        self.names = names
        self.header = SheetRecord(line, list(columns))


@dataclass(frozen=True, slots=True)
class SheetRecord:
    line: int
    cells: list[str]
    """Trimmed, and not all empty."""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def keys(self) -> list[str]:
        return list(map(key_of, self.cells))


def key_of(name: str) -> str:
    """`Sample ID`, `#sample-id` and `sample_id` are one column."""
    words = unicodedata.normalize("NFC", name).casefold().lstrip("#").strip()
    return re.sub(r"[\s_-]+", "_", words)


def read_rows(path: str, names: Sequence[str], with_array: bool = False) -> list[Row]:
    source = "stdin" if path == "-" else path
    return parse_rows(read_text(path, source), source, names, with_array)


def parse_table(
    text: str, source: str, names: Sequence[str]
) -> tuple[str, SheetRecord, list[SheetRecord]]:
    """The separator, the header that has `names`, and the rows below it."""
    separator, header = _find_header(text, source, names)
    columns = {name: column_of(name, header, source) for name in names}
    body = _records(text, separator, source, strict_after_line=header.line)
    records = list(islice((r for r in body if r.line > header.line), CONTAINERS_MAX + 1))
    if not records:
        raise InvalidInput(f"{source}:{header.line}: there is no row below this header")
    if len(records) > CONTAINERS_MAX:
        raise InvalidInput(f"{source}: more than the limit of {CONTAINERS_MAX:,} rows")
    width = max(index for index, cell in enumerate(header.cells, 1) if cell)
    used = list(dict.fromkeys(columns.values()))
    for record in records:
        if fault := _fault(record, header, width, used):
            raise InvalidInput(f"{source}:{record.line}: column {fault[0] + 1}: {fault[1]}")
    if (word := records[-1].cells[0]).casefold().rstrip(":") in _FOOTERS:
        raise InvalidInput(
            f"{source}:{records[-1].line}: column 1: {word!r} may be a footer or a row; "
            "delete it, or move it up if it is a row"
        )
    return separator, header, records


def parse_rows(text: str, source: str, names: Sequence[str], with_array: bool = False) -> list[Row]:
    _, header, records = parse_table(text, source, names)
    if with_array and INDEX in header.keys:
        raise InvalidInput(
            f"{source}:{header.line}: column {header.keys.index(INDEX) + 1}: "
            "{{index}} could mean this column or the number from --array; rename the column"
        )
    columns = {name: column_of(name, header, source) for name in names}
    used = list(dict.fromkeys(columns.values()))
    return [
        Row(
            str(number),
            label,
            f"row {number} ({source}:{record.line})",
            {name: record.cells[column] for name, column in columns.items()},
        )
        for number, (record, label) in enumerate(
            zip(records, _labels(records, header, used), strict=True), 1
        )
    ]


def read_text(path: str, source: str) -> str:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as stream:
            raw = stream.read(SHEET_BYTES_MAX + 1)
    except OSError as error:
        raise InvalidInput(f"{source}: cannot read the sheet: {error.strerror}") from None
    if len(raw) > SHEET_BYTES_MAX:
        raise InvalidInput(f"{source}: larger than the limit of {SHEET_BYTES_MAX // 2**20}MiB")
    try:
        text = raw.decode("utf-8-sig")
        if "\0" not in text:
            return text
        line = raw.count(b"\n", 0, raw.index(0)) + 1
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
    raise InvalidInput(f'{source}:{line}: not UTF-8 text; save the sheet as "CSV UTF-8"')


def _records(
    text: str, separator: str, source: str, strict_after_line: int | None = None
) -> Iterator[SheetRecord]:
    """Titles may hold any quotes. Below them, one that is left open would swallow rows."""
    lines, line = io.StringIO(text, newline=None), 1
    while True:
        strict = strict_after_line is not None and line > strict_after_line
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        start = lines.tell()
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if not strict:
                return
            lines.seek(start)
            raise InvalidInput(
                f"{source}:{line}: column {_broken_column(lines.readline(), separator)}: {error}. "
                'A cell that starts with " must end with one, and a " inside it is written ""'
            ) from None
        if any(cells):
            yield SheetRecord(line, cells)
        line += reader.line_num


def _broken_column(line: str, separator: str) -> int:
    sep = re.escape(separator)
    whole_cell = re.compile(rf' *+(?:"(?:[^"]|"")*+"|(?!")[^{sep}]*){sep}')
    column, position = 1, 0
    while match := whole_cell.match(line, position):
        column, position = column + 1, match.end()
    return column


def _find_header(text: str, source: str, names: Sequence[str]) -> tuple[str, SheetRecord]:
    """The row with most of the wanted columns; of those the widest, and then the first."""
    wanted = set(map(key_of, names))
    separators = "\t,;|" if source.lower().endswith(".tsv") else _SEPARATORS
    tops = {s: list(islice(_records(text, s, source), HEADER_WITHIN_ROWS)) for s in separators}
    candidates = [(s, record) for s, records in tops.items() for record in records]
    if not candidates:
        raise InvalidInput(f"{source}: is empty; a sheet has a header, and a row for each copy")
    separator, header = max(
        candidates, key=lambda c: (len(wanted.intersection(c[1].keys)), c[1].filled, -c[1].line)
    )
    if not wanted.intersection(header.keys):
        # A row of data may be the widest, with commas in its cells.
        separator, header = next(
            (c for c in sorted(candidates, key=lambda c: c[1].line) if _heads(c[1], tops[c[0]])),
            (separator, header),
        )
    if unknown := [name for name in names if key_of(name) not in header.keys]:
        raise UnknownColumns(unknown, header.cells, source, header.line)
    above = next((r for r in tops[separator] if r.line == header.line - 1), None)
    if (
        len(wanted) == 1
        and above
        and 1 < header.filled <= above.filled
        and above.cells[0][:1] != "#"
    ):
        column = column_of(names[0], header, source) + 1
        raise InvalidInput(
            f"{source}:{header.line}: column {column}: {names[0]!r} is here, "
            f"but line {above.line} looks like the header; if that is a title, delete it"
        )
    return separator, header


def _heads(record: SheetRecord, top: Sequence[SheetRecord]) -> bool:
    return record.filled > 1 and all(record.filled >= other.filled for other in top)


def column_of(name: str, header: SheetRecord, source: str) -> int:
    first, *others = (index for index, key in enumerate(header.keys) if key == key_of(name))
    if others:
        raise InvalidInput(
            f"{source}:{header.line}: columns {first + 1} and {others[0] + 1} are both {name!r}"
        )
    return first


def _fault(
    record: SheetRecord, header: SheetRecord, width: int, used: Sequence[int]
) -> tuple[int, str] | None:
    cells = record.cells
    if (extra := next((i for i in range(width, len(cells)) if cells[i]), None)) is not None:
        return extra, (
            f"{cells[extra][:60]!r} has no heading on line {header.line}; "
            "put a cell that holds the separator in double quotes"
        )
    if (missing := next((i for i in used if i >= len(cells)), None)) is not None:
        return missing, f"the row ends before its {header.cells[missing]!r}"
    if used and not any(cells[i] for i in used):
        return used[0], f"{header.cells[used[0]]!r} is empty, and the job uses nothing else here"
    if key_of(cells[0]) == key_of(header.cells[0]) and record.keys[:width] == header.keys[:width]:
        return 0, f"this repeats the header of line {header.line}; delete one of them"
    if header.filled > 1 and record.filled == 1 and cells[0].startswith("#"):
        return 0, "this may be a comment or a row; move comments above the header"
    return None


def _labels(records: Sequence[SheetRecord], header: SheetRecord, used: Sequence[int]) -> list[str]:
    """By the first of the job's columns that tells all rows apart, or else by number."""
    for column in used:
        cells = [record.cells[column] for record in records]
        if len(set(cells)) == len(cells) and all(0 < len(c) <= LABEL_LENGTH_MAX for c in cells):
            key = key_of(header.cells[column])[:LABEL_LENGTH_MAX]
            return [f"{key}={cell}" for cell in cells]
    return [f"row={number}" for number in range(1, len(records) + 1)]
