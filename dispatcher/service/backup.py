"""A queue and the files that go with it, in one zip archive: its layout, writing and restoring.

The layout is a stored format, which docs/upgrading.md describes. A backup may be taken beside a
running dispatcher. A restore reads and checks all of it before it replaces anything.
"""

import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from dispatcher.config.schema import Config
from dispatcher.durable import rename_durably
from dispatcher.model.errors import Conflict, InvalidInput, StorageError
from dispatcher.queue.sql import offline, schema, sqlite
from dispatcher.service import state_dir
from dispatcher.service.stores import database_place

FORMAT = 1
MANIFEST = "manifest.json"
FILES = "state/"
KEY = "ssh_key"
LEASES = "static"
LOGS = "logs"

_NAME = r"(?!\.\.?(?:/|$))[^/\0]+"
_STATE_FILE = re.compile(
    rf"{KEY}|{LEASES}/{_NAME}/{_NAME}\.json|{LOGS}/[\w-]{{1,2}}/[\w-]+\.std(?:out|err)", re.ASCII
)

STAGING = "restoring"


class Version(BaseModel):
    format: int


class Manifest(Version):
    revision: str
    """The database's format."""
    created_at: str
    rows: dict[str, int]
    """By table."""
    files: int
    logs: int


@dataclass(frozen=True, slots=True)
class Contents:
    created_at: str
    containers: int
    logs: int


def contents_of(manifest: Manifest) -> Contents:
    return Contents(manifest.created_at, manifest.rows.get("containers", 0), manifest.logs)


def table_member(table: str) -> str:
    return f"tables/{table}.jsonl"


def belongs(name: str) -> bool:
    """Whether a backup holds this file of the state directory. No such name leads outside it."""
    return _STATE_FILE.fullmatch(name) is not None


def back_up(config: Config, target: Path, *, with_logs: bool, overwrite: bool) -> Contents:
    directory = config.dispatch.state_dir
    state_dir.require_whole(directory)
    if target.resolve().is_relative_to(directory.resolve()):
        raise InvalidInput(f"{target}: a backup must lie outside the state directory {directory}")
    if target.exists() and not target.is_file():
        raise InvalidInput(f"{target}: is not a regular file")
    if target.exists() and not overwrite:
        raise Conflict(f"{target} exists; --force replaces it")
    created_at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    with (
        _writing(target),
        _whole_or_absent(target) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped,
    ):
        # Rows first: a log is on disk before the row that tells of it.
        # `_writing` is repeated within, or a full disk would be blamed on the database.
        with offline.snapshot(database_place(config)) as (connection, revision), _writing(target):
            rows = {
                table: _add_rows(zipped, table, offline.read_table(connection, table))
                for table in offline.tables(connection)
            }
        files = _add_files(zipped, directory, KEY)
        files += _add_files(zipped, directory, f"{LEASES}/*/*")
        logs = _add_files(zipped, directory, f"{LOGS}/*/*") if with_logs else 0
        manifest = Manifest(
            format=FORMAT,
            revision=revision,
            created_at=created_at,
            rows=rows,
            files=files + logs,
            logs=logs,
        )
        zipped.writestr(MANIFEST, manifest.model_dump_json())
    return contents_of(manifest)


def _add_rows(zipped: zipfile.ZipFile, table: str, rows: Iterator[offline.Row]) -> int:
    count = 0
    with zipped.open(table_member(table), "w", force_zip64=True) as member:
        for row in rows:
            member.write(json.dumps(row).encode() + b"\n")
            count += 1
    return count


def _add_files(zipped: zipfile.ZipFile, directory: Path, pattern: str) -> int:
    count = 0
    for path in directory.glob(pattern):
        if belongs(name := path.relative_to(directory).as_posix()):
            # The dispatcher may have just deleted it.
            with (
                suppress(FileNotFoundError),
                path.open("rb") as source,
                zipped.open(FILES + name, "w", force_zip64=True) as member,
            ):
                shutil.copyfileobj(source, member)
                count += 1
    return count


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write the backup {target}: {error}") from None


@contextmanager
def _whole_or_absent(target: Path) -> Iterator[BinaryIO]:
    descriptor, draft = tempfile.mkstemp(".part", f".{target.name}.", target.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        rename_durably(Path(draft), target)
    finally:
        Path(draft).unlink(missing_ok=True)


def restore(config: Config, source: Path, *, overwrite: bool) -> tuple[Contents, Path | None]:
    """Also returns the folder that holds the files which were replaced, if any were."""
    directory, place = config.dispatch.state_dir, database_place(config)
    with ExitStack() as stack:
        file = stack.enter_context(source.open("rb"))
        with _reading(source):
            zipped = stack.enter_context(zipfile.ZipFile(file))
            manifest = _manifest(zipped, source)
        try:
            stack.enter_context(state_dir.lead(directory))
        except Conflict:
            raise Conflict(f"a dispatcher is using {directory}: stop it first") from None
        staging = stack.enter_context(_staging(directory))
        with _reading(source):
            _unpack_files(zipped, manifest, staging)
        names = [KEY, LEASES]
        if not (staging / KEY).exists():
            names.remove(KEY)
        old = [directory / n for n in names if _differs(directory / n, staging / n)]
        draft = place if isinstance(place, str) else staging / place.name
        if isinstance(place, Path):
            old += [path for path in sqlite.files_of(place) if path.exists()]
            names.append(place.name)
        if old and not overwrite:
            raise Conflict(f"this would replace {', '.join(map(str, old))}; --force does that")

        with offline.rebuilt(draft, manifest.revision, overwrite) as connection:
            with _reading(source):
                offline.fill(
                    connection, ((t, _rows(zipped, t, n)) for t, n in manifest.rows.items())
                )
            offline.make_current(connection)
            # From here until the end, a dispatcher refuses what may be half old and half new.
            state_dir.begin_restore(directory)
        kept = _set_aside(old, directory)
        _move_in(staging, directory, names)
        state_dir.end_restore(directory)
    return contents_of(manifest), kept


@contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError:
        raise _damaged(source, "its manifest cannot be read") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        schema.Damaged,
        EOFError,
        KeyError,
        ValueError,
        RuntimeError,
    ) as error:
        raise _damaged(source, str(error).strip('"') or "it ends too soon") from None
    except OSError as error:
        raise StorageError(f"cannot unpack {source}: {error}; nothing was restored") from None


def _damaged(source: Path, cause: str) -> InvalidInput:
    return InvalidInput(f"{source}: is damaged, or is no backup ({cause}); nothing was restored")


def _manifest(zipped: zipfile.ZipFile, source: Path) -> Manifest:
    text = zipped.read(MANIFEST)
    if Version.model_validate_json(text).format == FORMAT:
        manifest = Manifest.model_validate_json(text)
        if manifest.revision in schema.REVISIONS:
            return manifest
    raise InvalidInput(f"{source}: is from a newer crunch-dispatch; upgrade to restore it")


def _rows(zipped: zipfile.ZipFile, table: str, expected: int) -> Iterator[offline.Row]:
    with zipped.open(table_member(table)) as member:
        for line in member:
            expected -= 1
            yield json.loads(line)
    if expected:
        raise schema.Damaged(f"the table {table} has the wrong number of rows")


def _unpack_files(zipped: zipfile.ZipFile, manifest: Manifest, staging: Path) -> None:
    members = [name for name in zipped.namelist() if name.startswith(FILES)]
    if len(members) != manifest.files:
        raise schema.Damaged("it has the wrong number of files")
    for member in members:
        if not belongs(name := member.removeprefix(FILES)):
            raise schema.Damaged(f"{member!r} does not belong in it")
        _make_parents(staging, name)
        (staging / name).touch(0o600)
        with zipped.open(member) as packed, (staging / name).open("wb") as file:
            shutil.copyfileobj(packed, file)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def _staging(directory: Path) -> Iterator[Path]:
    staging = directory / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(0o700)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _differs(present: Path, wanted: Path) -> bool:
    def files(top: Path) -> dict[Path, bytes]:
        return {p.relative_to(top): p.read_bytes() for p in (top, *top.rglob("*")) if p.is_file()}

    return files(present) not in ({}, files(wanted))


def _set_aside(paths: list[Path], directory: Path) -> Path | None:
    if not paths:
        return None
    kept = Path(tempfile.mkdtemp(prefix="replaced-", dir=directory))
    for path in paths:
        rename_durably(path, kept / path.name)
    return kept


def _move_in(staging: Path, directory: Path, names: list[str]) -> None:
    """Logs join those that are there: an attempt's id is never used again, and a log only grows."""
    for top in (staging / name for name in (LOGS, *names)):
        for path in [top] if top.is_file() else top.glob("*/*"):
            name = path.relative_to(staging).as_posix()
            there = directory / name
            if top.name == LOGS and there.exists() and there.stat().st_size > path.stat().st_size:
                continue
            _make_parents(directory, name)
            rename_durably(path, there)


def _make_parents(top: Path, name: str) -> None:
    for parent in reversed(Path(name).parents):
        (top / parent).mkdir(0o700, exist_ok=True)
