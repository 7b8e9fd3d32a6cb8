"""The SDK's clients, and the credential that they share."""

import logging
import threading
from typing import Any

import requests
from azure.core.credentials import AccessToken, TokenCredential
from azure.core.exceptions import AzureError
from azure.core.pipeline.transport import RequestsTransport
from azure.identity import ClientSecretCredential, DefaultAzureCredential
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.network import NetworkManagementClient
from requests.adapters import HTTPAdapter

from dispatcher.drivers.azure.errors import CREDENTIALS, steady
from dispatcher.drivers.azure.parameters import ENVIRONMENTS, Parameters
from dispatcher.drivers.protocol import BadCredentials

CONNECTIONS = 40
CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 60


class Clients:
    """Making them opens no connection. Their methods block."""

    def __init__(self, parameters: Parameters) -> None:
        # The SDK logs each request, and each failure that we report ourselves.
        logging.getLogger("azure").setLevel(logging.ERROR)
        self.session = requests.Session()
        self.session.mount("https://", HTTPAdapter(pool_maxsize=CONNECTIONS))
        self.verify = parameters.ca_file or True
        transport = RequestsTransport(
            session=self.session,
            session_owner=False,
            connection_verify=self.verify,
            connection_timeout=CONNECT_TIMEOUT_S,
            read_timeout=READ_TIMEOUT_S,
        )
        options: dict[str, Any] = {"transport": transport, "retry_total": 0}
        management = ENVIRONMENTS[parameters.environment].management
        credential, subscription = _Credential(parameters, options), parameters.subscription
        where: dict[str, Any] = {
            "base_url": (parameters.endpoint or management).rstrip("/"),
            "credential_scopes": [f"{management}/.default"],
        }
        self.compute = ComputeManagementClient(credential, subscription, **where, **options)
        self.network = NetworkManagementClient(credential, subscription, **where, **options)


class _Credential:
    """Looked for at the first request, which runs in a thread."""

    def __init__(self, parameters: Parameters, options: dict[str, Any]) -> None:
        self._parameters = parameters
        self._options = options
        self._lock = threading.Lock()
        self._found: TokenCredential | None = None

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        secret = self._parameters.secret
        try:
            # A burst of first requests then signs in once.
            with self._lock:
                self._found = self._found or self._find()
                return self._found.get_token(*scopes, **options)
        except (AzureError, ValueError) as error:
            if not secret:
                # The chain's own message is a page long, with a paragraph for each source.
                raise BadCredentials(
                    f"Azure's credential chain gave no token ({steady(str(error))[:200]}); set "
                    "TenantID, ClientID and ClientSecret, or give this host a managed identity"
                ) from None
            cause = steady(str(error).replace(secret, "***"))
            raise BadCredentials(f"cannot sign in to Azure ({cause}); {CREDENTIALS}") from None

    def _find(self) -> TokenCredential:
        given = self._parameters
        options: dict[str, Any] = {
            "authority": given.authority or ENVIRONMENTS[given.environment].authority,
            # Discovery asks the public cloud whether it knows the authority.
            "disable_instance_discovery": bool(given.authority),
        }
        if given.secret:
            return ClientSecretCredential(
                given.tenant, given.client, given.secret, **options, **self._options
            )
        if given.client:
            options["managed_identity_client_id"] = given.client
        return DefaultAzureCredential(**options)
