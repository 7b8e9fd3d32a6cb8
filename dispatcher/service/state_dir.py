"""The state directory: owner-only, and led by one dispatcher at a time."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from dispatcher.durable import remove_durably, write_durably
from dispatcher.model.errors import Conflict, StorageError

_RESTORE_MARK = "restore-unfinished"


def lead(directory: Path) -> AbstractContextManager[None]:
    """Hold the directory's lock alone. The kernel frees it however we die."""
    return _locked(directory, fcntl.LOCK_EX)


def share(directory: Path) -> AbstractContextManager[None]:
    """For dispatchers on PostgreSQL, among which the lease decides. It keeps all others out."""
    return _locked(directory, fcntl.LOCK_SH)


@contextmanager
def _locked(directory: Path, kind: int) -> Iterator[None]:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StorageError(
            f"Dispatch.StateDir: cannot use {directory}: {error.strerror}; "
            "give this user that directory, or set another"
        ) from None
    try:
        try:
            fcntl.flock(lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"another dispatcher is using {directory}: stop it, or set another "
                "Dispatch.StateDir"
            ) from None
        yield
    finally:
        os.close(lock)


def begin_restore(directory: Path) -> None:
    write_durably(directory / _RESTORE_MARK, b"")


def end_restore(directory: Path) -> None:
    remove_durably(directory / _RESTORE_MARK)


def require_whole(directory: Path) -> None:
    if os.path.exists(directory / _RESTORE_MARK):
        raise StorageError(
            f"a restore into {directory} did not finish: repeat `crunch-dispatch restore --force`"
        )


def generated_token(directory: Path) -> str:
    path = directory / "token"
    if not (path.exists() and path.read_text().strip()):
        _publish(path, secrets.token_hex(24))
    return path.read_text().strip()


@contextmanager
def advertise(directory: Path, url: str) -> Iterator[None]:
    """Tell the command line where we listen."""
    path = directory / "url"
    _publish(path, url)
    try:
        yield
    finally:
        # A successor may have put its own there.
        with suppress(OSError):
            if path.read_text().strip() == url:
                path.unlink()


def _publish(path: Path, line: str) -> None:
    try:
        write_durably(path, f"{line}\n".encode())
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
