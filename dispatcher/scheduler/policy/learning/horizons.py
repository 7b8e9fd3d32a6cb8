"""When each worker is expected to be empty. Work that ends by then costs nothing there."""

from dispatcher.scheduler.policy.learning.runtimes import Family, Runtimes


class Horizons:
    def __init__(self, runtimes: Runtimes) -> None:
        self._runtimes = runtimes
        self._running: dict[str, dict[str, tuple[Family, float]]] = {}
        self._known: dict[str, tuple[float, float]] = {}
        """By worker: when it will be empty, and until when that guess will do."""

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

    def left_s(self, worker: str, now: float) -> float:
        if worker not in self._running:
            return 0.0
        empty_at, fresh_until = self._known.get(worker, (now, now - 1))
        if now > fresh_until:
            oldest: dict[Family, float] = {}
            newest: dict[Family, float] = {}
            for family, started_at in self._running[worker].values():
                oldest.setdefault(family, started_at)
                newest[family] = started_at
            empty_at = now
            for family in newest:
                if estimate := self._runtimes.estimate(family, now):
                    ages = (now - oldest[family], now - newest[family])
                    empty_at = max(empty_at, now + max(map(estimate.left_s, ages)))
            self._known[worker] = empty_at, now + (now - max(newest.values())) / 10
        return max(0.0, empty_at - now)
