"""Reaching a container's path in the mirror. Earlier steps may have left any symlink there."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from crunch_run.staging.links import resolve

KERNEL_PLACES = ("/proc", "/sys", "/dev")
PATH_BYTES_MAX = 3072
NAME_BYTES_MAX = 255
_STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def problem(path: str) -> str | None:
    """Why no file of a job can be at this path."""
    names = path.encode(errors="replace").split(b"/")[1:]
    if path == "/":
        return "must lie below /"
    if not path.startswith("/") or "\0" in path or {b"", b".", b".."}.intersection(names):
        return "must be an absolute path with no '.', '..' or empty name"
    if max(map(len, names)) > NAME_BYTES_MAX or len(b"/".join(names)) >= PATH_BYTES_MAX:
        return f"may have {PATH_BYTES_MAX:,} bytes, and {NAME_BYTES_MAX} in each name"
    if within(path, KERNEL_PLACES):
        return "may not lie in /proc, /sys or /dev"
    return None


def within(path: str, tops: Iterable[str]) -> bool:
    return any(path == top or path.startswith(f"{top}/") for top in tops)


def followed(root: str, path: str) -> str:
    """The path with no symlink in it, as the container would follow them."""
    return resolve(root, root + path, mirrored=True)[len(root) :] or "/"


@contextmanager
def directory(root: str, path: str, create: bool = True) -> Iterator[int]:
    """This follows no symlink."""
    fd = os.open(root, _STEP)
    try:
        for name in filter(None, path.split("/")):
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            above, fd = fd, os.open(name, _STEP, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)
