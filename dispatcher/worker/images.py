"""Which images have given us working instances, and which keep failing. No I/O, and no clock."""

import math
from dataclasses import replace

from dispatcher.worker.supply import Block
from dispatcher.worker.timing import backoff_s

LONGEST_PAUSE_IN_COOL_OFFS = 60


class Images:
    def __init__(self) -> None:
        self.proven: set[str] = set()
        self._failures: dict[str, int] = {}
        self._pauses: dict[str, Block] = {}
        self._last_failure: dict[str, str] = {}

    def booted(self, image_id: str) -> None:
        self.proven.add(image_id)
        self._failures.pop(image_id, None)
        self._pauses.pop(image_id, None)

    def failed(self, image_id: str, why: str, now: float, allowed: int, cool_off_s: float) -> float:
        """Returns how long the image is now paused for."""
        failures = self._failures[image_id] = self._failures.get(image_id, 0) + 1
        self._last_failure[image_id] = why
        last = self._pauses.get(image_id, Block(-math.inf, ""))
        if failures < allowed or last.until > now:
            return 0
        pauses = last.failures + 1
        pause_s = backoff_s(pauses, 5 * cool_off_s, LONGEST_PAUSE_IN_COOL_OFFS * cool_off_s)
        image = f"image {image_id}" if image_id else "the image"
        reason = f"{image} is paused after {failures} failed boots in a row; the last: {why}"
        self._pauses[image_id] = Block(now + pause_s, reason, pauses)
        return pause_s

    def end_waits(self) -> None:
        """The admin may have mended the cause, so one instance may try each paused image now."""
        self._pauses = {i: replace(pause, until=-math.inf) for i, pause in self._pauses.items()}

    def doubt(self, image_id: str) -> str | None:
        """For one that has failed and never booted, but is not paused yet."""
        if image_id in self.proven or image_id in self._pauses or image_id not in self._failures:
            return None
        image = f"image {image_id}" if image_id else "the image"
        return f"{image} has not booted yet; its last try: {self._last_failure[image_id]}"

    def pause(self, image_id: str) -> Block | None:
        """It stays until a boot succeeds. Once its time is up, one instance at a time may try."""
        return self._pauses.get(image_id)
