"""What the past says of when a worker empties, how long to keep it idle, and preemptions."""

import math
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.runtimes import Family, Runtimes


class Horizon(NamedTuple):
    """When a worker is expected to be empty."""

    left_s: float = 0.0
    support: float = 0.0
    """Higher where more containers, and more regular ones, should last about so long."""


class BusyTimes:
    def __init__(self, runtimes: Runtimes) -> None:
        self._runtimes = runtimes
        self._running: dict[str, dict[str, tuple[Family, float]]] = {}
        self._known: dict[str, tuple[float, float, float]] = {}
        """By worker: when it will be empty, with what support, and until when that will do."""

    def started(self, worker: str, attempt_id: str, family: Family, at: float) -> None:
        self._runtimes.started(family, attempt_id, at)
        self._running.setdefault(worker, {})[attempt_id] = family, at
        self._known.pop(worker, None)

    def stopped(self, worker: str, attempt_id: str, now: float, ran_its_course: bool) -> None:
        running = self._running.get(worker, {})
        if attempt_id not in running:
            return
        family, started_at = running.pop(attempt_id)
        if not running:
            del self._running[worker]
        self._known.pop(worker, None)
        self._runtimes.stopped(family, attempt_id)
        if ran_its_course:
            self._runtimes.learn(family, now - started_at)

    def horizon(self, worker: str, now: float) -> Horizon:
        if worker not in self._running:
            return Horizon()
        empty_at, support, fresh_until = self._known.get(worker, (now, 0.0, now - 1))
        if now > fresh_until:
            oldest: dict[Family, float] = {}
            newest: dict[Family, float] = {}
            for family, started_at in self._running[worker].values():
                oldest.setdefault(family, started_at)
                newest[family] = started_at
            counts = Counter(family for family, _ in self._running[worker].values())
            longest_s = total_s = 0.0
            for family in newest:
                if estimate := self._runtimes.estimate(family, now):
                    ages = (now - oldest[family], now - newest[family])
                    left_s = max(map(estimate.left_s, ages))
                    longest_s = max(longest_s, left_s)
                    total_s += left_s * counts[family] / estimate.spread
            empty_at, support = now + longest_s, total_s / (longest_s or 1)
            self._known[worker] = empty_at, support, now + (now - max(newest.values())) / 10
        return Horizon(max(0.0, empty_at - now), support)


SHARING_PAYS = 0.9
SHARING_FAILS = 0.97
"""What the busy workers have cost, as a share of what their containers would have cost alone."""
SHARING_MEMORY_S = 90 * 86400


class SharingRecord:
    """Compares what busy workers cost with what an instance for each container would have."""

    def __init__(self) -> None:
        self._alone_prices: dict[str, dict[str, float]] = {}
        """By worker, and then by attempt."""
        self._prices: dict[str, float] = {}
        self._price = self._alone_price = 0.0
        self._cost = self._alone_cost = 0.0
        self._counted_to = 0.0

    @property
    def doubt(self) -> float:
        """From 0, while sharing clearly pays, to 1, until it has been seen to."""
        ratio = self._cost / self._alone_cost if self._alone_cost > 0 else 1.0
        return min(1.0, max(0.0, (ratio - SHARING_PAYS) / (SHARING_FAILS - SHARING_PAYS)))

    def started(
        self, worker: str, price: float, attempt_id: str, alone_price: float, now: float
    ) -> None:
        self._count(now)
        if worker not in self._alone_prices:
            self._prices[worker] = price
            self._price += price
        self._alone_prices.setdefault(worker, {})[attempt_id] = alone_price
        self._alone_price += alone_price

    def stopped(self, worker: str, attempt_id: str, now: float) -> None:
        if attempt_id not in self._alone_prices.get(worker, ()):
            return
        self._count(now)
        self._alone_price -= self._alone_prices[worker].pop(attempt_id)
        if not self._alone_prices[worker]:
            del self._alone_prices[worker]
            self._price -= self._prices.pop(worker)

    def _count(self, now: float) -> None:
        if self._alone_prices:
            passed_s = now - self._counted_to
            kept = math.exp(-passed_s / SHARING_MEMORY_S)
            self._cost = self._cost * kept + self._price * passed_s
            self._alone_cost = self._alone_cost * kept + self._alone_price * passed_s
        self._counted_to = now


REMEMBERED = 32
LEAST_EVIDENCE = 4


class IdleTimes:
    def __init__(self) -> None:
        self._emptied_at: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=1000))
        self._gaps_s: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED))

    def emptied(self, type_name: str, now: float) -> None:
        self._emptied_at[type_name].append(now)

    def wanted(self, type_name: str, now: float) -> None:
        """An empty instance was used again, or a new one was bought."""
        if emptied_at := self._emptied_at[type_name]:
            self._gaps_s[type_name].append(now - emptied_at.pop())

    def best_s(self, type_name: str, now: float, miss_s: float) -> float:
        """The idle time that would have cost least, if a new instance costs `miss_s` of idling."""
        emptied_at, gaps_s = self._emptied_at[type_name], self._gaps_s[type_name]
        while emptied_at and now - emptied_at[0] > miss_s:
            emptied_at.popleft()
            gaps_s.append(math.inf)
        if len(gaps_s) < LEAST_EVIDENCE:
            return 0.0
        # Those that stand empty now are first in line, and count as misses until they are wanted.
        gaps = [*sorted(gaps_s), *[math.inf] * max(0, len(emptied_at) - 1)]
        best_s, least_cost_s, paid_s = 0.0, len(gaps) * miss_s, 0.0
        for served, gap_s in enumerate(gaps, 1):
            if gap_s > miss_s:
                break
            paid_s += gap_s
            cost_s = paid_s + (len(gaps) - served) * (gap_s + miss_s)
            if cost_s < least_cost_s:
                best_s, least_cost_s = gap_s, cost_s
        return best_s


USUAL_LIFE_S = 20 * 3600
"""Before we know better, a spot instance is taken back after this long, on average."""
CROWDING = 0.15
"""The surcharge on a type that all our spot instances have: they would all go together."""


class SpotRisk:
    def __init__(self) -> None:
        self._lived_s: defaultdict[str, float] = defaultdict(float)
        self._taken: Counter[str] = Counter()
        self.held: Counter[str] = Counter()
        """Our spot instances, by type."""

    def ended(self, kind: InstanceType, life_s: float, taken: bool) -> None:
        self._lived_s[kind.name] += life_s
        self._taken[kind.name] += taken

    def price(self, kind: InstanceType, at_risk_s: float) -> float:
        """For each hour of finished work, when a preemption undoes a stretch of this length."""
        if not kind.preemptible:
            return kind.price
        life_s = (USUAL_LIFE_S + self._lived_s[kind.name]) / (1 + self._taken[kind.name])
        exposure = min(max(at_risk_s / life_s, 1e-9), 50)
        share = self.held[kind.name] / (self.held.total() + 1)
        return kind.price * math.expm1(exposure) / exposure * (1 + CROWDING * share)
