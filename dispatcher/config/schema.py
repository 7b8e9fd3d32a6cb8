"""The config as a whole, with `SystemLogs` and `TLS`. `sections` has the other keys."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from dispatcher.config.fields import (
    AnyCase,
    Mark,
    PemFile,
    Section,
    Token,
    without_sample,
)
from dispatcher.config.sections.arvados import ApiSettings, PostgresSettings, ServiceSettings
from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.config.sections.containers import ContainerSettings
from dispatcher.config.sections.dispatch import DispatchSettings
from dispatcher.config.sections.instance_types import TypeSettings
from dispatcher.config.sections.queue import ARVADOS
from dispatcher.model.instance_type import InstanceType

LogLevel = Literal["trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"]

LOCAL_CLUSTER = "local"


class LogSettings(Section):
    log_level: Annotated[LogLevel, AnyCase] = Field(
        default="info", alias="LogLevel", description="The least level that is logged."
    )
    format: Annotated[Literal["json", "text", "plain"], AnyCase] = Field(
        default="json", alias="Format", description="The form of log lines, on stderr."
    )


class TlsSettings(Section):
    certificate: PemFile = Field(
        default=None,
        alias="Certificate",
        description="A PEM file with the certificate chain. With `Key`, it turns on HTTPS.",
    )
    key: PemFile = Field(
        default=None, alias="Key", description="A PEM file with the certificate's private key."
    )
    insecure: Annotated[bool, Mark.ARVADOS_ONLY] = Field(
        default=False,
        alias="Insecure",
        description="Do not check the certificate of Arvados's API.",
    )

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set both Certificate and Key, or neither")
        return self


class ClusterSettings(Section):
    """What a file says of one cluster."""

    management_token: Token = Field(
        default="",
        alias="ManagementToken",
        repr=False,
        description="The admin's token: ASCII with no spaces, and 32 characters or more to avoid a "
        "warning. If a file does not set it, nobody gets in.",
    )
    dispatch: DispatchSettings = Field(
        default_factory=DispatchSettings,
        alias="Dispatch",
        description="Keys that Arvados does not have.",
    )
    containers: ContainerSettings = Field(
        default_factory=ContainerSettings,
        alias="Containers",
        description="How and where containers run.",
    )
    instance_types: Annotated[dict[str, TypeSettings], BeforeValidator(without_sample)] = Field(
        default={},
        alias="InstanceTypes",
        description="What can be bought, by name. A cloud with no type gives only a warning, so "
        "that `catalog` can read the file; `serve` needs one in all.",
    )
    system_logs: LogSettings = Field(
        default_factory=LogSettings, alias="SystemLogs", description="The dispatcher's own log."
    )
    tls: TlsSettings = Field(
        default_factory=TlsSettings,
        alias="TLS",
        description="HTTPS for the API. Listening beyond loopback without it gives a warning.",
    )
    system_root_token: Annotated[str, Mark.ARVADOS_ONLY, Mark.SECRET] = Field(
        default="",
        alias="SystemRootToken",
        repr=False,
        description="For Arvados's API, and required there. Its MD5 is the `InstanceSetID`.",
    )
    services: Annotated[ServiceSettings, Mark.ARVADOS_ONLY] = Field(
        default_factory=ServiceSettings, alias="Services", description="Arvados's addresses."
    )
    api: Annotated[ApiSettings, Mark.ARVADOS_ONLY] = Field(
        default_factory=ApiSettings, alias="API", description="The limits of Arvados's API."
    )
    postgresql: Annotated[PostgresSettings, Mark.ARVADOS_ONLY] = Field(
        default_factory=PostgresSettings, alias="PostgreSQL", description="Arvados's database."
    )

    @field_validator("api", mode="before")
    @classmethod
    def _unread_without_arvados(cls, given: Any, info: ValidationInfo) -> Any:
        dispatch = info.data.get("dispatch")
        return {} if dispatch and dispatch.queue != ARVADOS else given

    @property
    def controller_url(self) -> str:
        return self.services.controller.external_url.rstrip("/")


class Stamp(NamedTuple):
    sha256: str
    changed_at: float
    read_at: float


class Config(ClusterSettings):
    """The settings, and what follows from them. Only `dispatcher.config.load` makes one."""

    cluster_id: str = Field(description="The key under Clusters, or `local`.")
    source: Path | None = Field(description="The file that this came from.")
    stamp: Stamp | None = Field(description="Which version of that file it was.")
    base_dir: Path = Field(description="Where relative paths start.")
    locate: Callable[[str], str] = Field(
        repr=False, description="Puts the file and the line before a problem's `place: cause`."
    )
    warnings: tuple[str, ...] = Field(description="What the admin should be told about it.")
    ignored: tuple[str, ...] = Field(description="The keys in the file that have no effect.")
    types: Mapping[str, InstanceType] = Field(description="With the host's and preemptible ones.")
    clouds: Mapping[str, CloudSettings] = Field(repr=False, description="Each cloud, by name.")
