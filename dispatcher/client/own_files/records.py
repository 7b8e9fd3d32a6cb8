"""What this machine remembers of its runs and downloads, in the user's state directory.

Without it every command still works, but nothing that was downloaded can be reused, and `fetch`
treats a run as another machine's.
"""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dispatcher.client.own_files.paths import state_folder

FILE_NAME = "files-1.sqlite"
"""Another format gets another name, so that two releases can share the directory."""
KEPT_S = 365 * 86400
LOCK_WAIT_S = 60
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS runs (
    area TEXT PRIMARY KEY, folder BLOB, places TEXT, outputs TEXT, at REAL
);
CREATE TABLE IF NOT EXISTS outputs (
    container TEXT, number INTEGER, place BLOB, aside INTEGER, at REAL,
    PRIMARY KEY (container, number)
);
CREATE TABLE IF NOT EXISTS files (
    path BLOB, output TEXT, seen TEXT, version TEXT, at REAL, PRIMARY KEY (path, output)
);
CREATE INDEX IF NOT EXISTS files_by_output ON files (output);
CREATE INDEX IF NOT EXISTS runs_by_age ON runs (at);
CREATE INDEX IF NOT EXISTS outputs_by_age ON outputs (at);
CREATE INDEX IF NOT EXISTS files_by_age ON files (at);
"""


class Run(NamedTuple):
    folder: str
    """Where it was started."""
    places: dict[str, str | None]
    """Each destination that the user named, with its `OwnPath.relative`."""
    outputs: set[str]
    """The `output_key` of each. A download takes only what the output's `path` can match."""


class Downloaded(NamedTuple):
    path: str
    seen: str
    """Its version here, just after the download."""
    version: str
    """Its version on the server."""


class Records:
    """A SQLite file that all of a user's clients share. Only one thread may use each `Records`."""

    def __init__(self, warn: Callable[[str], None] = lambda text: None) -> None:
        self._warn = warn
        self._path = state_folder() / FILE_NAME
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=LOCK_WAIT_S)
            self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            self._do_without(error)

    def close(self) -> None:
        self._database.close()

    def note_run(self, area: str, run: Run) -> None:
        places, outputs = json.dumps(run.places), json.dumps(sorted(run.outputs))
        self._write("runs", [(area, os.fsencode(run.folder), places, outputs)])
        for table in ("runs", "outputs", "files"):
            self._change(f"DELETE FROM {table} WHERE at < ?", [(time.time() - KEPT_S,)])

    def run(self, area: str) -> Run | None:
        if not (
            rows := self._read("SELECT folder, places, outputs FROM runs WHERE area = ?", area)
        ):
            return None
        [(folder, places, outputs)] = rows
        return Run(os.fsdecode(folder), json.loads(places), set(json.loads(outputs)))

    def note_outputs(self, outputs: Iterable[tuple[str, int, str, bool]]) -> None:
        """Each is a container, an index in its `collected`, a place, and whether that is aside."""
        self._write(
            "outputs", [(c, n, os.fsencode(place), aside) for c, n, place, aside in outputs]
        )

    def outputs_of(self, container: str) -> dict[int, tuple[str, bool]]:
        rows = self._read("SELECT number, place, aside FROM outputs WHERE container = ?", container)
        return {number: (os.fsdecode(place), bool(aside)) for number, place, aside in rows}

    def note_files(self, output: str, files: Iterable[Downloaded]) -> None:
        self._write("files", [(os.fsencode(f.path), output, f.seen, f.version) for f in files])

    def files_of(self, output: str) -> list[Downloaded]:
        rows = self._read("SELECT path, seen, version FROM files WHERE output = ?", output)
        return [Downloaded(os.fsdecode(path), seen, version) for path, seen, version in rows]

    def server_version(self, path: str, seen: str) -> str | None:
        """If that file is a download, and has not changed since."""
        query = "SELECT version FROM files WHERE path = ? AND seen = ?"
        rows = self._read(query, os.fsencode(path), seen)
        return str(rows[0][0]) if rows else None

    def _read(self, query: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(query, values).fetchall()
        except sqlite3.Error as error:
            self._do_without(error)
            return []

    def _write(self, table: str, rows: Sequence[tuple[object, ...]]) -> None:
        if rows:
            marks, now = "?, " * len(rows[0]), time.time()
            self._change(f"REPLACE INTO {table} VALUES ({marks}?)", [(*row, now) for row in rows])

    def _change(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        try:
            with self._database:
                self._database.executemany(statement, rows)
        except sqlite3.Error as error:
            self._do_without(error)

    def _do_without(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or error
        self._warn(f"cannot use {str(self._path)!r}: {cause}; these downloads cannot be reused")
        with suppress(AttributeError):
            self.close()
        if type(error) is sqlite3.DatabaseError:  # It is damaged, so the next command starts anew.
            with suppress(OSError):
                self._path.unlink()
        self._database = sqlite3.connect(":memory:")
        self._database.executescript(_SCHEMA)
