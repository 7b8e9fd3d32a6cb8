"""`Dispatch.Environments`: named settings for containers, and the room to keep warm for each."""

import math
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from crunch_run import image_names
from dispatcher.config.fields import AnyCase, Section
from dispatcher.config.validation import Size
from dispatcher.model.resources import CENTI, Resources


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", name, re.ASCII):
        raise ValueError("a name is up to 63 letters, digits and ._-, and starts with no sign")
    return name


def _image(name: str) -> str:
    image_names.parse(name)
    return name


def _ram(size_bytes: int) -> int:
    if not 2**20 <= size_bytes <= 2**50:
        raise ValueError("must be from 1MiB to 1PiB; a number with no unit is in bytes")
    return size_bytes


class EnvironmentSettings(Section):
    vcpus: float = Field(
        default=1.0, alias="VCPUs", ge=0.01, le=10**6, description="For each container."
    )
    ram_bytes: Annotated[Size, AfterValidator(_ram)] = Field(
        default=2**30, alias="RAM", description="For each container."
    )
    image: Annotated[str, AfterValidator(_image)] | None = Field(
        default=None, alias="Image", description="Unset, each container may name its own."
    )
    network: Annotated[Literal["default", "none"], AnyCase] | None = Field(
        default=None, alias="Network", description="Unset, each container may choose."
    )
    warm: int = Field(
        default=0, alias="Warm", ge=0, le=10**5, description="Keep room ready for this many."
    )

    @property
    def resources(self) -> Resources:
        return Resources(math.ceil(round(self.vcpus * CENTI, 6)), self.ram_bytes)


Environments = dict[Annotated[str, AfterValidator(_name)], EnvironmentSettings]
