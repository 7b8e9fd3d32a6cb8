"""Signed, single requests to OpenStack's services, made through the SDK in threads."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

import openstack.config
import openstack.connection
import openstack.exceptions
import requests
from keystoneauth1 import exceptions as keystone
from keystoneauth1.session import TCPKeepAliveAdapter

from dispatcher.drivers.blocking import Threads
from dispatcher.drivers.openstack import errors
from dispatcher.drivers.openstack.parameters import Parameters
from dispatcher.drivers.protocol import BadCredentials, CloudError, RateLimited, Refused

Service = Literal["compute", "image", "network"]
Json = dict[str, Any]

NOVA_MICROVERSION = "2.67"
"""Stein: the first that takes a volume type. Flavors have their extra specs since 2.61."""
TIMEOUT_S = 45.0
THREADS = 40


class Api:
    """Sends single requests to OpenStack, each in a thread. It signs in at the first one."""

    def __init__(self, parameters: Parameters, base_dir: Path) -> None:
        self._parameters = parameters
        self._base_dir = base_dir
        self._threads = Threads("openstack", size=THREADS)
        self._lock = threading.Lock()
        self._connection: openstack.connection.Connection | None = None

    async def call(self, service: Service, method: str, path: str, body: Any = None) -> Json:
        return await self._threads.run(self._request, service, method, path, body, {})

    async def pages(self, service: Service, path: str, key: str, **query: str) -> list[Json]:
        """Only the query of a link is used: behind a proxy, its host is often wrong."""
        items: list[Json] = []
        while True:
            page = await self._threads.run(self._request, service, "GET", path, None, query)
            items += page[key]
            links = (link["href"] for link in page.get(f"{key}_links", ()) if link["rel"] == "next")
            if not (link := page.get("next") or next(links, None)) or not page[key]:
                return items
            previous, query = query, {**query, **dict(parse_qsl(urlsplit(link).query))}
            if query == previous:
                raise CloudError(f"OpenStack's list of {key} repeats a page")

    async def project_id(self) -> str:
        proxy = await self._threads.run(self._proxy, "compute")
        return str(await self._threads.run(proxy.get_project_id))

    async def location(self) -> dict[str, str]:
        return await self._threads.run(self._location)

    def close(self) -> None:
        self._threads.close()
        if self._connection is not None:
            self._connection.session.session.close()

    def _request(
        self, service: Service, method: str, path: str, body: Any, query: Mapping[str, str]
    ) -> Json:
        proxy = self._proxy(service)
        try:
            answer = proxy.request(
                path,
                method,
                json=body,
                params=query,
                microversion=NOVA_MICROVERSION if service == "compute" else None,
                connect_retries=0,
                status_code_retries=0,
                skip_cache=True,
                log=False,  # The SDK's debug log would show user data.
            )
        except keystone.HttpError as error:  # From Keystone, which was asked for a new token.
            raise self._not_signed_in(error) from None
        except (keystone.ClientException, openstack.exceptions.SDKException) as error:
            name = type(error).__name__
            raise CloudError(f"OpenStack's {service} service did not answer ({name})") from None
        content = _json(answer)
        if answer.status_code == 401:
            raise self._not_signed_in(keystone.Unauthorized())
        if answer.status_code >= 300:
            raise errors.of_answer(answer.status_code, content, answer.headers.get("Retry-After"))
        if isinstance(content, dict):
            return content
        if method == "GET" or answer.content:
            raise CloudError(f"OpenStack's {service} service sent an answer that is not JSON")
        return {}

    def _proxy(self, service: Service) -> Any:
        """Nothing has been asked of the service yet, so whatever fails here is a refusal."""
        try:
            connection = self._connect()
            connection.session.get_token()
            proxy = getattr(connection, service)
            proxy.get_endpoint()
        except keystone.HttpError as error:
            raise self._not_signed_in(error) from None
        except (keystone.ClientException, openstack.exceptions.SDKException, OSError) as error:
            raise Refused(
                f"cannot reach OpenStack's {service} service ({type(error).__name__}): check "
                "AuthURL, Region, Interface and CAFile in DriverParameters, or clouds.yaml"
            ) from None
        return proxy

    def _not_signed_in(self, error: keystone.HttpError) -> Refused:
        status = error.http_status
        retry_after = None if error.response is None else error.response.headers.get("Retry-After")
        if isinstance(limited := errors.of_answer(status, None, retry_after), RateLimited):
            return limited
        if status >= 500:
            return Refused(f"OpenStack's identity service failed (HTTP {status})")
        self._connection = None  # So that a corrected clouds.yaml is read.
        keys = self._parameters.credential_keys
        return BadCredentials(f"OpenStack rejected the credentials (HTTP {status}): check {keys}")

    def _connect(self) -> openstack.connection.Connection:
        with self._lock:
            if (connection := self._connection) is None:
                connection = openstack.connection.Connection(config=self._region())
                for scheme in ("http://", "https://"):
                    adapter = TCPKeepAliveAdapter(pool_maxsize=THREADS)
                    connection.session.session.mount(scheme, adapter)
                self._connection = connection
            return connection

    def _location(self) -> dict[str, str]:
        given = self._parameters
        try:
            region = self._region()
        except Refused:  # The first listing tells of it.
            stated = {"Cloud": given.cloud, "Region": given.region}
            return {key: value for key, value in stated.items() if value}
        auth = region.config.get("auth", {})
        stated = {
            "Cloud": given.cloud,
            "AuthURL": str(auth.get("auth_url", "")).rstrip("/").removesuffix("/v3"),
            "project": auth.get("project_id") or auth.get("project_name") or "",
        }
        known = {key: str(value) for key, value in stated.items() if value}
        # No region means the catalog's first, which need not be the one that is named later.
        return known | {"Region": region.region_name or ""}

    def _region(self) -> Any:
        parameters = self._parameters
        options: Json = {
            "cloud": parameters.cloud,
            "region_name": parameters.region,
            "interface": parameters.interface,
            "cacert": self._file("CAFile", parameters.ca_file),
            "api_timeout": TIMEOUT_S,
            **_explicit_credentials(parameters),
        }
        clouds_file = self._file("CloudsFile", parameters.clouds_file)
        try:
            return openstack.config.OpenStackConfig(
                config_files=[clouds_file] if clouds_file else None,
                load_yaml_config=not parameters.auth_url,
                # OS_CLIENT_CONFIG_FILE would win over the file that the config names.
                load_envvars=not (parameters.auth_url or clouds_file),
            ).get_one(**{key: value for key, value in options.items() if value})
        except Exception as error:
            # A parser's message may quote the line with the password.
            safe = keystone.MissingRequiredOptions | openstack.exceptions.ConfigException
            cause = errors.tidy(str(error)) if isinstance(error, safe) else type(error).__name__
            raise BadCredentials(
                f"found no OpenStack credentials ({cause}): check {parameters.credential_keys}"
            ) from None

    def _file(self, key: str, name: str) -> str:
        if not name:
            return ""
        path = self._base_dir / Path(name).expanduser()
        if not path.is_file():
            raise Refused(f"there is no file {path}: check DriverParameters.{key}")
        return str(path)


def _explicit_credentials(parameters: Parameters) -> Json:
    if not parameters.auth_url:
        return {}
    auth = {"auth_url": parameters.auth_url}
    if parameters.credential_id:
        auth["application_credential_id"] = parameters.credential_id
        auth["application_credential_secret"] = parameters.credential_secret
        return {"auth_type": "v3applicationcredential", "auth": _versioned(auth)}
    auth["username"], auth["password"] = parameters.username, parameters.password
    auth["user_domain_name"] = parameters.user_domain_name
    if parameters.project_id:
        auth["project_id"] = parameters.project_id
    else:
        auth["project_name"] = parameters.project_name
        auth["project_domain_name"] = parameters.project_domain_name
    return {"auth_type": "v3password", "auth": _versioned(auth)}


def _versioned(auth: dict[str, str]) -> dict[str, str]:
    """Dashboards show Keystone's URL both with and without its version."""
    return {**auth, "auth_url": auth["auth_url"].rstrip("/").removesuffix("/v3") + "/v3"}


def _json(answer: requests.Response) -> object:
    try:
        return answer.json()
    except ValueError:
        return None
