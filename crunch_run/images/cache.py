"""The node's images: each is pulled once, however many supervisors want it."""

from __future__ import annotations

import glob
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from crunch_run import image_names
from crunch_run.engines.protocol import EngineBroken, StartFailed
from crunch_run.images.command import Interrupted, Patience, Program
from crunch_run.images.entry import Entry
from crunch_run.images.pulling import PullFailed, pull
from crunch_run.images.source import source_of
from crunch_run.images.stores import Found, store_for
from crunch_run.protocol import Json
from crunch_run.state import pulls
from crunch_run.state.directory import Directory

DEFAULT_TIMEOUT_S = 1800.0
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
EMULATORS = ("/proc/sys/fs/binfmt_misc/qemu-*", "/proc/sys/fs/binfmt_misc/rosetta*")


class Image:
    """It is safe from eviction until `release`, or until this object or its process is gone."""

    def __init__(self, found: Found, hold: BinaryIO) -> None:
        self.reference = found.reference
        """What the engine should run: an id, or the path of a SIF."""
        self.digest = found.digest or None
        self._hold = hold

    def release(self) -> None:
        with suppress(OSError, ValueError), self._hold:
            os.utime(self._hold.fileno())


def ensure(
    directory: Directory,
    engine: Program,
    image: str,
    registry_settings: Json | None,
    interrupted: Callable[[], object],
    attempt: str | None = None,
) -> Image:
    """Raise StartFailed, Interrupted, or for the node's own faults EngineBroken or OSError.

    `interrupted` is asked many times a second; it must neither block nor reap children. The
    status of `attempt` says so while it waits for a pull.
    """
    try:
        name = image_names.parse(image)
    except ValueError as error:
        raise StartFailed(f"cannot use the image {image!r}: {error}") from None
    want = _Want(directory, engine, name, registry_settings or {}, interrupted)
    hold = want.entry.use(want.patience)
    try:
        if not (found := want.find()):
            with pulls.shown(directory, attempt):
                found = want.fetch()
        _check_architecture(found, image)
    except BaseException as error:
        hold.close()
        if isinstance(error, PullFailed):
            raise StartFailed(f"cannot pull the image {image}: {error}") from None
        raise
    return Image(found, hold)


def evict(directory: Directory, engine: Program) -> bool:
    """Remove the least recently used image that we pulled and nobody uses, if there is one."""
    patience = Patience(math.inf, lambda: False)
    for entry in Entry.pulled(directory, engine.name):
        if seized := entry.seize():
            with seized:
                name = entry.owned()
                if name and store_for(engine, entry.folder, patience).remove(name):
                    entry.disown()
                    return True
    return False


class _Want:
    """One supervisor's need of one image."""

    def __init__(
        self,
        directory: Directory,
        engine: Program,
        name: image_names.Name,
        settings: Json,
        interrupted: Callable[[], object],
    ) -> None:
        # Waiting for another has no deadline of its own, since that other's pull has one.
        self.patience = Patience(math.inf, interrupted)
        self.entry = Entry.of(directory, engine.name, name)
        self._store = store_for(engine, self.entry.folder, self.patience)
        self._source = source_of(name, settings)
        self._names = dict.fromkeys((name, self._source.name))
        self._settings = settings
        self._make_room = lambda: evict(directory, engine)

    def find(self) -> Found | None:
        return next(filter(None, map(self._store.find, self._names)), None)

    def fetch(self) -> Found:
        revision = self._settings.get("revision")
        with self.entry.take_turn(self.patience):
            if why := self.entry.recent_failure(revision):
                raise PullFailed(why)
            if found := self.find():
                return found
            if self._source.problem:
                raise PullFailed(self._source.problem)
            # First, or a supervisor killed at the end of its pull would leave it here for good.
            self.entry.own(self._source.name)
            deadline = time.monotonic() + self._settings.get("timeout_s", DEFAULT_TIMEOUT_S)
            patience = self.patience._replace(deadline=deadline)
            try:
                pull(self._store, self._source, patience, self._make_room)
            except (PullFailed, EngineBroken, Interrupted) as error:
                self.entry.disown()
                if isinstance(error, PullFailed):
                    self.entry.note_failure(str(error), revision)
                raise
            if found := self.find():
                return found
        raise EngineBroken(f"the engine pulled {self._source.name}, but does not have it")


def _check_architecture(found: Found, image: str) -> None:
    """Engines pull an image with a single manifest whatever it was built for."""
    ours = ARCHITECTURES.get(os.uname().machine)
    runs = ours is None or found.architecture in (ours, "", "unknown")
    runs = runs or (ours, found.architecture) == ("amd64", "386")
    if not runs and not any(map(glob.glob, EMULATORS)):
        raise StartFailed(
            f"the image {image} is built for {found.architecture}; this node's processor is {ours}"
        )
