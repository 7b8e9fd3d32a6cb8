"""The routes that compare the stored state with the clouds and the nodes."""

import asyncio
import json
from dataclasses import asdict

from aiohttp import web

from dispatcher.api.core import PARTS, Parts
from dispatcher.model.errors import StorageError
from dispatcher.scheduler import audit

KEEP_ALIVE_S = 5.0

routes = web.RouteTableDef()


@routes.get("/api/v1/check", allow_head=False)
async def check(request: web.Request) -> web.StreamResponse:
    return await _answer(request, fix=False)


@routes.post("/api/v1/check/fix")
async def fix(request: web.Request) -> web.StreamResponse:
    return await _answer(request, fix=True)


async def _answer(request: web.Request, fix: bool) -> web.StreamResponse:
    """A silent cloud can take minutes, so a slow answer begins with spaces to keep its client."""
    work = asyncio.create_task(_findings(request.app[PARTS], fix))
    try:
        if (await asyncio.wait([work], timeout=KEEP_ALIVE_S))[0]:
            return web.json_response(work.result())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        while not work.done():
            await response.write(b" ")
            await asyncio.wait([work], timeout=KEEP_ALIVE_S)
        try:
            body = work.result()
        except StorageError as error:
            body = {"ok": False, "items": [], "errors": error.problems}
        await response.write_eof(json.dumps(body).encode())
        return response
    finally:
        work.cancel()


async def _findings(parts: Parts, fix: bool) -> dict[str, object]:
    if damage := await parts.queue.reader.history.damage():
        # Nothing is mended by, or compared with, a record that cannot be trusted.
        found = [audit.Difference(audit.Kind.DATABASE_DAMAGED, cloud="", detail=damage)]
    else:
        if fix:
            await audit.reconcile(parts.pool)
        found = await audit.differences(parts.queue, parts.pool)
    return {"ok": not found, "items": [asdict(difference) for difference in found]}
