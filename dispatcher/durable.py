"""Changes to files and directories that must survive a crash."""

import os
from pathlib import Path


def write_durably(path: Path, data: bytes) -> None:
    """Replace an owner-only file, whole or not at all."""
    draft = path.with_name(f"{path.name}.draft")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    rename_durably(draft, path)


def rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    sync(target.parent)


def remove_durably(path: Path) -> None:
    path.unlink(missing_ok=True)
    sync(path.parent)


def make_directory_durably(path: Path) -> None:
    """Owner-only, as are the parents that it makes."""
    if not path.is_dir():
        make_directory_durably(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file's bytes, or a directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
