"""Requests to Azure Resource Manager: off the event loop, with deadlines, obeying Retry-After."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.rest import HttpRequest, HttpResponse

from dispatcher.drivers.azure.clients import CONNECTIONS, Clients
from dispatcher.drivers.azure.errors import Rejection, steady
from dispatcher.drivers.azure.names import Kind, Ref
from dispatcher.drivers.azure.parameters import Parameters
from dispatcher.drivers.blocking import Threads
from dispatcher.drivers.protocol import BadCredentials, CloudError, RateLimited
from dispatcher.drivers.retry_after import retry_after_s

T = TypeVar("T")
REQUEST_DEADLINE_S = 120.0
POLL_INTERVAL_S = 2.0
"""Where Azure names none."""


class Bucket(Enum):
    """Azure throttles each of these apart from the others."""

    LIST = auto()
    GET = auto()
    POLL = auto()
    WRITE = auto()
    DELETE = auto()


class Unfinished(CloudError):
    """A long operation was accepted, and we have not seen its end."""


class Manager:
    def __init__(self, parameters: Parameters) -> None:
        self.clients = Clients(parameters)
        self.threads = Threads("azure", CONNECTIONS)
        self._parameters = parameters
        self._held_until = dict.fromkeys(Bucket, -math.inf)
        compute, network = self.clients.compute, self.clients.network
        self._operations: dict[Kind, Any] = {
            Kind.VM: compute.virtual_machines,
            Kind.DISK: compute.disks,
            Kind.NIC: network.network_interfaces,
            Kind.ADDRESS: network.public_ip_addresses,
        }

    def ref(self, kind: Kind, name: str) -> Ref:
        return Ref(self._parameters.subscription, self._parameters.group, kind, name)

    async def get(self, ref: Ref, **options: str) -> Any:
        """None if there is no such thing."""
        get = partial(self._operations[ref.kind].get, ref.group, ref.name, **options)
        return await self._unless_absent(Bucket.GET, get)

    async def in_group(self, kind: Kind) -> list[Any]:
        operations = self._operations[kind]
        pages = operations.list_by_resource_group if kind is Kind.DISK else operations.list
        return await self.all_of(partial(pages, self._parameters.group))

    async def all_of(self, pages: Callable[[], Iterable[T]]) -> list[T]:
        return await self._call(Bucket.LIST, lambda: list(pages()))

    async def begin_put(self, ref: Ref, body: object) -> HttpResponse:
        begin = self._operations[ref.kind].begin_create_or_update
        return await self._call(Bucket.WRITE, partial(_begin, begin, ref, body))

    async def begin_patch(self, ref: Ref, body: object) -> HttpResponse:
        begin = self._operations[ref.kind].begin_update
        return await self._call(Bucket.WRITE, partial(_begin, begin, ref, body))

    async def begin_delete(self, ref: Ref) -> HttpResponse | None:
        begin = self._operations[ref.kind].begin_delete
        if ref.kind is Kind.VM:
            begin = partial(begin, force_deletion=True)
        return await self._unless_absent(Bucket.DELETE, partial(_begin, begin, ref))

    async def delete(self, ref: Ref, within_s: float) -> None:
        if accepted := await self.begin_delete(ref):
            await self.finish(accepted, within_s)

    async def finish(self, accepted: HttpResponse, within_s: float) -> None:
        """Raises Rejection only if the operation itself failed, and otherwise Unfinished.

        The SDK's poller takes a thread for each operation, and reports a failed poll as if
        the operation had failed.
        """
        url = accepted.headers.get("Azure-AsyncOperation")
        if not url and accepted.status_code == 202:
            url = accepted.headers.get("Location")
        if not url:
            return
        wait_s = retry_after_s(accepted.headers.get("Retry-After")) or 0.0
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while True:
                    await asyncio.sleep(max(wait_s, self._held_for_s(Bucket.POLL)))
                    try:
                        state, wait_s = await self._call(Bucket.POLL, partial(self._poll, url))
                    except CloudError:
                        state, wait_s = {}, POLL_INTERVAL_S
                    status = str(state.get("status")).lower()
                    if status == "succeeded":
                        return
                    if status in ("failed", "canceled"):
                        raise Rejection(state.get("error") or {"code": state["status"]})
        raise Unfinished(f"Azure has not finished an operation after {within_s:.0f}s")

    def close(self) -> None:
        self.threads.close()
        self.clients.session.close()

    def _poll(self, url: str) -> tuple[dict[str, Any], float]:
        reply = self.clients.compute.send_request(HttpRequest("GET", url))
        reply.raise_for_status()
        state: dict[str, Any] = reply.json() if reply.content else {}
        # A Location URL tells by its status code alone.
        state.setdefault("status", "InProgress" if reply.status_code == 202 else "Succeeded")
        wait_s = retry_after_s(reply.headers.get("Retry-After"))
        return state, POLL_INTERVAL_S if wait_s is None else wait_s

    async def _unless_absent(self, bucket: Bucket, request: Callable[[], T]) -> T | None:
        try:
            return await self._call(bucket, request)
        except Rejection as error:
            if error.is_absence:
                return None
            raise

    async def _call(self, bucket: Bucket, request: Callable[[], T]) -> T:
        if held_s := self._held_for_s(bucket):
            raise RateLimited("Azure is throttling requests (HTTP 429)", held_s)
        try:
            async with asyncio.timeout(REQUEST_DEADLINE_S):
                return await self.threads.run(request)
        except TimeoutError:
            raise CloudError(f"Azure gave no answer in {REQUEST_DEADLINE_S:.0f}s") from None
        except AzureError as error:
            raise self._translated(bucket, error) from None

    def _translated(self, bucket: Bucket, error: AzureError) -> CloudError:
        reply: Any = error.response if isinstance(error, HttpResponseError) else None
        if reply is None or reply.status_code < 400:
            return CloudError(f"no answer from Azure ({steady(str(error))})")
        wait_s = retry_after_s(reply.headers.get("Retry-After"))
        if wait_s and reply.status_code in (429, 503):
            until = asyncio.get_running_loop().time() + wait_s
            self._held_until[bucket] = max(self._held_until[bucket], until)
        if reply.status_code == 429:
            return RateLimited("Azure is throttling requests (HTTP 429)", wait_s)
        try:
            rejection = Rejection(reply.json()["error"], reply.status_code)
        except (ValueError, LookupError, TypeError):
            rejection = Rejection({"message": reply.reason}, reply.status_code)
        return BadCredentials(str(rejection)) if reply.status_code == 401 else rejection

    def _held_for_s(self, bucket: Bucket) -> float:
        return max(0.0, self._held_until[bucket] - asyncio.get_running_loop().time())


def _begin(begin: Callable[..., Any], ref: Ref, *body: object) -> HttpResponse:
    poller = begin(
        ref.group, ref.name, *body, polling=False, cls=lambda reply, *_: reply.http_response
    )
    accepted: HttpResponse = poller.result()
    return accepted
