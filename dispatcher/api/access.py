"""Which routes a user may call. A route that is not in `FOR_USERS` is the admin's alone."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from dispatcher.api import management, openapi
from dispatcher.api.auth import caller
from dispatcher.api.core import PARTS
from dispatcher.api.intake import requests
from dispatcher.api.lookups import LOOKUPS
from dispatcher.api.native import (
    containers,
    cost,
    environments,
    events,
    interactive,
    limits,
    logs,
    placement,
    submissions,
    transfers,
)
from dispatcher.api.status import routes as status
from dispatcher.api.tes import routes as tes
from dispatcher.model.container import ADMIN
from dispatcher.model.errors import Forbidden, NotFound

Rule = Callable[[web.Request, str], Awaitable[None]]
"""Raises if this user may not go on. Another's work must look as if it did not exist."""


async def anyone(request: web.Request, user: str) -> None:
    """The handler shows nothing of others: it goes by `auth.caller` or `auth.whose`."""


async def own_container(request: web.Request, user: str) -> None:
    uuid = requests.container_uuid(request)
    with suppress(NotFound):
        if (await request.app[LOOKUPS].get(uuid)).owner == user:
            return
    raise NotFound(f"no container has the uuid {uuid!r}")


async def own_submission(request: web.Request, user: str) -> None:
    await request.app[PARTS].queue.reader.submission(request.match_info["id"], owner=user)


FOR_USERS: dict[Handler, Rule] = {
    containers.submit: anyone,
    containers.search: anyone,
    containers.show: own_container,
    containers.update: own_container,
    containers.cancel: own_container,
    logs.read_log: own_container,
    interactive.converse: own_container,
    interactive.list_ports: own_container,
    submissions.search: anyone,
    submissions.show: own_submission,
    submissions.cancel: own_submission,
    submissions.rerun: own_submission,
    events.stream_events: anyone,
    cost.show: anyone,
    placement.capacity: anyone,
    limits.show: anyone,
    status.show: anyone,
    environments.list_environments: anyone,
    transfers.list_roots: anyone,
    transfers.create: anyone,
    transfers.release: anyone,
    transfers.upload: anyone,
    transfers.download: anyone,
    tes.create: anyone,
    tes.search: anyone,
    tes.show: anyone,
    tes.cancel: anyone,
    tes.show_service_info: anyone,
    tes.show_draft_service_info: anyone,
    openapi.show: anyone,
    management.health: anyone,
}


@web.middleware
async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
    user, match = caller(request), request.match_info
    if user != ADMIN and match.http_exception is None:
        if (rule := FOR_USERS.get(match.handler)) is None:
            raise Forbidden(f"only the admin may do this, and you are {user}")
        await rule(request, user)
    return await handler(request)
