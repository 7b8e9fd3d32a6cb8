"""The environments and their warm pools: a route, and metrics."""

from collections.abc import Iterator

from aiohttp import web

from dispatcher.api.core import CORE, Core
from dispatcher.api.replies import Json, vcpus
from dispatcher.model.stats import Family
from dispatcher.scheduler.scheduler import Scheduler

routes = web.RouteTableDef()


@routes.get("/api/v1/environments")
async def list_environments(request: web.Request) -> web.Response:
    core = request.app[CORE]
    names = sorted(core.config().dispatch.environments)
    return web.json_response({"items": [_reply(name, core) for name in names]})


def _reply(name: str, core: Core) -> Json:
    scheduler, settings = core.scheduler, core.config().dispatch.environments[name]
    pool = scheduler.warmth.pools.get(name)
    return {
        "name": name,
        "vcpus": vcpus(settings.resources.centi_cpus),
        "ram": settings.ram_bytes,
        "image": settings.image,
        "network": settings.network,
        "ports": settings.ports,
        "inactivity_timeout": settings.inactivity_s,
        "warm": settings.warm,
        "min_ready": settings.min_ready,
        "pinned_image": pool.image.pinned if pool and pool.image else None,
        "ready": pool.ready if pool else 0,
        "coming": pool.coming if pool else 0,
        "healthy": not (pool and scheduler.warmth.problem(pool)),
        "shortfall": pool.shortfall if pool else None,
    }


def families(scheduler: Scheduler) -> Iterator[Family]:
    if not (pools := scheduler.warmth.pools):
        return
    for name, text, values in (
        ("wanted", "Warm, as the config has it.", [p.settings.warm for p in pools.values()]),
        ("ready", "Warm slots that are free now.", [p.ready for p in pools.values()]),
        ("coming", "Warm slots that await a boot or a pull.", [p.coming for p in pools.values()]),
    ):
        by_pool: dict[tuple[str, ...], float] = {
            (pool,): value for pool, value in zip(pools, values, strict=True)
        }
        yield Family(f"crunch_dispatch_warm_slots_{name}", "gauge", text, ("environment",), by_pool)
