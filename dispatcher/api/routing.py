"""How a route is declared, and who may call it."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from types import ModuleType
from typing import Any, Self

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from dispatcher.api.auth import caller
from dispatcher.api.core import PARTS
from dispatcher.api.intake import requests
from dispatcher.api.lookups import LOOKUPS
from dispatcher.api.streams import send_listing
from dispatcher.model.container import ADMIN
from dispatcher.model.errors import Forbidden, NotFound

JSON = "application/json"
BYTES = "application/octet-stream"
EVENTS = "text/event-stream"

Access = Callable[[web.Request, str], Awaitable[None]]
"""Raises if this user may not go on. Another's work must look as if it did not exist."""


async def admin_only(request: web.Request, user: str) -> None:
    raise Forbidden(f"only the admin may do this, and you are {user}")


async def any_user(request: web.Request, user: str) -> None:
    """The handler must itself show nothing of others, by `auth.caller` or `auth.whose`."""


async def container_owner(request: web.Request, user: str) -> None:
    uuid = requests.container_uuid(request)
    with suppress(NotFound):
        if (await request.app[LOOKUPS].get(uuid)).owner == user:
            return
    raise NotFound(f"no container has the uuid {uuid!r}")


async def submission_owner(request: web.Request, user: str) -> None:
    await request.app[PARTS].queue.reader.submission(request.match_info["id"], owner=user)


@dataclass(eq=False)
class Route:
    """Decorates a handler with all that the router, the OpenAPI document and the manual need.

    A route is the admin's alone unless `access` opens it to users. A handler returns its reply as
    a TypedDict, which is sent as JSON and described from the handler's annotation. If the reply's
    `items` is an iterator, it is sent piece by piece. A handler may instead build its own
    response, and then `reply` describes it.
    """

    method: str
    path: str | tuple[str, ...]
    summary: str = ""
    _: KW_ONLY
    access: Access = admin_only
    query: type[BaseModel] | None = None
    required_query: tuple[str, ...] = ()
    """Parameters that no model checks."""
    body: type[BaseModel] | None = None
    body_required: bool = True
    takes_list: bool = False
    takes_bytes: bool = False
    idempotent: bool = False
    reply: Any = None
    """A type of JSON, or a media type, or the types of a stream's events by their names."""
    reply_headers: tuple[str, ...] = ()
    status: int = 200
    allow_head: bool = False
    note: str = ""
    """More than the summary says, in Markdown. A link starts at docs/."""
    operation_id: str = ""
    """By default MODULE_HANDLER. Generated clients call it, so after a rename give the old one."""
    handler: Callable[[web.Request], Awaitable[Any]] = field(init=False)

    def __call__(self, handler: Callable[[web.Request], Awaitable[Any]]) -> Self:
        self.handler = handler
        module, returned = handler.__module__.rpartition(".")[2], handler.__annotations__["return"]
        self.operation_id = self.operation_id or f"{module}_{handler.__name__}"
        if self.reply is None and returned not in (web.Response, web.StreamResponse):
            self.reply = returned
        return self

    async def serve(self, request: web.Request) -> web.StreamResponse:
        if (user := caller(request)) != ADMIN:
            await self.access(request, user)
        reply = await self.handler(request)
        if isinstance(reply, dict):
            if "items" in reply and isinstance(reply["items"], Iterator):
                return await send_listing(request, reply)
        elif isinstance(reply, web.StreamResponse):
            return reply
        return web.json_response(reply)


ROUTES = web.AppKey("routes", dict[Handler, Route])
"""The declaration behind each of the router's handlers."""


def add_routes(app: web.Application, modules: Iterable[ModuleType]) -> None:
    """Adds each `Route` of these modules. A handler added in any other way checks no access."""
    declared = app.setdefault(ROUTES, {})
    for route in (v for module in modules for v in vars(module).values() if isinstance(v, Route)):
        declared[route.serve] = route
        for path in [route.path] if isinstance(route.path, str) else route.path:
            if route.allow_head:
                app.router.add_route("HEAD", path, route.serve)
            app.router.add_route(route.method, path, route.serve)
