"""Every attempt id that was used or revoked here, for good. The caller holds the directory lock."""

from __future__ import annotations

import os
from binascii import crc32

from crunch_run.state.directory import Directory, read_file, write_all

USED = "used"
REVOKED = "revoked"


def look_up(directory: Directory, attempt: str) -> str | None:
    entries = read_file(_bucket(directory, attempt)) or b""
    if _entry(attempt, "") in entries:
        for fate in (USED, REVOKED):
            if _entry(attempt, fate) in entries:
                return fate
    return None


def record(directory: Directory, attempt: str, fate: str) -> None:
    fd = os.open(_bucket(directory, attempt), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        write_all(fd, _entry(attempt, fate))
    finally:
        os.close(fd)


def _entry(attempt: str, fate: str) -> bytes:
    # The newline comes first, so that a torn entry does not spoil the next.
    return f"\n{attempt} {fate}".encode()


def _bucket(directory: Directory, attempt: str) -> str:
    return f"{directory.used_ids}/{crc32(attempt.encode()) % 256:02x}"
