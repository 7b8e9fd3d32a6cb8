"""The native route for workers."""

from aiohttp import web

from dispatcher.api.core import CORE
from dispatcher.api.replies import instance_reply
from dispatcher.api.streams import send_items

routes = web.RouteTableDef()


@routes.get("/api/v1/instances", allow_head=False)
async def list_instances(request: web.Request) -> web.StreamResponse:
    views = sorted(request.app[CORE].pool.views(), key=lambda view: view.created_at)
    return await send_items(request, map(instance_reply, views))
