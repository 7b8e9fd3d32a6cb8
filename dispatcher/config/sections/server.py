"""`SystemLogs` and `TLS`: the dispatcher's own log, and HTTPS for its API."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dispatcher.config.fields import (
    AnyCase,
    Mark,
    PemFile,
    Section,
)

LogLevel = Literal["trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"]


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
