"""The highest epoch that any dispatcher has shown this node."""

from __future__ import annotations

import os
from contextlib import suppress

from crunch_run.protocol import Refused
from crunch_run.state.directory import Directory

DIGITS = 19


class Epochs:
    """The file stays open, so a request with the present epoch costs one read from the cache."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._fd: int | None = None
        self._highest = 0

    def admit(self, epoch: object) -> None:
        """A request with no epoch is not a leader's, but an admin's or `cloudtest`'s."""
        if epoch is None:
            return
        if type(epoch) is not int or not 0 <= epoch < 10**DIGITS:
            raise Refused("epoch: must be a whole number")
        # A full or failing disk must not keep the leader from its results.
        with suppress(OSError):
            self._compare_with_file(epoch)
        if epoch < self._highest:
            raise Refused(f"epoch {epoch} is over: a dispatcher of epoch {self._highest} leads")
        self._highest = epoch

    def _compare_with_file(self, epoch: int) -> None:
        if self._fd is None:
            self._fd = os.open(f"{self._directory.path}/epoch", os.O_RDWR | os.O_CREAT, 0o600)
        stored = _read(self._fd)
        if epoch > stored:
            with self._directory.locked():
                stored = _read(self._fd)
                if epoch > stored:
                    os.pwrite(self._fd, b"%0*d\n" % (DIGITS, epoch), 0)
            os.fsync(self._fd)
        self._highest = max(self._highest, stored)


def _read(fd: int) -> int:
    digits = os.pread(fd, DIGITS, 0)
    return int(digits) if digits.isdigit() else 0
