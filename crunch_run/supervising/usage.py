"""What an attempt has used, over all its steps."""

from __future__ import annotations

import resource

from crunch_run.engines.protocol import StepUsage
from crunch_run.protocol import Json


class Usage:
    def __init__(self) -> None:
        self.image_digest: str | None = None
        self._total = StepUsage()

    def add(self, usage: StepUsage) -> None:
        self._total = _joined(self._total, usage)

    def fields(self) -> Json:
        return {
            "peak_ram_bytes": self._total.peak_ram_bytes,
            "cpu_s": self._total.cpu_s,
            "image_digest": self.image_digest,
        }


def with_child(usage: StepUsage, used: resource.struct_rusage) -> StepUsage:
    return _joined(usage, StepUsage(False, used.ru_maxrss * 1024, used.ru_utime + used.ru_stime))


def _joined(first: StepUsage, second: StepUsage) -> StepUsage:
    peaks = [one.peak_ram_bytes for one in (first, second) if one.peak_ram_bytes is not None]
    times = [one.cpu_s for one in (first, second) if one.cpu_s is not None]
    return StepUsage(False, max(peaks, default=None), round(sum(times), 6) if times else None)
