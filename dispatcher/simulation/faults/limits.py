"""Holds the dispatcher to its limits on money and on users, by what the cloud really has."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from dispatcher.config.schema import Config
from dispatcher.config.sections.users import UserSettings
from dispatcher.cost.budgets import LEAST_GAP_S
from dispatcher.drivers.protocol import Order
from dispatcher.model.resources import CENTI
from dispatcher.simulation.faults.disk import Disk
from dispatcher.simulation.faults.scenario import (
    MONTH_ENDS_AT_S,
    OWNERS,
    TIME_OF_DAY_AT_0,
    with_spending_limits,
)
from dispatcher.simulation.ground_truth import CommandRun, GroundTruth
from dispatcher.simulation.link import now
from dispatcher.simulation.machine import Machine


class SpendingChecker:
    """Checks `MaxPricePerHour` at each create call, and `MonthlyBudget` at each start.

    It counts the machines that really exist, except those that the cloud has hidden from the
    dispatcher, and the time for which commands really ran.
    """

    def __init__(
        self, config: Config, machines: dict[str, Machine], truth: GroundTruth, disk: Disk
    ) -> None:
        self.denied: set[str] = set()
        """Live machines of which the cloud has said, when asked by id, that it has none."""
        self._config = config
        self._cap = config.dispatch.max_price_per_hour
        self._machines = machines
        self._truth = truth
        self._disk = disk
        self._ordered_at: dict[str, float] = {}
        self._pending: dict[str, Order] = {}
        self._runs: dict[str, list[CommandRun]] = {}
        self._lifted_at = math.inf

    def lift_budgets(self, config: Config) -> Config:
        self._lifted_at = now()
        return with_spending_limits(config, self._cap, dict.fromkeys(OWNERS))

    @contextmanager
    def creating(self, order: Order) -> Iterator[None]:
        self._ordered_at[order.token], self._pending[order.token] = now(), order
        self.check_price()
        try:
            yield
        finally:
            del self._pending[order.token]

    def check_price(self) -> None:
        """Only a create call, and its arrival, can raise it."""
        if not self._cap:
            return
        machines, made = self._machines.values(), {m.order.token for m in self._machines.values()}
        live = [m for m in machines if m.terminated_at is None and not self._was_hidden(m)]
        pending = [order for token, order in self._pending.items() if token not in made]
        price = sum(order.instance_type.price for order in (*pending, *(m.order for m in live)))
        self._truth.require(
            round(price, 9) <= self._cap,
            f"the fleet costs {price:g}, above MaxPricePerHour ({self._cap:g}): "
            f"{[machine.id for machine in live]} and {len(pending)} on order",
        )

    def _was_hidden(self, machine: Machine) -> bool:
        """The cloud gave cause to think that there is no such machine."""
        order = machine.order
        hidden_s = machine.created_at + machine.listing_lag_s - self._ordered_at[order.token]
        if order.settings and hidden_s >= order.settings.timeout_booting_s:
            record = self._disk.instance(order.token)
            # One that was given up, and found later, has lost the reason for its purchase.
            if not (record and record.instance_id and record.reason):
                return True
        return machine.id in self.denied

    def run_started(self, run: CommandRun) -> None:
        """A start may be long on its way, so it is judged as of its placement."""
        container = self._disk.stored(run.job.container_uuid)
        if not (container and container.open_attempt):
            return
        user, placed_at = container.owner, container.open_attempt.locked_at - TIME_OF_DAY_AT_0
        settings, runs = self._config.dispatch.users.get(user), self._runs.setdefault(user, [])
        if settings and settings.monthly_budget is not None and placed_at < self._lifted_at:
            since = MONTH_ENDS_AT_S if placed_at >= MONTH_ENDS_AT_S else 0.0
            spent = sum(self._cost(old, since, placed_at - LEAST_GAP_S) for old in runs)
            self._truth.require(
                spent < settings.monthly_budget,
                f"{container.uuid} was placed when {user} had spent {spent:g} "
                f"of their MonthlyBudget ({settings.monthly_budget:g})",
            )
        runs.append(run)

    def _cost(self, run: CommandRun, since: float, until: float) -> float:
        kind = self._machines[run.instance_id].order.instance_type
        ran_s = min(until, run.ended_at or until) - max(since, run.started_at)
        share = (run.least or run.job.spec.resources).share_of(kind.size)
        return max(0.0, ran_s) / 3600 * kind.price * share


class TenancyChecker:
    """Checks `MaxVCPUs`, `MaxGPUs`, `Isolation` and bound cores at each start and resize."""

    def __init__(self, config: Config, truth: GroundTruth) -> None:
        self._dispatch = config.dispatch
        self._require = truth.require
        self._runs: dict[str, list[CommandRun]] = {}
        self._tenants: dict[str, str] = {}

    def run_started(self, run: CommandRun, user: str) -> None:
        tenant = self._tenants.setdefault(run.instance_id, user)
        self._require(
            tenant == user or self._dispatch.isolation != "user",
            f"{run.instance_id} has served both {tenant} and {user}, against Isolation",
        )
        self._runs.setdefault(user, []).append(run)
        self._check_sizes(run, user)

    def run_resized(self, run: CommandRun) -> None:
        self._check_sizes(run, next(user for user, runs in self._runs.items() if run in runs))

    def _check_sizes(self, run: CommandRun, user: str) -> None:
        pieces: Counter[int] = Counter()
        for other in (other for runs in self._runs.values() for other in runs):
            if other.ended_at is None and other.instance_id == run.instance_id:
                pieces.update(dict(other.job.cores))
        self._require(
            all(count <= CENTI for count in pieces.values()),
            f"{run.job.container_uuid} overcommits a core of {run.instance_id}: {pieces}",
        )
        live = [other.job.spec.resources for other in self._runs[user] if other.ended_at is None]
        settings = self._dispatch.users.get(user, UserSettings())
        for key, used, most in (
            ("MaxVCPUs", sum(need.centi_cpus for need in live) / CENTI, settings.max_vcpus),
            ("MaxGPUs", sum(need.gpus for need in live), settings.max_gpus),
        ):
            self._require(
                most is None or used <= most,
                f"{run.job.container_uuid} takes {user} to {used:g}, above {key} ({most})",
            )
