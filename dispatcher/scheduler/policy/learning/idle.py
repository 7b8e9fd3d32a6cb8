"""How long to keep an empty instance, from how soon its type was wanted again lately."""

import math
from collections import defaultdict, deque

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
        """The idle time that would have cost least, if buying anew costs `miss_s` of rent."""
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
