"""Files at absolute paths. The attempt's `work` then mirrors the container's root directory.

So `/data/in.txt` is `work/data/in.txt` on the node. This module makes the mirror's directories,
chooses which of its parts a step gets mounted, and opens a step's stdin, stdout and stderr in it.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from crunch_run.engines.sandbox import WORK, open_up, workdir
from crunch_run.errors import StartFailed
from crunch_run.job import Job, Step
from crunch_run.staging import paths, patterns
from crunch_run.staging.listing import Unfollowed

BINDS_MAX = 1000
_OWN_ERRORS = (
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP),
    *(errno.EACCES, errno.ENXIO, errno.ENAMETOOLONG),
)

_READ = os.O_RDONLY
# Cromwell's script tees its output to this same file, which O_APPEND would then hold twice.
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def prepare(root: str, job: Job) -> None:
    """Before the first step, while the mirror holds only the inputs."""
    assert job.mirror is not None
    folders = {*job.mirror.volumes}
    # A script makes its own directories where it works, and a plain `mkdir` fails on ours.
    workdirs = tuple(f"{workdir(step)}/" for step in job.steps if workdir(step))
    for path, kind in job.mirror.outputs:
        if kind == "pattern":
            folder = patterns.split_posix(path)[0]
        else:
            folder = path if kind == "directory" else os.path.dirname(path)
        if not folder.startswith(workdirs):
            folders.add(folder)
    for step in job.steps:
        folders.update(os.path.dirname(path) for path in (step.stdout, step.stderr) if path)
    for folder in sorted(folders):
        _make(root, folder)
    for mount in job.mounts:
        if os.path.lexists(root + mount.target):
            raise StartFailed(
                f"no input, output or volume may lie in {mount.target}, "
                "which is one of Dispatch.Mounts"
            )


def make_workdir(root: str, job: Job, step: Step) -> None:
    if not paths.within(workdir(step), _foreign(job)):
        _make(root, workdir(step))


def binds(root: str, job: Job, is_vacant: Callable[[str], bool]) -> list[str]:
    """A directory is mounted whole unless the image has files in it; then each of its entries is.

    No symlink is mounted, and no process of the attempt runs now that could put one in its place.
    """
    assert job.mirror is not None
    whole, foreign = {WORK, *job.mirror.volumes}, _foreign(job)
    found: list[str] = []
    ahead = [""]
    while ahead:
        folder = ahead.pop()
        with using(folder):
            entries = sorted(os.scandir(root + folder), key=lambda entry: entry.name)
        for entry in entries:
            path = f"{folder}/{entry.name}"
            if path in foreign:
                continue
            if entry.is_dir(follow_symlinks=False):
                (found if path in whole or is_vacant(path) else ahead).append(path)
            elif entry.is_file(follow_symlinks=False):
                found.append(path)
            if len(found) > BINDS_MAX:
                raise StartFailed(
                    f"more than {BINDS_MAX:,} files lie among the image's own, as in "
                    f"{folder or '/'}: give them a directory of their own, or a volume"
                )
    for path in {WORK, "/tmp"}.intersection(found):
        if os.path.isdir(root + path):
            open_up(root + path)
    return found


@contextmanager
def using(path: str) -> Iterator[None]:
    """What a job's own files can cause must not look like the node's fault."""
    try:
        yield
    except Unfollowed as why:
        raise StartFailed(f"cannot use {path!r}: it is a symlink that {why}") from None
    except OSError as error:
        if error.errno not in _OWN_ERRORS:
            raise
        raise StartFailed(f"cannot use {path!r}: {error.strerror}") from None


def _make(root: str, folder: str) -> None:
    with using(folder), paths.directory(root, paths.followed(root, folder)):
        pass


def _foreign(job: Job) -> set[str]:
    return {*paths.KERNEL_PLACES, *(mount.target for mount in job.mounts)}


def open_stdin(root: str, path: str, cleanup: ExitStack) -> int:
    with using(path):
        if not os.path.lexists(root + paths.followed(root, path)):
            raise StartFailed(f"stdin: no input or earlier step has left a file at {path!r}")
    return _open(root, path, _READ, cleanup)


def open_output(root: str, path: str, other: int | None, cleanup: ExitStack) -> int:
    """If the other stream has this file too, they share its offset, as with `2>&1`."""
    fd = _open(root, path, _WRITE, cleanup)
    return other if other is not None and os.path.sameopenfile(fd, other) else fd


def _open(root: str, path: str, flags: int, cleanup: ExitStack) -> int:
    with using(path):
        folder, name = os.path.split(paths.followed(root, path))
        with paths.directory(root, folder) as above:
            # Without O_NONBLOCK, a FIFO would hold up the supervisor.
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=above)
    cleanup.callback(os.close, fd)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise StartFailed(f"cannot use {path!r}: it is not a regular file")
    os.set_blocking(fd, True)
    return fd
