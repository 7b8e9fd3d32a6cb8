"""What can be bought, and which GPUs meet a request."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from typing_extensions import TypedDict

from dispatcher.model.resources import CENTI, Resources
from dispatcher.model.units import format_size

DEFAULT_CLOUD = "default"
USABLE_RAM_PERCENT = 95
"""Our estimate of what the kernel leaves of the RAM that a cloud advertises."""

_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})*")


@dataclass(frozen=True, slots=True)
class Gpu:
    stack: str = ""
    driver_version: str = ""
    hardware_target: str = ""
    device_count: int = 0
    vram_bytes: int = 0
    model: str = ""


@dataclass(frozen=True, slots=True)
class GpuRequest:
    """What kind of GPU a container needs. Only the Arvados queue asks for one.

    Arvados's runner picks no devices, so two such containers never share an instance.
    """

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


@dataclass(frozen=True)
class InstanceType:
    name: str
    provider_type: str
    vcpus: int
    ram_bytes: int
    price: float = 0.0
    """For one hour."""
    included_scratch_bytes: int = 0
    added_scratch_bytes: int = 0
    preemptible: bool = False
    gpu: Gpu = field(default_factory=Gpu)
    cloud: str = DEFAULT_CLOUD
    image_id: str = ""
    """Its own, or else its cloud's."""
    arch: str = "amd64"
    root_disk_bytes: int = 0
    """0 leaves it to the image."""
    usable_ram_bytes: int | None = None
    """Set or measured, in place of the estimate."""
    owned: bool = False
    """A machine that the user has anyway, and that we can neither create nor destroy."""
    labels: tuple[tuple[str, str], ...] = ()
    """The admin's own, beside those that `labels_of` derives."""

    @cached_property
    def size(self) -> Resources:
        """Needs are scaled up by the estimate, so a known usable RAM is scaled up to match."""
        ram_bytes = self.ram_bytes
        if self.usable_ram_bytes is not None:
            ram_bytes = self.usable_ram_bytes * 100 // USABLE_RAM_PERCENT
        scratch_bytes = self.included_scratch_bytes + self.added_scratch_bytes
        return Resources(self.vcpus * CENTI, ram_bytes, scratch_bytes, self.gpu.device_count)


class GpuFeaturesJson(TypedDict):
    Stack: str
    DriverVersion: str
    HardwareTarget: str
    DeviceCount: int
    VRAM: int


class InstanceTypeJson(TypedDict):
    ProviderType: str
    VCPUs: int
    RAM: int
    IncludedScratch: int
    AddedScratch: int
    Price: float
    Preemptible: bool
    GPU: GpuFeaturesJson


def in_arvados_form(kind: InstanceType) -> InstanceTypeJson:
    return {
        "ProviderType": kind.provider_type,
        "VCPUs": kind.vcpus,
        "RAM": kind.ram_bytes,
        "IncludedScratch": kind.included_scratch_bytes,
        "AddedScratch": kind.added_scratch_bytes,
        "Price": kind.price,
        "Preemptible": kind.preemptible,
        "GPU": {
            "Stack": kind.gpu.stack,
            "DriverVersion": kind.gpu.driver_version,
            "HardwareTarget": kind.gpu.hardware_target,
            "DeviceCount": kind.gpu.device_count,
            "VRAM": kind.gpu.vram_bytes,
        },
    }
