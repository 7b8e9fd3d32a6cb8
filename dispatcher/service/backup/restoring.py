"""Puts a backup in place. All of it is read and checked before anything is replaced."""

import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydantic import ValidationError

from dispatcher.config.schema import Config
from dispatcher.durable import rename_durably
from dispatcher.model.errors import Conflict, InvalidInput, StorageError
from dispatcher.queue.sql import offline, schema, sqlite
from dispatcher.service import state_dir
from dispatcher.service.backup import archive
from dispatcher.service.queue_database import database_place

STAGING = "restoring"


def restore(
    config: Config, source: Path, *, overwrite: bool
) -> tuple[archive.Contents, Path | None]:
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
        names = [archive.KEY, archive.LEASES]
        if not (staging / archive.KEY).exists():
            names.remove(archive.KEY)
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
    return archive.contents_of(manifest), kept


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


def _manifest(zipped: zipfile.ZipFile, source: Path) -> archive.Manifest:
    text = zipped.read(archive.MANIFEST)
    if archive.Version.model_validate_json(text).format == archive.FORMAT:
        manifest = archive.Manifest.model_validate_json(text)
        if manifest.revision in schema.REVISIONS:
            return manifest
    raise InvalidInput(f"{source}: is from a newer crunch-dispatch; upgrade to restore it")


def _rows(zipped: zipfile.ZipFile, table: str, expected: int) -> Iterator[offline.Row]:
    with zipped.open(archive.table_member(table)) as member:
        for line in member:
            expected -= 1
            yield json.loads(line)
    if expected:
        raise schema.Damaged(f"the table {table} has the wrong number of rows")


def _unpack_files(zipped: zipfile.ZipFile, manifest: archive.Manifest, staging: Path) -> None:
    members = [name for name in zipped.namelist() if name.startswith(archive.FILES)]
    if len(members) != manifest.files:
        raise schema.Damaged("it has the wrong number of files")
    for member in members:
        if not archive.belongs(name := member.removeprefix(archive.FILES)):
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
    """Logs join those that are there: an attempt's id is never used again."""
    for top in (staging / name for name in (archive.LOGS, *names)):
        for path in [top] if top.is_file() else top.glob("*/*"):
            name = path.relative_to(staging).as_posix()
            _make_parents(directory, name)
            rename_durably(path, directory / name)


def _make_parents(top: Path, name: str) -> None:
    for parent in reversed(Path(name).parents):
        (top / parent).mkdir(0o700, exist_ok=True)
