"""What kind of GPU a container needs."""

import re
from dataclasses import dataclass

from dispatcher.model.instance_type import Gpu
from dispatcher.model.units import format_size

_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})*")


@dataclass(frozen=True, slots=True)
class GpuRequest:
    """Only Arvados asks so. Its runner picks no devices, so such containers share no instance."""

    stack: str
    driver_version: str
    hardware_targets: tuple[str, ...]
    """Any will do. A lone CUDA target is the least that will."""
    vram_bytes: int
    """Of each GPU. A type that states none is taken to have enough."""

    def met_by(self, gpu: Gpu) -> bool:
        if self.stack == "cuda" and len(self.hardware_targets) == 1:
            on_target = _at_least(gpu.hardware_target, self.hardware_targets[0])
        else:
            on_target = not self.stack or gpu.hardware_target in self.hardware_targets
        return (
            on_target
            and gpu.stack == self.stack
            and _at_least(gpu.driver_version, self.driver_version)
            and not 0 < gpu.vram_bytes < self.vram_bytes
        )

    def __str__(self) -> str:
        return (
            f"stack {self.stack!r}, driver version {self.driver_version!r}, hardware target "
            f"{' or '.join(self.hardware_targets)!r} and {format_size(self.vram_bytes)} of VRAM"
        )


def _at_least(have: str, want: str) -> bool:
    """Part by part, so that 12.10 is later than 12.9."""
    if not (_VERSION.fullmatch(have) and _VERSION.fullmatch(want)):
        return False
    had, wanted = ([int(part) for part in text.split(".")] for text in (have, want))
    return had + [0] * len(wanted) >= wanted
