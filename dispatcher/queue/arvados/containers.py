"""The requests that a dispatcher makes about containers."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from dispatcher.model.container import State
from dispatcher.queue.arvados.client import ApiError, ArvadosClient, Json

PAGE = 1000
UUIDS_AT_ONCE = 20
Model = TypeVar("Model", bound=BaseModel)


class ContainerStatus(BaseModel):
    """What can change about a container."""

    uuid: Annotated[str, Field(pattern=r"^[0-9a-z]{5}-dz642-[0-9a-z]{15}$")]
    state: State
    priority: int
    locked_by_uuid: str | None = None


class ContainerRecord(ContainerStatus):
    """What its user wrote is checked later, so that one bad container spoils no poll."""

    created_at: datetime
    container_image: Any = None
    runtime_constraints: Any = None
    scheduling_parameters: Any = None
    gateway_address: str | None = None
    """The runner writes its VM's address here, in the update that makes it Running."""


class _Page(BaseModel):
    items: list[ContainerRecord]


class _Authorization(BaseModel):
    uuid: str


class ContainerApi:
    """Reads and writes containers in Arvados, and checks the shape of each reply.

    Each write first calls `require_lead`, which raises if this dispatcher no longer leads.
    """

    def __init__(self, client: ArvadosClient, require_lead: Callable[[], None]) -> None:
        self._client = client
        self._require_lead = require_lead

    async def own_token_uuid(self) -> str:
        reply = await self._client.call("GET", "api_client_authorizations/current")
        return _checked(_Authorization, reply).uuid

    async def locked_by(self, token_uuid: str) -> list[ContainerRecord]:
        return await self._all(["locked_by_uuid", "=", token_uuid])

    async def waiting(self) -> list[ContainerRecord]:
        """All of them, or work that cannot run would hide work that can."""
        return await self._all(["state", "=", State.QUEUED], ["priority", ">", "0"])

    async def among(self, uuids: Collection[str]) -> list[ContainerRecord]:
        """Those left out are deleted. A 404 would not prove that, as any proxy can send one."""
        left, found = sorted(uuids), []
        while left:
            page = await self._page(["uuid", "in", left[:UUIDS_AT_ONCE]])
            if page and page[-1].uuid not in left[:UUIDS_AT_ONCE]:
                raise ApiError("Arvados listed containers that were not asked for")
            found += page
            left = left[left.index(page[-1].uuid) + 1 if page else UUIDS_AT_ONCE :]
        return found

    async def mounts(self, uuid: str) -> object:
        reply = await self._client.call("GET", f"containers/{uuid}", select=["mounts"])
        return reply.get("mounts")

    async def lock(self, uuid: str) -> ContainerStatus:
        return await self._write("POST", f"containers/{uuid}/lock")

    async def unlock(self, uuid: str) -> ContainerStatus:
        return await self._write("POST", f"containers/{uuid}/unlock")

    async def cancel(self, uuid: str) -> ContainerStatus:
        return await self._update(uuid, state=State.CANCELLED)

    async def explain(self, uuid: str, error: str) -> ContainerStatus:
        return await self._update(uuid, runtime_status={"error": error})

    async def _update(self, uuid: str, **changes: object) -> ContainerStatus:
        return await self._write("PUT", f"containers/{uuid}", container=changes)

    async def _write(self, method: str, path: str, **params: object) -> ContainerStatus:
        self._require_lead()
        return _checked(ContainerStatus, await self._client.call(method, path, **params))

    async def _all(self, *filters: list[Any]) -> list[ContainerRecord]:
        """Pages follow uuids: an offset would skip containers as others leave the list."""
        found = await self._page(*filters)
        while found and (page := await self._page(*filters, ["uuid", ">", found[-1].uuid])):
            if page[-1].uuid <= found[-1].uuid:
                raise ApiError("Arvados listed the same containers again")
            found += page
        return found

    async def _page(self, *filters: list[Any]) -> list[ContainerRecord]:
        """The server may cut it short, so only an empty one is the end."""
        reply = await self._client.call(
            "GET",
            "containers",
            filters=filters,
            select=list(ContainerRecord.model_fields),
            order="uuid",
            limit=PAGE,
            count="none",
        )
        return _checked(_Page, reply).items


def _checked(model: type[Model], reply: Json) -> Model:
    try:
        return model.model_validate(reply)
    except ValidationError as error:
        raise ApiError(f"Arvados's reply makes no sense: {first_fault(error)}") from None


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
