"""The environments and their warm pools: a route, and metrics."""

from collections.abc import Iterator, Sequence

from aiohttp import web
from typing_extensions import TypedDict

from dispatcher.api.core import CORE, Core
from dispatcher.api.replies import vcpus
from dispatcher.api.routing import Route, any_user
from dispatcher.model.stats import Family
from dispatcher.scheduler.view import SchedulerView


class EnvironmentJson(TypedDict):
    name: str
    vcpus: float
    ram: int
    image: str | None
    network: str | None
    ports: Sequence[str]
    inactivity_timeout: float | None
    warm: int
    min_ready: float
    pinned_image: str | None
    ready: int
    coming: int
    healthy: bool
    shortfall: str | None


class EnvironmentsJson(TypedDict):
    items: list[EnvironmentJson]


@Route("GET", "/api/v1/environments", access=any_user, allow_head=True)
async def list_environments(request: web.Request) -> EnvironmentsJson:
    """List environments, and how warm each is. See [the fields](environments.md#seeing-it)."""
    core = request.app[CORE]
    names = sorted(core.config().dispatch.environments)
    return {"items": [_reply(name, core) for name in names]}


def _reply(name: str, core: Core) -> EnvironmentJson:
    scheduler, settings = core.scheduler, core.config().dispatch.environments[name]
    pool = scheduler.warm_pools.get(name)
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
        "healthy": not (pool and scheduler.warm_pool_problem(pool)),
        "shortfall": pool.shortfall if pool else None,
    }


def families(scheduler: SchedulerView) -> Iterator[Family]:
    if not (pools := scheduler.warm_pools):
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
