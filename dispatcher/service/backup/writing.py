"""Takes a backup, beside a running dispatcher or without one."""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from dispatcher.config.schema import Config
from dispatcher.durable import rename_durably
from dispatcher.model.errors import Conflict, InvalidInput, StorageError
from dispatcher.queue.sql import offline
from dispatcher.service import state_dir
from dispatcher.service.backup import archive
from dispatcher.service.queue_database import database_place


def back_up(config: Config, target: Path, *, with_logs: bool, overwrite: bool) -> archive.Contents:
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
        files = _add_files(zipped, directory, archive.KEY)
        files += _add_files(zipped, directory, f"{archive.LEASES}/*/*")
        logs = _add_files(zipped, directory, f"{archive.LOGS}/*/*") if with_logs else 0
        manifest = archive.Manifest(
            format=archive.FORMAT,
            revision=revision,
            created_at=created_at,
            rows=rows,
            files=files + logs,
            logs=logs,
        )
        zipped.writestr(archive.MANIFEST, manifest.model_dump_json())
    return archive.contents_of(manifest)


def _add_rows(zipped: zipfile.ZipFile, table: str, rows: Iterator[offline.Row]) -> int:
    count = 0
    with zipped.open(archive.table_member(table), "w", force_zip64=True) as member:
        for row in rows:
            member.write(json.dumps(row).encode() + b"\n")
            count += 1
    return count


def _add_files(zipped: zipfile.ZipFile, directory: Path, pattern: str) -> int:
    count = 0
    for path in directory.glob(pattern):
        if archive.belongs(name := path.relative_to(directory).as_posix()):
            # The dispatcher may have just deleted it.
            with (
                suppress(FileNotFoundError),
                path.open("rb") as source,
                zipped.open(archive.FILES + name, "w", force_zip64=True) as member,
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
