"""The sections of an Arvados config that say where the cluster's services are."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from dispatcher.config.fields import Count, Mark, Section, without_sample


def _entries(data: object) -> object:
    """`KEY:` with nothing after it is an entry all the same."""
    data = without_sample(data)
    return {key: value or {} for key, value in data.items()} if isinstance(data, dict) else data


def _filled(data: object) -> object:
    data = without_sample(data)
    return {key: value for key, value in data.items() if value} if isinstance(data, dict) else data


class ControllerSettings(Section):
    external_url: str = Field(
        default="", alias="ExternalURL", description="Arvados's API; required there."
    )


class InternalUrlSettings(Section):
    listen_url: str = Field(
        default="", alias="ListenURL", description="Where to listen, if behind a proxy."
    )


class DispatchCloudSettings(Section):
    internal_urls: Annotated[dict[str, InternalUrlSettings], BeforeValidator(_entries)] = Field(
        default={},
        alias="InternalURLs",
        description="We listen at the first that is on this host, or at "
        "`$ARVADOS_SERVICE_INTERNAL_URL`. `TLS.Certificate` is read only for https. "
        "`Dispatch.Listen` overrides all this.",
    )


class ServiceSettings(Section):
    controller: ControllerSettings = Field(
        default_factory=ControllerSettings, alias="Controller", description="Arvados's API server."
    )
    dispatch_cloud: DispatchCloudSettings = Field(
        default_factory=DispatchCloudSettings, alias="DispatchCloud", description="This service."
    )


class ApiSettings(Section):
    max_concurrent_requests: Count = Field(
        default=64,
        alias="MaxConcurrentRequests",
        description="A quarter of it limits our requests in flight; 0 for none.",
    )


class PostgresSettings(Section):
    connection: Annotated[dict[str, str], BeforeValidator(_filled), Mark.SECRET] = Field(
        default={},
        alias="Connection",
        repr=False,
        description="libpq's keywords for the database whose lock picks the one dispatcher.",
    )
