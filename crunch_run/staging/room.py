"""Keeping a node's disk from filling up."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from crunch_run import processes
from crunch_run.protocol import Json
from crunch_run.staging import places
from crunch_run.state import diagnostics, trash
from crunch_run.state.directory import Directory

GIB = 2**30
CACHE_LIFE_S = 24 * 3600
REVIEW_GAP_S = 5.0
SWEEP_GAP_S = 600.0


class Disk:
    def __init__(self, directory: Directory) -> None:
        info = os.statvfs(directory.path)
        total = info.f_blocks * info.f_frsize
        self.free = info.f_bavail * info.f_frsize
        self.low_mark = min(total // 20, GIB)
        self.tidy_mark = min(total // 5, 10 * GIB)


def shortage(directory: Directory) -> str | None:
    """Why the node should get no new work for now."""
    disk = Disk(directory)
    if disk.free >= disk.low_mark:
        return None
    return f"{disk.free / 2**20:,.1f} MiB are free, and it needs {disk.low_mark / 2**20:,.1f} MiB"


def make_room(directory: Directory, wanted: int = 0) -> int:
    """Delete what is least missed until this much more would fit with ease. Return what is free."""

    def tight() -> bool:
        disk = Disk(directory)
        return disk.free - wanted < disk.tidy_mark

    if tight():
        sweep(directory)
        for _, entry in _cached(directory):
            if not tight():
                break
            places.remove_if_unused(directory, entry)
    return Disk(directory).free


def sweep(directory: Directory) -> None:
    """Delete what nobody will ask for again."""
    for boot in places.children(f"{directory.path}/{places.FOLDER}"):
        if os.path.basename(boot) != processes.boot_id():
            places.remove(directory, boot)
    expired = [path for used_at, path in _cached(directory) if time.time() - used_at > CACHE_LIFE_S]
    for path in places.children(places.staged(directory)) + expired:
        places.remove_if_unused(directory, path)
    trash.empty(directory)


def tidy(directory: Directory, engine: Json | None) -> None:
    """A supervisor's task. Images go last, as they are the dearest to get again."""
    sweep(directory)
    make_room(directory)
    while engine and (disk := Disk(directory)).free < disk.tidy_mark:
        if not _evict_image(directory, engine):
            return


def _evict_image(directory: Directory, engine: Json) -> bool:
    from crunch_run import images
    from crunch_run.engines.client import find_client
    from crunch_run.engines.protocol import EngineBroken, StartFailed

    try:
        client = find_client(engine.get("engine", ""), engine.get("engine_environment", {}))
        return images.evict(directory, images.Program(*client))
    except (EngineBroken, StartFailed) as error:
        diagnostics.leave(directory, f"cannot remove an image: {error}")
        return False


def _cached(directory: Directory) -> list[tuple[float, str]]:
    """The least recently used comes first."""
    found = []
    for path in places.children(places.cache(directory)):
        with suppress(FileNotFoundError):
            found.append((os.stat(path).st_mtime, path))
    return sorted(found)


class Housekeeping:
    """Tells a server when to have the disk tidied."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._tidied_at = -SWEEP_GAP_S
        self._free = 0
        self.engine: Json | None = None
        """The latest job that had an image, which says how to reach the engine."""

    def note_job(self, job: Json) -> None:
        if any(step.get("image") for step in job["steps"]):
            self.engine = {key: job[key] for key in ("engine", "engine_environment") if key in job}

    def is_due(self) -> bool:
        disk = Disk(self._directory)
        since_s = time.monotonic() - self._tidied_at
        if disk.free < disk.tidy_mark:
            due = since_s >= (REVIEW_GAP_S if disk.free < self._free else SWEEP_GAP_S / 10)
        else:
            due = since_s >= SWEEP_GAP_S and self._has_inputs()
        if due:
            self._tidied_at = time.monotonic()
        if due or disk.free > self._free:
            self._free = disk.free
        return due

    def _has_inputs(self) -> bool:
        return os.path.isdir(f"{self._directory.path}/{places.FOLDER}")
