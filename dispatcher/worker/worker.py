"""One instance: its state, the admin's intent for it, and the attempts that it holds."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import structlog

from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers.protocol import Instance
from dispatcher.model.container import Outcome, Result
from dispatcher.model.cores import Cores
from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.resources import Resources
from dispatcher.worker.idle_timer import IdleTimer
from dispatcher.worker.node import AttemptStatus, Node, NodeError, Target
from dispatcher.worker.prober import Prober
from dispatcher.worker.run import Run, Stage, lost
from dispatcher.worker.states import (
    BOOTING,
    HOLD,
    IDLE,
    RUNNING,
    SHUTDOWN,
    UNKNOWN,
    WorkerState,
    fire,
)
from dispatcher.worker.timing import now
from dispatcher.worker.views import Move, WorkerView

if TYPE_CHECKING:
    from dispatcher.worker.fleet import Fleet

log = structlog.get_logger()
HISTORY_LENGTH = 64
MOVES_STORED = 16
MOST_FAULTS_IN_A_ROW = 3


class Worker:
    """Every method decides at once, with no await: what is slow happens in tasks around it."""

    def __init__(
        self,
        fleet: "Fleet",
        serial: int,
        record: InstanceRecord,
        instance_type: InstanceType,
        state: WorkerState,
        reason: str,
    ) -> None:
        self.fleet = fleet
        self.serial = serial
        self.context = fleet.context
        self.record = record
        self.instance_type = instance_type
        self.state = state
        self.inherited = state is UNKNOWN
        self.instance: Instance | None = None
        self.runs: dict[str, Run] = {}
        """Until their results are stored. They give up their resources sooner, at their exit."""
        self.used = Resources()
        self.bound: Cores = ()
        self.slots_used = 0
        self.appeared_at = now()
        self.create_in_doubt = False
        """Its create call got no answer, and a listing since then has not shown it."""
        self.state_when_lost = SHUTDOWN
        """For the metrics: SHUTDOWN, unless the cloud took it from us."""
        self.problem: str | None = None
        self.low_disk: str | None = None
        self.measured_ram_bytes: int | None = None
        self.faults_in_a_row = 0
        self.prober = Prober(self)
        self.idle_timer = IdleTimer(self)
        self.had_notice = False
        self.history = deque([Move(self.context.clock(), state, reason)], HISTORY_LENGTH)
        self._node: Node | None = None
        self._probing: asyncio.Task[None] | None = None
        self.first_ssh_at: float | None = None
        self._last_busy_at = self.context.clock()
        self._last_container: str | None = None

    @property
    def settings(self) -> CloudSettings:
        return self.fleet.settings

    @property
    def token(self) -> str:
        return self.record.token

    @property
    def boot_s(self) -> float:
        """How long a new instance of its cloud is expected to take until it is ready."""
        return self.fleet.buyer.boot_s

    @property
    def max_log_bytes(self) -> int:
        return self.fleet.config.dispatch.max_log_bytes

    @property
    def probe_failures(self) -> int:
        return self.prober.failures

    @property
    def answered_at(self) -> float | None:
        return self.prober.answered_at

    @property
    def has_node(self) -> bool:
        return self._node is not None

    @property
    def node(self) -> Node:
        if self._node is None:
            shut_down = self.state is SHUTDOWN
            raise NodeError("it is shut down" if shut_down else "the cloud has given it no address")
        return self._node

    @property
    def answers(self) -> bool:
        return self.prober.answered_at is not None and self.problem is None

    @property
    def at_work(self) -> bool:
        """Whatever ends this must call `room_changed`."""
        return self.state is RUNNING and self.answers

    @property
    def takes_work(self) -> bool:
        return self.low_disk is None and self.in_service

    @property
    def was_preempted(self) -> bool:
        taken = self.state_when_lost is not SHUTDOWN and self.instance_type.preemptible
        return taken or self.had_notice

    @property
    def in_service(self) -> bool:
        return self.state in (IDLE, RUNNING) and self.record.intent is Intent.RUN and self.answers

    @property
    def may_be_busy(self) -> bool:
        return bool(self.runs) or (self.state is UNKNOWN and self.fleet.listener.has_orphans())

    @property
    def has_room(self) -> bool:
        return self.used.centi_cpus < self.instance_type.size.centi_cpus

    @property
    def has_worked(self) -> bool:
        return self._last_container is not None

    @property
    def is_warm(self) -> bool:
        return len(self.record.warm_changes) % 2 == 1

    @property
    def will_take_work(self) -> bool:
        """Its room is worth waiting for, rather than buying more."""
        if self.record.intent is not Intent.RUN or self.state is SHUTDOWN or self.takes_work:
            return False
        if self.state in (BOOTING, UNKNOWN) and not self.may_be_busy and not self.record.owned:
            return not self.create_in_doubt
        return not self.prober.failures and self.low_disk is None

    def view(self) -> WorkerView:
        endpoint = self.instance.endpoint if self.instance else None
        answered_at = self.prober.answered_at
        active = (r.container_uuid for r in self.runs.values() if r.stage is not Stage.OVER)
        return WorkerView(
            instance_id=self.record.instance_id,
            cloud=self.record.cloud,
            address=f"{endpoint.host}:{endpoint.port}" if endpoint else None,
            instance_type=self.instance_type,
            state=self.state,
            intent=self.record.intent,
            user=None if self.record.owned and not self.runs else self.record.user,
            used=self.used,
            containers=tuple(sorted(active)),
            last_container=self._last_container,
            created_at=self.record.created_at,
            last_busy_at=self.context.clock() if self.runs else self._last_busy_at,
            probe_age_s=None if answered_at is None else now() - answered_at,
            problem=self.problem or self.low_disk,
            reason=self.record.reason,
            history=tuple(self.history),
        )

    # What the cloud says

    def seen(self, instance: Instance) -> None:
        if self.instance is None:
            self.prober.began_waiting_at = now()
        known = self.instance.endpoint if self.instance else None
        # A listing with no address is no reason to drop the one that we have.
        self.instance = instance if instance.endpoint else replace(instance, endpoint=known)
        self.create_in_doubt = False
        if self.state is not SHUTDOWN and instance.endpoint not in (None, known):
            self._connect(instance)
        self.start_probing()

    def reprice(self, price: float) -> None:
        repriced = self.record.repriced(price, self.context.clock())
        if repriced is not self.record:
            self.record = repriced
            self.change_record()

    def mark_warm(self, warm: bool) -> None:
        """While it is marked it stays, and `cost` puts its boot and empty time down to warmth."""
        marked = self.record.marked_warm(warm, self.context.clock())
        if marked is not self.record:
            self.change_record(warm_changes=marked.warm_changes)
            self.idle_timer.restart()
            if warm and self.takes_work:
                self.probe_soon()  # Its probes may now be due more often.

    def revise_idle_time(self) -> None:
        """Ask again how long it may stay. The time that it has been idle still counts."""
        self.idle_timer.revise()

    def assign_to(self, user: str | None) -> None:
        if user != self.record.user:
            self.change_record(user=user)

    def pin_images(self, pins: Mapping[str, str]) -> None:
        if pins != self.record.pins:
            self.change_record(pins=pins)

    def start_probing(self) -> None:
        """Even with no address: its probes then fail, and its timeouts run."""
        if self._probing is None and self.state is not SHUTDOWN:
            self.prober.began_waiting_at = now()
            self._probing = self.context.tasks.spawn(self.prober.run())

    def taken_away(self, reason: str) -> None:
        """Even a held instance is then destroyed: nothing else proves that it stays down."""
        if self.state is not SHUTDOWN:
            self.state_when_lost = self.state
            if self.state is BOOTING and not self.instance_type.preemptible:
                self.fleet.buyer.boot_failed(self, reason)
            self.shut_down(reason, boot_outcome="disappeared")

    def vanish(self) -> None:
        """The cloud has confirmed that the instance is gone, and so is all that ran on it."""
        message = f"instance {self.record.instance_id} is gone: {self.record.shutdown_reason}"
        preempted = Result(Outcome.PREEMPTED, message=message)
        for run in list(self.runs.values()):
            run.end(preempted if self.was_preempted else lost(message))
        moves = tuple((move.at, move.state.value, move.reason) for move in self.history)
        self.change_record(gone_at=self.context.clock(), last_moves=moves[-MOVES_STORED:])

    def _connect(self, instance: Instance) -> None:
        assert instance.endpoint is not None
        self.disconnect()
        secret_sha256 = self.fleet.tags.token(instance.tags)
        record = self.record
        target = Target(
            instance.id,
            record.cloud,
            instance.endpoint,
            secret_sha256,
            record.host_key,
            lambda: self.record,
        )
        self._node = self.context.connect(target, self)
        self.probe_soon()

    def disconnect(self) -> None:
        node, self._node = self._node, None
        if node:
            node.close()

    # What the node says

    def connected(self, host_key: str) -> None:
        if self.state is SHUTDOWN:
            return
        if self.first_ssh_at is None:
            self.first_ssh_at = now()
            if self.state is BOOTING:
                self.context.stats.time_to_ssh_s.observe(now() - self.appeared_at)
        if host_key != self.record.host_key:
            self.change_record(host_key=host_key)

    def exited(self, status: AttemptStatus) -> None:
        if run := self.runs.get(status.attempt_id):
            self.context.tasks.call(lambda: run.observe(status))

    def disconnected(self) -> None:
        self.suspect("its connection broke")

    def suspect(self, problem: str) -> None:
        """Give it no work until a probe has answered."""
        if self.state is not SHUTDOWN:
            self.problem = problem
            self.probe_soon()
            self.fleet.room_changed(self)

    def fault(self, problem: str) -> None:
        """A node that answers its probes, yet fails its work, would fail the whole queue."""
        self.faults_in_a_row += self.answers
        self.suspect(problem)
        if self.faults_in_a_row >= MOST_FAULTS_IN_A_ROW:
            self.drain(f"{self.faults_in_a_row} faults in a row; the last: {problem}")

    def probe_soon(self) -> None:
        self.prober.alarm.ring()

    # Attempts

    def add_run(self, attempt_id: str, container_uuid: str, need: Resources, stage: Stage) -> Run:
        run = self.runs[attempt_id] = Run(self, attempt_id, container_uuid, need, stage)
        self.used = self.used.plus(need)
        self.slots_used += 1
        self._last_container = container_uuid
        if self.state in (IDLE, HOLD):
            self.move("filled", f"container {container_uuid} is on it")
        return run

    def allot(self, run: Run, need: Resources, cores: Cores) -> None:
        """Change what a run holds here."""
        if run.stage is not Stage.OVER:
            run.need, run.cores = need, cores
            self.bound = self.bound_but_for(run) + cores
            self.recount()

    def bound_but_for(self, run: Run) -> Cores:
        others = (r for r in self.runs.values() if r is not run and r.stage is not Stage.OVER)
        return tuple(piece for other in others for piece in other.cores)

    def sum_of_runs(self) -> tuple[Resources, int]:
        needs = [run.need for run in self.runs.values() if run.stage is not Stage.OVER]
        return reduce(Resources.plus, needs, Resources()), len(needs)

    def recount(self) -> None:
        self.used, self.slots_used = self.sum_of_runs()
        self.fleet.room_changed(self)

    def run_ended(self, run: Run) -> None:
        self.used = self.used.minus(run.need)
        self.slots_used -= 1
        if run.cores:
            self.bound = self.bound_but_for(run)
        self.fleet.listener.run_ended(run)
        self.fleet.room_changed(self)

    def run_released(self, run: Run) -> None:
        del self.runs[run.attempt_id]
        self.prober.released_meanwhile.add(run.attempt_id)
        self._last_busy_at = self.context.clock()
        self.review()

    # Intent and state

    def set_intent(self, intent: Intent, reason: str) -> None:
        if intent is self.record.intent:
            return
        if Intent.HOLD in (intent, self.record.intent):
            self.probe_soon()  # Probes tell the node whether it may power itself off.
        self.change_record(intent=intent)
        self.faults_in_a_row = 0
        self.note(f"set to {intent}: {reason}")
        log.info("intent changed", instance=self.record.instance_id, intent=intent, reason=reason)
        self.fleet.retag(self)
        self.review()
        self.fleet.room_changed(self)

    def drain(self, reason: str) -> None:
        """An automatic drain, which never overrides a hold."""
        if self.record.intent is Intent.RUN and self.state is not SHUTDOWN:
            self.set_intent(Intent.DRAIN, reason)

    def review(self) -> None:
        """Bring the state in line with the attempts and the intent."""
        stuck = [run.stuck for run in self.runs.values() if run.stuck]
        misfit = self.fleet.misfit(self)
        if cause := stuck[0] if stuck else misfit:
            self.drain(cause)
        if self.state is RUNNING and not self.runs:
            self.fleet.listener.emptied(self)
            self.move("emptied", "its last container is stored")
        held = self.record.intent is Intent.HOLD
        if self.state is IDLE and held:
            self.move("held", "it is empty, and on hold")
        elif self.state is HOLD and not held:
            self.move("released", "its hold was lifted")
        # An unknown instance may have work on it that no probe has shown yet.
        drained = self.state is not UNKNOWN and len(stuck) == len(self.runs)
        if self.record.owned:
            drained = bool(misfit) and not self.runs
        if self.record.intent is Intent.DRAIN and drained:
            self.shut_down(stuck[0] if stuck else "drained")

    def shut_down(self, reason: str, boot_outcome: str = "aborted") -> None:
        if self.state is SHUTDOWN:
            return
        if self.state is BOOTING:
            self.context.stats.boot_outcomes[boot_outcome] += 1
        self.change_record(shutdown_reason=reason)
        self.move("retired", reason)
        log.info("shutting down", instance=self.record.instance_id, reason=reason)
        if self._probing:
            self._probing.cancel()
        self.disconnect()
        for run in list(self.runs.values()):
            if run.stage is Stage.RESERVED:
                run.end(None)
        self.fleet.reap(self)

    def change_record(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        self.context.tasks.spawn(self.context.until_stored(self.store_record))

    async def store_record(self) -> None:
        await self.context.records.save(self.record)

    def move(self, trigger: str, reason: str) -> None:
        fire(self, trigger)
        self.idle_timer.restart()
        self.note(reason)
        self.fleet.room_changed(self)

    def note(self, reason: str) -> None:
        self.history.append(Move(self.context.clock(), self.state, reason))
        self.fleet.announce(self, False)
