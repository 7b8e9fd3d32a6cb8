"""A file or a tree as a stream of frames, for `cp`. The node and the CLI both use it.

Either side may be hostile. Each name is one checked component, opened below a descriptor, and no
symlink is followed.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from crunch_run import frames
from crunch_run.protocol import Json, Refused
from crunch_run.staging.listing import Changed, TreeEntry, Walker, item_of

CHUNK_BYTES = 256 * 1024
DEPTH_MAX = 200
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Set-id bits would let one side run a program as a user of the other.
_MODE_BITS = 0o1777
_KINDS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_KIND_NAMES = {bits: kind for kind, bits in _KINDS.items()}


def as_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _as_text(name: str) -> str:
    return os.fsencode(name).decode("utf-8", "surrogateescape")


@contextmanager
def below(root: int, names: Sequence[str]) -> Iterator[int]:
    """The directory that these names lead to, if none of them is a symlink."""
    fd = os.dup(root)
    try:
        for name in names:
            if stat.S_ISLNK(os.lstat(as_bytes(name), dir_fd=fd).st_mode):
                raise OSError(errno.ELOOP, f"{name!r} is a symlink, which is not followed")
            parent, fd = fd, os.open(as_bytes(name), _DIRECTORY, dir_fd=fd)
            os.close(parent)
        yield fd
    finally:
        os.close(fd)


def send(root: int, top: Sequence[str], sink: IO[bytes]) -> None:
    """Write all that `top` names below `root`. What cannot be read is sent as an error."""
    for header, body in _tree_frames(root, top):
        frames.write(sink, header, body)
    frames.write(sink, {"done": True})


def _tree_frames(root: int, top: Sequence[str]) -> Iterator[tuple[Json, bytes]]:
    start = os.fsdecode(as_bytes(top[-1])) if top else "."
    try:
        with below(root, top[:-1]) as parent, Walker(start, parent) as walker:
            for last in walker:
                names = _split(_as_text(walker.name))
                try:
                    yield from _entry_frames(walker, last)
                except OSError as error:
                    yield {"names": names, "error": error.strerror}, b""
                except Changed:
                    yield {"names": names, "error": "it changed while it was read"}, b""
    except OSError as error:
        yield {"names": [], "error": error.strerror}, b""


def _entry_frames(walker: Walker, last: str) -> Iterator[tuple[Json, bytes]]:
    item = walker.look()
    if stat.S_ISLNK(item.mode):
        yield _header(item._replace(target=os.readlink(last, dir_fd=walker.dir_fd))), b""
    elif len(walker.above) > DEPTH_MAX:
        raise OSError(errno.EINVAL, f"more than {DEPTH_MAX} directories deep")
    elif item.is_directory:
        walker.enter(item)
        yield _header(item), b""
    elif stat.S_ISREG(item.mode):
        fd = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=walker.dir_fd)
        try:
            # A file that keeps growing is copied as it was when it was opened.
            item = item_of(item.name, item.path, os.fstat(fd))
            if not stat.S_ISREG(item.mode):
                raise Changed(item)
            yield _header(item), b""
            left = item.size
            while chunk := os.read(fd, min(left, CHUNK_BYTES)):
                left -= len(chunk)
                yield {}, chunk
            yield {}, b""
        finally:
            os.close(fd)
    else:
        raise OSError(errno.EINVAL, "not a file, a directory or a symlink")


def _header(item: TreeEntry) -> Json:
    return {
        "names": _split(_as_text(item.name)),
        "kind": _KIND_NAMES[stat.S_IFMT(item.mode)],
        "mode": stat.S_IMODE(item.mode),
        "uid": item.owner[0],
        "gid": item.owner[1],
        "mtime_ns": item.mtime_ns,
        "target": _as_text(item.target),
    }


def _split(name: str) -> list[str]:
    return name.split("/") if name else []


def receive(root: int, top: Sequence[str], source: IO[bytes]) -> Iterator[Json]:
    """Make what was sent as `top` below `root`, and yield a result for each entry.

    Raise Refused if the stream is malformed or cut short.
    """
    directories = []
    while not (header := _next(source).header).get("done"):
        names = _names(header.get("names"))
        if "error" in header:
            yield _result(TreeEntry("/".join(names), 0, 0, 0), str(header["error"])[:200])
            continue
        item = _item(names, header)
        if stat.S_ISREG(item.mode):
            yield _receive_file(root, top, item, source)
            continue
        try:
            if stat.S_ISLNK(item.mode):
                yield _make_symlink(root, top, item)
            elif top or names:
                _make_directory(root, [*top, *names])
                directories.append(item)
        except OSError as error:
            yield _result(item, error.strerror)
    # Last, since a directory's mode may forbid filling it.
    for item in reversed(directories):
        try:
            with below(root, [*top, *_split(item.name)]) as fd:
                yield _result(item, owner_kept=_apply(item, fd))
        except OSError as error:
            yield _result(item, error.strerror)


def _next(source: IO[bytes]) -> frames.Frame:
    frame = frames.read(source)
    if frame is None:
        raise Refused("the copy broke off")
    return frame


def _is_text(value: object) -> bool:
    try:
        return isinstance(value, str) and b"\0" not in as_bytes(value)
    except UnicodeEncodeError:
        return False


def _names(names: object) -> list[str]:
    if not isinstance(names, list) or len(names) > DEPTH_MAX + 1:
        raise Refused("the other side sent a malformed path")
    for name in names:
        if not _is_text(name) or name in ("", ".", "..") or "/" in name:
            raise Refused(f"the other side sent the forbidden name {ascii(name)[:100]}")
    return names


def _item(names: list[str], header: Json) -> TreeEntry:
    kind, target = header.get("kind"), header.get("target", 0)
    mode, uid, gid, mtime_ns = (header.get(key, "") for key in ("mode", "uid", "gid", "mtime_ns"))
    ranges = [*((number, 0, 2**32 - 1) for number in (mode, uid, gid)), (mtime_ns, -(2**63), 2**63)]
    if (
        not (isinstance(kind, str) and kind in _KINDS)
        or not _is_text(target)
        or not all(type(number) is int and low <= number < high for number, low, high in ranges)
    ):
        raise Refused("the other side sent a malformed entry")
    return TreeEntry(
        "/".join(names), _KINDS[kind] | mode & _MODE_BITS, 0, mtime_ns, (uid, gid), target
    )


def _result(
    item: TreeEntry, error: str | None = None, size: int = 0, owner_kept: bool = False
) -> Json:
    kind = _KIND_NAMES.get(stat.S_IFMT(item.mode))
    return {"path": item.name, "kind": kind, "size": size, "owner_kept": owner_kept, "error": error}


def _make_directory(root: int, names: list[str]) -> None:
    with below(root, names[:-1]) as parent:
        with suppress(FileExistsError):
            os.mkdir(as_bytes(names[-1]), 0o700, dir_fd=parent)
        with below(parent, names[-1:]):
            pass


@contextmanager
def _replacing(root: int, names: list[str]) -> Iterator[tuple[int, str]]:
    """A directory and a free name in it. What is made there then takes the place of `names`."""
    if not names:
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    draft = f".crunch-cp-{os.urandom(8).hex()}"
    with below(root, names[:-1]) as parent:
        try:
            yield parent, draft
            os.rename(draft, as_bytes(names[-1]), src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=parent)
            raise


def _make_symlink(root: int, top: Sequence[str], item: TreeEntry) -> Json:
    steps = [step for step in item.target.split("/") if step not in ("", ".")]
    ups = steps.count("..")
    # A `..` after a name could follow another link, and so climb further than it seems to.
    if item.target.startswith("/") or steps[:ups] != [".."] * ups or ups >= len(_split(item.name)):
        raise OSError(errno.ELOOP, f"a symlink that leads out of the copy, to {item.target!r}")
    with _replacing(root, [*top, *_split(item.name)]) as (parent, draft):
        os.symlink(as_bytes(item.target), draft, dir_fd=parent)
        with suppress(OSError):
            os.chown(draft, *item.owner, dir_fd=parent, follow_symlinks=False)
        kept = _has_owner(os.lstat(draft, dir_fd=parent), item)
    return _result(item, owner_kept=kept)


def _receive_file(root: int, top: Sequence[str], item: TreeEntry, source: IO[bytes]) -> Json:
    content = _content(source)
    try:
        with _replacing(root, [*top, *_split(item.name)]) as (parent, draft):
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            with open(fd, "wb") as file:
                size = sum(map(file.write, content))
                file.flush()
                kept = _apply(item, fd)
    except OSError as error:
        with suppress(OSError):
            for _ in content:
                pass
        return _result(item, error.strerror)
    return _result(item, size=size, owner_kept=kept)


def _content(source: IO[bytes]) -> Iterator[bytes]:
    while (frame := _next(source)).body:
        yield frame.body
    if "error" in frame.header:
        raise OSError(errno.EIO, str(frame.header["error"])[:200])


def _apply(item: TreeEntry, fd: int) -> bool:
    """Return whether the owner could be kept: only root may give a file away."""
    with suppress(OSError):
        os.fchown(fd, *item.owner)
    os.fchmod(fd, stat.S_IMODE(item.mode))
    os.utime(fd, ns=(item.mtime_ns, item.mtime_ns))
    return _has_owner(os.fstat(fd), item)


def _has_owner(found: os.stat_result, item: TreeEntry) -> bool:
    return (found.st_uid, found.st_gid) == item.owner
