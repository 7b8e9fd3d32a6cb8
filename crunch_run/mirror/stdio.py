"""The files that a step names for its stdin, stdout and stderr."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack

from crunch_run.engines.protocol import StartFailed
from crunch_run.mirror import layout, paths

_READ = os.O_RDONLY
# Cromwell's script tees its output to this same file, which O_APPEND would then hold twice.
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def open_stdin(root: str, path: str, cleanup: ExitStack) -> int:
    with layout.using(path):
        if not os.path.lexists(root + paths.followed(root, path)):
            raise StartFailed(f"stdin: no input or earlier step has left a file at {path!r}")
    return _open(root, path, _READ, cleanup)


def open_output(root: str, path: str, other: int | None, cleanup: ExitStack) -> int:
    """If the other stream has this file too, they share its offset, as with `2>&1`."""
    fd = _open(root, path, _WRITE, cleanup)
    return other if other is not None and os.path.sameopenfile(fd, other) else fd


def _open(root: str, path: str, flags: int, cleanup: ExitStack) -> int:
    with layout.using(path):
        folder, name = os.path.split(paths.followed(root, path))
        with paths.directory(root, folder) as above:
            # Without O_NONBLOCK, a FIFO would hold up the supervisor.
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=above)
    cleanup.callback(os.close, fd)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise StartFailed(f"cannot use {path!r}: it is not a regular file")
    os.set_blocking(fd, True)
    return fd
