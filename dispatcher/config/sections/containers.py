"""`Containers`: how and where containers run."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from dispatcher.config.fields import (
    AnyCase,
    Count,
    Mark,
    PositiveCount,
    PrivateKey,
    Section,
)
from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.config.validation import Duration, Size

Engine = Literal["process", "docker", "podman", "apptainer", "singularity"]


class ContainerSettings(Section):
    cloud_vms: CloudSettings = Field(
        default_factory=CloudSettings,
        alias="CloudVMs",
        description="The cloud named `default`. It exists if it is given, or if there is no other.",
    )
    dispatch_private_key: PrivateKey = Field(
        default="",
        alias="DispatchPrivateKey",
        repr=False,
        description="The SSH key, or a file with it. Unset, one is made in StateDir.",
    )
    runtime_engine: Annotated[Engine | None, AnyCase] = Field(
        default=None,
        alias="RuntimeEngine",
        description="[What runs containers that have an image](engines.md#choosing-an-engine). "
        "Unset, what each node has.",
    )
    reserve_extra_ram_bytes: Size = Field(
        default=256 * 2**20,
        alias="ReserveExtraRAM",
        description="A container needs its `ram` and this much of a type's `UsableRAM`.",
    )
    maximum_price_factor: float | None = Field(
        default=None,
        alias="MaximumPriceFactor",
        description="Use no type dearer than this times the cheapest that fits. Unset, no limit.",
    )
    preemptible_price_factor: float = Field(
        default=0.0,
        alias="PreemptiblePriceFactor",
        ge=0,
        le=1000,
        description="Above 0, adds `NAME.preemptible` for each type but those of static hosts, at "
        "this times its price.",
    )
    max_dispatch_attempts: PositiveCount = Field(
        default=10,
        alias="MaxDispatchAttempts",
        description="Attempts for a container whose instances fail.",
    )
    stale_lock_timeout_s: Annotated[Duration, Mark.ARVADOS_ONLY] = Field(
        default=60.0,
        alias="StaleLockTimeout",
        description="When to unlock a container whose runner no VM has shown.",
    )
    crunch_run_command: Annotated[str, Mark.ARVADOS_ONLY] = Field(
        default="crunch-run",
        alias="CrunchRunCommand",
        description="Arvados's runner, if none is uploaded.",
    )
    crunch_run_arguments_list: Annotated[tuple[str, ...], Mark.ARVADOS_ONLY] = Field(
        default=(),
        alias="CrunchRunArgumentsList",
        description="More arguments for Arvados's runner.",
    )
    local_keep_blob_buffers_per_vcpu: Annotated[Count, Mark.ARVADOS_ONLY] = Field(
        default=0,
        alias="LocalKeepBlobBuffersPerVCPU",
        description="Buffers of the keepstore beside each container.",
    )

    @field_validator("maximum_price_factor")
    @classmethod
    def _cheapest_is_always_allowed(cls, factor: float | None) -> float | None:
        return None if factor is None else max(factor, 1.0)
