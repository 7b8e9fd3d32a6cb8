"""`Dispatch.Environments`: named settings for containers, and the room to keep warm for each."""

import math
import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from crunch_run import image_names
from dispatcher.config.fields import Ram, Section
from dispatcher.config.validation import Duration
from dispatcher.model.network import network_with, parse_network, parse_ports
from dispatcher.model.resources import CENTI, Resources


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", name, re.ASCII):
        raise ValueError("must be up to 63 letters, digits and ._-, and start with no sign")
    return name


def _image(name: str) -> str:
    image_names.parse(name)
    return name


class EnvironmentSettings(Section):
    vcpus: float = Field(
        default=1.0, alias="VCPUs", ge=0.01, le=10**6, description="For each container."
    )
    ram_bytes: Ram = Field(default=2**30, alias="RAM", description="For each container.")
    image: Annotated[str, AfterValidator(_image)] | None = Field(
        default=None, alias="Image", description="Unset, each container may name its own."
    )
    network: Annotated[str, BeforeValidator(parse_network)] | None = Field(
        default=None,
        alias="Network",
        description="As a container's `network`. Unset, each container may choose.",
    )
    ports: Annotated[tuple[str, ...], BeforeValidator(parse_ports)] = Field(
        default=(),
        alias="Ports",
        description="As a container's [`ports`](sandboxes.md#ports); they imply `Network: "
        "isolated`.",
    )
    inactivity_s: Annotated[Duration, Field(ge=0, le=10**8)] | None = Field(
        default=None,
        alias="InactivityTimeout",
        description="For its [sandboxes](sandboxes.md); 0 is never. Unset, each may choose.",
    )
    warm: int = Field(
        default=0,
        alias="Warm",
        ge=0,
        le=10**5,
        description="[Keep room ready](environments.md#warm-pools) for this many containers.",
    )
    min_ready: float = Field(
        default=0.5,
        alias="MinReady",
        ge=0,
        le=1,
        description="[Health fails](environments.md#health) below this part of `Warm`. 0 never "
        "fails.",
    )

    @model_validator(mode="after")
    def _ports_suit_the_network(self) -> Self:
        network_with(self.network, self.ports)
        return self

    @property
    def resources(self) -> Resources:
        return Resources(math.ceil(round(self.vcpus * CENTI, 6)), self.ram_bytes)


Environments = dict[Annotated[str, AfterValidator(_name)], EnvironmentSettings]
