"""The routes that compare the stored state with the clouds and the nodes."""

import asyncio
import json
from collections.abc import Sequence
from typing import NotRequired

from aiohttp import web
from typing_extensions import TypedDict

from dispatcher.api.core import PARTS, Parts
from dispatcher.api.routing import Route
from dispatcher.model.errors import StorageError
from dispatcher.worker import audit

KEEP_ALIVE_S = 5.0


class DifferenceJson(TypedDict):
    kind: audit.Kind
    cloud: str
    instance: str | None
    container: str | None
    attempt: str | None
    detail: str


class FindingsJson(TypedDict):
    """Has errors if the check failed after its reply had begun."""

    ok: bool
    items: list[DifferenceJson]
    errors: NotRequired[Sequence[str]]


@Route("GET", "/api/v1/check", reply=FindingsJson)
async def check(request: web.Request) -> web.StreamResponse:
    """Compare the stored state with the clouds and the nodes.

    See [`check`](operations.md#check).
    """
    return await _answer(request, fix=False)


@Route("POST", "/api/v1/check/fix", reply=FindingsJson)
async def fix(request: web.Request) -> web.StreamResponse:
    """Reconcile them, and report what still differs."""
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


async def _findings(parts: Parts, fix: bool) -> FindingsJson:
    if damage := await parts.queue.reader.history.damage():
        # A damaged database cannot be trusted, so nothing is compared with it or fixed.
        found = [audit.Difference(audit.Kind.DATABASE_DAMAGED, cloud="", detail=damage)]
    else:
        if fix:
            await audit.reconcile(parts.pool)
        found = await audit.differences(parts.queue.unfinished, parts.pool)
    return {"ok": not found, "items": list(map(_reply, found))}


def _reply(found: audit.Difference) -> DifferenceJson:
    return {
        "kind": found.kind,
        "cloud": found.cloud,
        "instance": found.instance,
        "container": found.container,
        "attempt": found.attempt,
        "detail": found.detail,
    }
