"""Finds requests that far exceed measured use, and prices the smaller request."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from dispatcher.config.schema import Config
from dispatcher.model.container import Attempt, Outcome, Spec
from dispatcher.model.resources import CENTI, Resources
from dispatcher.scheduler.policy.fit import eligible_types, shape_of

HEADROOM = 1.25
FAR = 2
"""A request is worth changing if it is at least this many times the suggestion."""
RAM_STEP_BYTES = 64 * 2**20
SHORTEST_RUN_S = 10.0
"""Some engines sample their use, and so miss the peak of a short run."""


class Use(NamedTuple):
    """The most that any attempt used, and the number of sound measures behind each figure."""

    ram_bytes: int = 0
    vcpus: float = 0.0
    ram_measures: int = 0
    cpu_measures: int = 0


class RequestCost(NamedTuple):
    request: Resources
    preemptible: bool
    amount: int


class Advice(NamedTuple):
    name: str
    use: Use
    request: Resources
    """The costliest of the name's requests that should change."""
    suggestion: Resources
    amount: int
    saving: int


def use_of(attempt: Attempt) -> Use:
    """Any attempt may raise a peak, but only one that did all its work counts as a measure."""
    result = attempt.result
    if result is None:
        return Use()
    long_enough = (result.runtime_s or 0) >= SHORTEST_RUN_S
    sound = long_enough and result.outcome is Outcome.EXITED and result.exit_code == 0
    exhausted = attempt.ram_bytes if result.outcome is Outcome.OOM else 0
    return Use(
        max(result.peak_ram_bytes or 0, exhausted),
        (result.cpu_s or 0) / result.runtime_s if long_enough and result.runtime_s else 0.0,
        int(sound and result.peak_ram_bytes is not None),
        int(sound and result.cpu_s is not None),
    )


def suggest(request: Resources, use: Use) -> Resources:
    ram_bytes = max(1, math.ceil(use.ram_bytes * HEADROOM / RAM_STEP_BYTES)) * RAM_STEP_BYTES
    centi_cpus = max(1, math.ceil(use.vcpus * HEADROOM)) * CENTI
    if use.ram_measures and ram_bytes * FAR <= request.ram_bytes:
        request = request._replace(ram_bytes=ram_bytes)
    if use.cpu_measures and centi_cpus * FAR <= request.centi_cpus:
        request = request._replace(centi_cpus=centi_cpus)
    return request


def advise(name: str, use: Use, spendings: Iterable[RequestCost], config: Config) -> Advice | None:
    costliest: RequestCost | None = None
    total = saving = 0
    for spending in spendings:
        request, preemptible, amount = spending
        total += amount
        if (suggestion := suggest(request, use)) == request:
            continue
        before, after = (_rate(each, preemptible, config) for each in (request, suggestion))
        if before:
            saving += round(amount * max(0.0, 1 - after / before))
        if costliest is None or amount > costliest.amount:
            costliest = spending
    if costliest is None:
        return None
    return Advice(name, use, costliest.request, suggest(costliest.request, use), total, saving)


def _rate(request: Resources, preemptible: bool, config: Config) -> float:
    """An hour of one copy, on the type where a full VM of copies is cheapest."""
    spec = Spec((), request, preemptible=preemptible)
    shape = shape_of(spec, config.containers.reserve_extra_ram_bytes)
    types = [kind for kind in config.types.values() if kind.price or not kind.owned]
    factor = config.containers.maximum_price_factor
    fitting = eligible_types(shape, types, factor) or eligible_types(
        shape._replace(preemptible=False), types, factor
    )
    return min((kind.price / shape.need.copies_in(kind.size) for kind in fitting), default=0.0)
