"""Replaces one cloud's VMs after their image or type has changed, once a new one has booted."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from dispatcher.config.sections.cloud import LOOPBACK
from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.maintenance import Mode
from dispatcher.model.problem import Problem, Trouble
from dispatcher.worker.buyer import Buyer
from dispatcher.worker.cloud import Cloud
from dispatcher.worker.states import BOOTING, RUNNING, SHUTDOWN
from dispatcher.worker.worker import Worker

LOOK_GAP_S = 10.0


class Hardware(NamedTuple):
    """What only a new VM can change, beside its image."""

    provider_type: str
    preemptible: bool
    root_disk_bytes: int
    added_scratch_bytes: int


Build = tuple[str, Hardware]
"""An image on some hardware. A boot proves no more than that pair."""


def hardware_of(kind: InstanceType) -> Hardware:
    # Azure does not always spell a size as it was asked for.
    name = kind.provider_type.lower()
    return Hardware(name, kind.preemptible, kind.root_disk_bytes, kind.added_scratch_bytes)


def type_of(record: InstanceRecord, configured: InstanceType | None) -> InstanceType:
    """The config may correct a VM's description, but cannot give it other hardware."""
    name, bought = record.instance_type, record.bought_as
    if configured is None:
        return InstanceType(name, name, 0, 0, record.price, cloud=record.cloud)
    return bought if bought and hardware_of(bought) != hardware_of(configured) else configured


class Rollout:
    """Says which workers the config has outdated, and proves their replacement first.

    An outdated worker is drained only once a VM of the new build has booted, so that a bad image
    cannot empty the fleet. If no such VM is bought for work, one is bought as a trial.
    """

    def __init__(self, cloud: Cloud, workers: Mapping[str, Worker], buyer: Buyer) -> None:
        self._cloud = cloud
        self._workers = workers
        self._buyer = buyer
        self._proven: set[Build] = set()
        self._failures: dict[Build, list[str]] = {}
        self._tried: set[Build] = set()
        self._trial: Worker | None = None
        """The last one bought, until its boot is judged."""
        self._timer: asyncio.TimerHandle | None = None

    def reason_to_replace(self, worker: Worker) -> str | None:
        """Why this worker should now be drained, if it should."""
        bought = worker.instance_type
        wanted = self._cloud.config.types.get(bought.name)
        if wanted is None:
            return f"its type {bought.name!r} is not in the config"
        if wanted.cloud != self._cloud.name or not _can_stand_in(worker, wanted):
            return f"the config's type {bought.name!r} is no longer what it was bought as"
        if not self._is_outdated(worker) or not self._is_proven(wanted):
            return None
        if hardware_of(bought) == hardware_of(wanted):
            return f"its image has been replaced by {wanted.image_id}"
        return f"its type {bought.name!r} has changed, and a new one has booted"

    def booted(self, worker: Worker, flaw: str | None) -> None:
        """`flaw` is why it can take no work. An inherited one may have got it since its boot."""
        if flaw:
            if not worker.inherited:
                self.boot_failed(worker, flaw)
            return
        if worker is self._trial:
            self._trial = None
        build = _build_of(worker)
        is_new = build not in self._proven
        self._proven.add(build)
        if self._failures.pop(build, None) or is_new:
            for other in list(self._workers.values()):
                other.review()

    def boot_failed(self, worker: Worker, why: str) -> None:
        if worker is self._trial:
            self._trial = None
        failures = self._failures.setdefault(_build_of(worker), [])
        failures.append(why)
        del failures[: -self._cloud.config.dispatch.max_boot_failures]

    def begin(self) -> None:
        """At a start or a reload. The admin may have fixed what stopped it."""
        self._proven -= self._failures.keys()
        self._failures.clear()
        self._tried.clear()
        self._advance()

    def room_freed(self) -> None:
        """Call before the scheduler hears of it, so that the trial goes first."""
        if self._timer:
            self._advance()

    def stopped(self) -> list[Problem]:
        found = []
        for kind, count in Counter(map(self._wanted, self._awaiting_proof())).items():
            if why := self._obstacle(kind):
                cause = f"the rollout of {kind.name} has stopped with {count} outdated left: {why}"
                found.append(Problem(Trouble.ROLLOUT_STOPPED, cause))
        return found

    def _obstacle(self, kind: InstanceType) -> str | None:
        if failures := self._failures.get(_build(kind)):
            return f"a new one did not boot: {failures[-1]}"
        if refusal := self._refusal(kind):
            return refusal
        if _build(kind) in self._tried and not self._is_booting({_build(kind)}):
            return "no new one could be created"
        return None

    def _refusal(self, kind: InstanceType) -> str | None:
        if 0 < (cap := self._cloud.config.dispatch.max_price_per_hour) < kind.price:
            return f"a new one costs more than MaxPricePerHour ({cap:g})"
        block = self._buyer.refusal(kind)
        return block.reason if block else None

    def _is_booting(self, builds: set[Build]) -> bool:
        workers = self._workers.values()
        return any(w.state is BOOTING and _build_of(w) in builds for w in workers)

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        # A spot VM that is lost while it boots is no fault of its image, but trials must end.
        if (trial := self._trial) and trial.record.instance_id and trial.record.shutdown_reason:
            self.boot_failed(trial, trial.record.shutdown_reason)
        cloud, outdated = self._cloud, self._awaiting_proof()
        self._timer = (
            cloud.context.tasks.call_later(LOOK_GAP_S, self._advance) if outdated else None
        )
        if not outdated or cloud.context.records.maintenance.mode is not Mode.RUNNING:
            return
        if self._is_booting({_build(self._wanted(worker)) for worker in outdated}):
            return
        # Idle ones leave by themselves. A busy fleet may never need another VM, and so never roll.
        staying = [w for w in outdated if w.in_service and (w.state is RUNNING or w.is_warm)]
        for worker in sorted(staying, key=lambda worker: worker.slots_used):
            kind = self._wanted(worker)
            failures = len(self._failures.get(_build(kind), ()))
            if failures < cloud.config.dispatch.max_boot_failures and not self._refusal(kind):
                self._try(kind, None if failures or _build(kind) in self._tried else worker)
                return

    def _try(self, kind: InstanceType, may_go: Worker | None) -> None:
        cloud, offer = self._cloud, self._buyer.offer()
        cap = cloud.config.dispatch.max_price_per_hour
        if offer.closed or not offer.turns:
            return
        too_dear = cap and round(cloud.context.price_per_hour() + kind.price - cap, 9) > 0
        if offer.headroom and not too_dear:
            self._tried.add(_build(kind))
            self._trial = self._buyer.buy(kind, f"to see whether the changed {kind.name} boots")
        elif may_go and not any(map(_is_leaving, self._workers.values())):
            may_go.drain(f"it makes room to see whether the changed {kind.name} boots")

    def _awaiting_proof(self) -> list[Worker]:
        outdated = filter(self._is_outdated, self._workers.values())
        return [w for w in outdated if not _is_leaving(w) and not self._is_proven(self._wanted(w))]

    def _wanted(self, worker: Worker) -> InstanceType:
        return self._cloud.config.types[worker.instance_type.name]

    def _is_outdated(self, worker: Worker) -> bool:
        wanted = self._cloud.config.types.get(worker.instance_type.name)
        if wanted is None or wanted.cloud != self._cloud.name or worker.permanent:
            return False
        has_no_image = self._cloud.settings.driver == LOOPBACK
        same_image = has_no_image or worker.record.image_id in ("", wanted.image_id)
        bought = worker.instance_type
        return not (same_image and (bought is wanted or hardware_of(bought) == hardware_of(wanted)))

    def _is_proven(self, kind: InstanceType) -> bool:
        return _build(kind) in self._proven and _build(kind) not in self._failures


def _build(kind: InstanceType) -> Build:
    return kind.image_id, hardware_of(kind)


def _build_of(worker: Worker) -> Build:
    return worker.record.image_id, hardware_of(worker.instance_type)


def _is_leaving(worker: Worker) -> bool:
    return worker.state is SHUTDOWN or worker.record.intent is Intent.DRAIN


def _can_stand_in(worker: Worker, wanted: InstanceType) -> bool:
    """Work is matched to a type's name, so under that name it must suit the same work."""
    bought = worker.instance_type
    listed = worker.instance.provider_type if worker.instance else bought.provider_type
    if not bought.vcpus or bought.preemptible != wanted.preemptible:
        return False
    if listed.lower() == wanted.provider_type.lower():
        return True
    alike = (bought.arch, bought.gpu, bought.labels) == (wanted.arch, wanted.gpu, wanted.labels)
    return alike and listed.lower() == bought.provider_type.lower()
