"""`Dispatch.Secrets`: values that are read from their files only when an attempt starts."""

import asyncio
import codecs
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from dispatcher.model.errors import DispatchError

SECRET_BYTES_MAX = 64 * 2**10
READ_WAIT_S = 30


class Unreadable(DispatchError):
    """Names the secret and the cause, and never holds any of the file."""


async def read_secrets(names: Sequence[str], files: Mapping[str, Path]) -> dict[str, str]:
    values = {}
    for name in names:
        place = f"secret {name}"
        if name not in files:
            raise Unreadable(f"{place}: it is no longer in Dispatch.Secrets for this user")
        try:
            async with asyncio.timeout(READ_WAIT_S):
                values[name] = await asyncio.to_thread(_read, files[name])
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "the read timed out"
            raise Unreadable(f"{place}: cannot read {files[name]}: {cause}") from None
    return values


def _read(path: Path) -> str:
    # Opening a FIFO would otherwise block this thread for good.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a regular file")
        raw = file.read(SECRET_BYTES_MAX + 1)
    if len(raw) > SECRET_BYTES_MAX:
        raise ValueError("it is larger than the limit of 64 KiB")
    if b"\0" in raw:
        raise ValueError("it holds a NUL byte, which a variable cannot; save it as UTF-8")
    return raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").decode(errors="surrogateescape")
