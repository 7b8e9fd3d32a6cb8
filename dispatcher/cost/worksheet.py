"""A report's working figures, in a temporary file, since there may be millions of them."""

import heapq
import itertools
import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dispatcher.config.schema import Config
from dispatcher.cost import billing, grouping, sizing
from dispatcher.cost.billing import Charge, Overhead, Stay, Window
from dispatcher.model.container import Container
from dispatcher.model.instance import InstanceRecord
from dispatcher.model.resources import Resources

ADVICE_MAX = 20

# Users' text is kept as JSON, which can hold any. Amounts are padded text, which cannot overflow.
_SCHEMA = """
CREATE TABLE stays (vm TEXT, start REAL, stop REAL, share REAL, key, name, request, opens);
CREATE INDEX stays_by_vm ON stays (vm, start);
CREATE TABLE uses (name TEXT PRIMARY KEY, ram, vcpus, ram_measures, cpu_measures);
CREATE TABLE spendings (name TEXT, request TEXT, amount TEXT, PRIMARY KEY (name, request));
CREATE TABLE items (key TEXT PRIMARY KEY, name TEXT, attempts INTEGER, amount TEXT);
"""
_ADD_USE = """INSERT INTO uses VALUES (?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET
    ram = max(ram, excluded.ram), vcpus = max(vcpus, excluded.vcpus),
    ram_measures = ram_measures + excluded.ram_measures,
    cpu_measures = cpu_measures + excluded.cpu_measures"""
_ADD_SPENDING = """INSERT INTO spendings VALUES (?, ?, ?) ON CONFLICT (name, request)
    DO UPDATE SET amount = plus(amount, excluded.amount)"""
_ADD_ITEM = """INSERT INTO items VALUES (?, ?, ?, ?) ON CONFLICT (key)
    DO UPDATE SET attempts = attempts + excluded.attempts, amount = plus(amount, excluded.amount)"""
_STAYS = """SELECT start, stop, share, key, name, request, opens FROM stays
    WHERE vm = ? AND stop > ? ORDER BY start"""


class Item(NamedTuple):
    key: str | None
    name: str
    """Of one of its containers."""
    attempts: int
    amount: int


class _Payer(NamedTuple):
    key: str
    name: str
    request: str
    """Empty for a container that the report leaves out."""
    opens: bool
    """An attempt that was resized has several stays, and counts once."""


class Worksheet:
    """Add all containers, then work through all VMs, then read. One thread must make every call."""

    def __init__(self, by: str, owner: str | None = None) -> None:
        """With an `owner`, the bill is what that one's containers cost, and nothing else."""
        self._owner = owner
        self.bill = 0
        self.containers = 0
        self.overheads: defaultdict[str, Counter[Overhead]] = defaultdict(Counter)
        """By date."""
        self._by_day = by == grouping.DAY
        self._key_of = grouping.key_function(by)
        self._file = sqlite3.connect("")
        self._file.create_function("plus", 2, lambda a, b: _padded(int(a) + int(b)))
        self._file.executescript(_SCHEMA)

    def close(self) -> None:
        self._file.close()

    def add_containers(self, containers: Iterable[Container], window: Window) -> None:
        stays, uses = [], []
        for container in containers:
            spec = container.spec
            key, name = json.dumps(self._key_of(container)), json.dumps(spec.name)
            # Others' stays are still needed, as they may scale down the owner's share of a VM.
            counts = self._owner in (None, container.owner)
            for attempt in container.attempts:
                start = attempt.locked_at
                stop = math.inf if attempt.finished_at is None else attempt.finished_at
                if stop > window.since and start < window.until:
                    asked = spec.resources._replace(ram_bytes=attempt.ram_bytes)
                    request = json.dumps([asked, spec.preemptible]) if counts else ""
                    vm = json.dumps([attempt.cloud, attempt.instance])
                    spans = (s for s in attempt.spans() if s.end > window.since)
                    stays += [(vm, *s[:3], key, name, request, not n) for n, s in enumerate(spans)]
                    if spec.name and counts:
                        uses.append((name, *sizing.use_of(attempt)))
        self._file.executemany("INSERT INTO stays VALUES (?, ?, ?, ?, ?, ?, ?, ?)", stays)
        self._file.executemany(_ADD_USE, uses)

    def work_through(self, vms: Iterable[InstanceRecord], window: Window) -> Iterator[None]:
        """Yields after each small step, as one VM may have had most of the containers."""
        for vm in vms:
            if self._owner is None:
                self.bill += billing.bill(vm, window)
            found = self._file.execute(
                _STAYS, (json.dumps([vm.cloud, vm.instance_id]), vm.created_at)
            )
            stays = (Stay(row[0], row[1], row[2], _Payer(*row[3:])) for row in found)
            for charge in billing.charges(vm, stays, window):
                self._book(charge)
                yield

    def items(self) -> Iterator[Item]:
        order = "key" if self._by_day else "amount DESC, key"
        found = self._file.execute(f"SELECT * FROM items ORDER BY {order}")
        for key, name, attempts, amount in found:
            yield Item(json.loads(key), json.loads(name), attempts, int(amount))

    def advice(self, config: Config) -> list[sizing.Advice]:
        found = self._file.execute(
            "SELECT * FROM uses JOIN spendings USING (name)"
            " WHERE ram_measures OR cpu_measures ORDER BY name"
        )
        every = (
            sizing.advise(json.loads(name), sizing.Use(*use), map(_spending, rows), config)
            for (name, *use), rows in itertools.groupby(found, lambda row: row[:5])
        )
        return heapq.nlargest(ADVICE_MAX, filter(None, every), lambda advice: advice.saving)

    def _book(self, charge: Charge[_Payer]) -> None:
        payer, date = charge.payer, grouping.date_of(charge.day)
        if self._owner is not None:
            if isinstance(payer, Overhead) or not payer.request:
                return
            self.bill += charge.amount
        if isinstance(payer, Overhead):
            self.overheads[date][payer] += charge.amount
            if self._by_day:
                self._file.execute(_ADD_ITEM, (json.dumps(date), '""', 0, _padded(0)))
            return
        self.containers += charge.amount
        key, amount = json.dumps(date) if self._by_day else payer.key, _padded(charge.amount)
        self._file.execute(_ADD_ITEM, (key, payer.name, int(charge.first and payer.opens), amount))
        self._file.execute(_ADD_SPENDING, (payer.name, payer.request, amount))


def _padded(amount: int) -> str:
    return f"{amount:032}"


def _spending(row: tuple[str, ...]) -> sizing.Spending:
    resources, preemptible = json.loads(row[-2])
    return sizing.Spending(Resources(*resources), preemptible, int(row[-1]))
