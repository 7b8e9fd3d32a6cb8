"""Running figures that the metrics route reads."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(slots=True)
class Samples:
    """A count and a sum of all values, and the latest ones for quantiles."""

    count: int = 0
    total: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=1024))

    def observe(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.recent.append(value)


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    kind: Literal["gauge", "counter", "summary"]
    help: str
    labels: tuple[str, ...]
    values: Mapping[tuple[str, ...], float | Samples]
    """By the labels' values."""

    def series(self) -> Iterator[tuple[dict[str, str], float | Samples]]:
        for key, value in self.values.items():
            yield dict(zip(self.labels, key, strict=True)), value


@dataclass(slots=True)
class PoolStats:
    boot_outcomes: Counter[str] = field(default_factory=Counter)
    disappeared_by_state: Counter[str] = field(default_factory=Counter)
    driver_operations: Counter[tuple[str, bool]] = field(default_factory=Counter)
    """By operation (Create, List, Destroy, SetTags) and whether it failed."""
    time_to_ssh_s: Samples = field(default_factory=Samples)
    time_to_ready_s: Samples = field(default_factory=Samples)
    time_to_disappear_s: Samples = field(default_factory=Samples)
    probe_s_by_outcome: defaultdict[str, Samples] = field(
        default_factory=lambda: defaultdict(Samples)
    )
