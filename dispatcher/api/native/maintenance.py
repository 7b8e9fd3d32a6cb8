"""The routes that pause, drain and resume the whole dispatcher."""

import asyncio

from aiohttp import web
from typing_extensions import TypedDict

from dispatcher.api.actions import DETAILS
from dispatcher.api.core import CORE, Core
from dispatcher.api.intake import fields, requests
from dispatcher.api.replies import Timestamp, timestamp
from dispatcher.api.routing import Route
from dispatcher.model.instance import Intent
from dispatcher.model.maintenance import Mode
from dispatcher.worker.states import SHUTDOWN, UNKNOWN


class ModeChange(requests.Request):
    mode: Mode
    reason: fields.Text = ""


class MaintenanceJson(TypedDict):
    mode: Mode
    reason: str
    since: Timestamp | None
    containers: int
    instances: int
    held: int
    empty: bool


@Route("GET", "/api/v1/maintenance", allow_head=True)
async def show(request: web.Request) -> MaintenanceJson:
    """Say whether it is paused, and empty. See [the fields](maintenance.md#over-http)."""
    return reply(request.app[CORE])


@Route("PUT", "/api/v1/maintenance")
async def change(request: web.Request, body: ModeChange) -> MaintenanceJson:
    """Pause, drain or resume it all."""
    core = request.app[CORE]
    request[DETAILS] = {"mode": body.mode.value, "reason": body.reason[:200]}
    # What is stored must take effect, even if the client hangs up.
    await asyncio.shield(core.set_mode(body.mode, body.reason))
    return reply(core)


def reply(core: Core) -> MaintenanceJson:
    maintenance, workers = core.scheduler.maintenance, list(core.pool.workers())
    containers = sum(len(worker.runs) for worker in workers)
    bought = [worker for worker in workers if not worker.record.owned]
    held = [w for w in bought if w.record.intent is Intent.HOLD and w.state is not SHUTDOWN]
    # Just after a start, there may be work and instances that we have yet to hear of.
    unsure = (
        core.scheduler.has_orphans()
        or any(worker.state is UNKNOWN and worker not in held for worker in bought)
        or bool(core.pool.unlisted_clouds())
    )
    leaving = maintenance.mode is Mode.DRAINING and len(bought) > len(held)
    return {
        "mode": maintenance.mode,
        "reason": maintenance.reason,
        "since": timestamp(maintenance.since),
        "containers": containers,
        "instances": len(bought),
        "held": len(held),
        "empty": not (containers or unsure or leaving),
    }
