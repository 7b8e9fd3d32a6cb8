"""Reaching a container's path on the node. Its symlinks are followed, but never out of `work`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from crunch_run.staging.listing import Unfollowed

KERNEL_PLACES = ("/proc", "/sys", "/dev")
PATH_BYTES_MAX = 3072
NAME_BYTES_MAX = 255
_STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW

WORK_IN_AN_IMAGE = "/work"
LINKS_MAX = 40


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


def resolve(work: str, path: str, mirrored: bool = False) -> str:
    """The real place of a path below `work`. If that is `mirrored`, it stands for `/`."""
    reached: list[str] = []
    ahead = path[len(work) :].split("/")[::-1]
    links = 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            if not reached and not mirrored:
                raise Unfollowed("leads outside the work directory")
            del reached[-1:]
        elif name not in ("", "."):
            here = "/".join([work, *reached, name])
            if not os.path.islink(here):
                reached.append(name)
                continue
            links += 1
            if links > LINKS_MAX:
                raise Unfollowed("leads in a circle")
            target = os.readlink(here)
            if target.startswith("/"):
                reached, target = [], target if mirrored else _below_work(work, target)
            ahead += target.split("/")[::-1]
    return "/".join([work, *reached])


def _below_work(work: str, target: str) -> str:
    for top in (work, WORK_IN_AN_IMAGE):
        if f"{target}/".startswith(f"{top}/"):
            return target[len(top) :]
    raise Unfollowed("leads outside the work directory")
