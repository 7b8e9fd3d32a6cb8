"""The five ways to share copies out among workers. None depends on the order of its input."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dispatcher.model.errors import Conflict
from dispatcher.model.plan import Ask, Strategy
from dispatcher.model.resources import Resources


class Host(NamedTuple):
    name: str
    capacity: int
    """How many more copies fit."""
    present: int
    """Copies that run there, or are about to."""
    used: Resources
    size: Resources


class DoesNotFit(Conflict):
    def __init__(self, ask: Ask, would_fit: int, why: str = "") -> None:
        where = ""
        if ask.strategy.per_worker:
            where = f" on each of {ask.node_limit or 'the'} workers with room"
        elif ask.strategy is Strategy.AUTO and ask.node_limit:
            where = f", at most {ask.node_limit} to a worker"
        super().__init__(
            f"the {ask.strategy} plan cannot be met whole, so nothing is reserved: it asks for "
            f"{ask.copies}{where}, and {would_fit} would fit" + (f"; {why}" if why else "")
        )
        self.would_fit = would_fit


def share_out(ask: Ask, hosts: Sequence[Host], need: Resources) -> Counter[str]:
    """The copies to add to each host, or a Conflict."""
    if ask.strategy.per_worker:
        return _each(ask, hosts) if ask.strategy is Strategy.EACH else _fill(ask, hosts)
    if (total := sum(takes(ask, host.capacity, host.present) for host in hosts)) < ask.copies:
        raise DoesNotFit(ask, total)
    if ask.strategy is Strategy.AUTO:
        return _one_by_one(ask, hosts, lambda h, added: (h.present + added, added - h.capacity))
    if ask.strategy is Strategy.GLOBAL:
        return _one_by_one(
            ask, hosts, lambda h, added: (h.used.plus(need, added + 1).share_of(h.size),)
        )
    return _drained(ask.copies, hosts)


def takes(ask: Ask, capacity: int, present: int = 0) -> int:
    """How many the strategy could add to one host."""
    if ask.strategy is Strategy.AUTO and ask.node_limit:
        return max(0, min(capacity, ask.node_limit - present))
    return capacity


def _one_by_one(
    ask: Ask, hosts: Sequence[Host], rank: Callable[[Host, int], tuple[float, ...]]
) -> Counter[str]:
    added: Counter[str] = Counter()
    heap = sorted((rank(h, 0), h) for h in hosts if takes(ask, h.capacity, h.present))
    for _ in range(ask.copies):
        _, host = heapq.heappop(heap)
        added[host.name] += 1
        if added[host.name] < takes(ask, host.capacity, host.present):
            heapq.heappush(heap, (rank(host, added[host.name]), host))
    return added


def _drained(copies: int, hosts: Sequence[Host]) -> Counter[str]:
    added: Counter[str] = Counter()
    for host in sorted(hosts, key=lambda h: (h.capacity, -h.used.share_of(h.size), h.name)):
        added[host.name] = min(copies, host.capacity)
        copies -= added[host.name]
    return +added


def _each(ask: Ask, hosts: Sequence[Host]) -> Counter[str]:
    roomy = sorted((h for h in hosts if h.capacity), key=lambda h: (-h.capacity, h.name))
    workers = _how_many(ask, [host.capacity for host in roomy])
    return Counter({host.name: ask.copies for host in roomy[:workers]})


def _fill(ask: Ask, hosts: Sequence[Host]) -> Counter[str]:
    if not ask.node_limit:
        # A fleet that is full of these very copies is filled, and not short of room.
        hosts = [h for h in hosts if h.capacity] or [h for h in hosts if h.present]
    workers = _how_many(ask, [host.present + host.capacity for host in hosts])
    able = (host for host in hosts if host.present + host.capacity >= ask.copies)
    chosen = sorted(able, key=lambda h: (-h.present, -h.capacity, h.name))[:workers]
    if added := +Counter({host.name: ask.copies - host.present for host in chosen}):
        return added
    raise Conflict(f"already filled: {workers} of the workers have {ask.copies} or more each")


def _how_many(ask: Ask, reach: list[int]) -> int:
    """The number of hosts to use, provided that so many can reach the number asked for."""
    workers = ask.node_limit or len(reach)
    most = sorted(reach)[-workers] if 0 < workers <= len(reach) else 0
    if most < ask.copies:
        able = sum(copies >= ask.copies for copies in reach)
        why = f"{able} of the workers could have {ask.copies}, and this strategy buys none"
        raise DoesNotFit(ask, most, why)
    return workers
