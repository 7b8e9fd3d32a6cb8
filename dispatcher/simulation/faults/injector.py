"""Faults that come from outside: to the dispatcher and to nodes, and from people."""

import random
from collections.abc import Callable, Sequence
from functools import partial

from dispatcher.model.instance import Intent
from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.faults.clients import Clients
from dispatcher.simulation.faults.disk import Disk
from dispatcher.simulation.faults.history import Fault, History
from dispatcher.simulation.faults.invariants import InvariantChecker
from dispatcher.simulation.faults.process import Process
from dispatcher.simulation.faults.scenario import FAULTS_FOR_S, Rates
from dispatcher.simulation.faults.staging import FileWorkload
from dispatcher.simulation.link import NEVER, after
from dispatcher.simulation.machine import Machine
from dispatcher.simulation.store import ModelStore
from dispatcher.simulation.transfers import ModelStream


class FaultInjector:
    """Fires a random fault now and then, until the seed's time for faults is over.

    The gaps are counted in steps of the event loop and not in seconds, so faults land where the
    dispatcher is busy. Each seed leaves some kinds out, so that they cannot mask the others.
    """

    def __init__(
        self,
        process: Process,
        clouds: Sequence[ModelCloud],
        disk: Disk,
        clients: Clients,
        checker: InvariantChecker,
        rng: random.Random,
        history: History,
    ) -> None:
        self._process = process
        self._clouds = clouds
        self._disk = disk
        self._clients = clients
        self._checker = checker
        self._rng = rng
        self._history = history
        kinds: list[tuple[int, Callable[[], None]]] = [
            (8, process.crash),
            (2, self._fill_disk),
            (1, self._black_out),
            (1, self._sell_out),
            (2, clients.cancel),
            (1, clients.reprioritize),
            (3, clients.resize),
            (3, clients.read_logs),
            (1, clients.plan),
            (1, clients.reload),
            (5, self._administer),
            (8, self._harm_a_node),
        ]
        self._faults = [fault for weight, fault in kinds for _ in range(weight * rng.randint(0, 2))]
        self._mean_gap_steps = rng.choice([40, 80, 200])
        self._steps_left = self._gap_steps()
        after(FAULTS_FOR_S, self._faults.clear)

    def step(self) -> None:
        self._steps_left -= 1
        if self._steps_left <= 0 and self._faults:
            self._steps_left = self._gap_steps()
            self._rng.choice(self._faults)()

    def _gap_steps(self) -> float:
        return self._rng.expovariate(1 / self._mean_gap_steps)

    def _fill_disk(self) -> None:
        if not self._disk.full:
            self._history.note("the dispatcher's disk fills up")
            self._disk.set_full(True)
            after(self._rng.choice([0.01, 3, 30]), partial(self._disk.set_full, False))

    def _sell_out(self) -> None:
        kind = self._rng.choice(list(self._process.config.types.values()))
        for cloud in self._clouds:
            cloud.sold_out.add(kind.provider_type)
            after(60, partial(cloud.sold_out.discard, kind.provider_type))

    def _black_out(self) -> None:
        self._history.fault(Fault.BLACKOUT)
        for_s = self._rng.choice([20, 150])
        for machine in self._machines():
            self._checker.harmed.add(machine.id)
            _set_for(for_s, machine, "silent", True)

    def _administer(self) -> None:
        if machines := self._machines():
            intent = self._rng.choice([*Intent, Intent.HOLD, Intent.HOLD, None])
            self._clients.command(self._rng.choice(machines).id, intent)

    def _harm_a_node(self) -> None:
        if not (machines := self._machines()):
            return
        machine = self._rng.choice([m for m in machines if m.running] or machines)
        for_s = self._rng.choice([5, 30, 150, NEVER])
        cut_off = Fault.PARTITION, partial(_set_for, for_s, machine, "silent", True)
        harms: list[tuple[Fault, Callable[[], None]]] = [
            cut_off,
            cut_off,
            (Fault.HANG_UP, machine.hang_up),
            (Fault.REBOOT, partial(machine.reboot, self._rng.choice([3, 40]))),
            (Fault.BROKEN, partial(_set_for, for_s, machine, "broken", "its engine is down")),
            (Fault.NODE_DISK_FULL, partial(_set_for, for_s, machine, "low_disk", "0 B are free")),
            (Fault.STOPPED, machine.stop),
            (Fault.VANISHED, machine.terminate),
        ]
        if machine.running:
            harms += [(Fault.SUPERVISORS_KILLED, machine.kill_supervisors)] * 2
        if machine.order.instance_type.preemptible:
            harms += [(Fault.PREEMPTION, partial(machine.preempt, 30))] * 5
        fault, harm = self._rng.choice(harms)
        self._history.fault(fault, machine.id)
        # The others are no reason to destroy a machine that has work on it.
        if fault not in (Fault.HANG_UP, Fault.BROKEN, Fault.SUPERVISORS_KILLED):
            self._checker.harmed.add(machine.id)
        elif fault is Fault.HANG_UP:
            self._checker.streams_cut(machine.id)
        harm()

    def _machines(self) -> list[Machine]:
        return [m for m in self._checker.machines.values() if m.terminated_at is None]


class TransferFaultInjector:
    """Aims faults at transfers, which are too short for `FaultInjector` to hit often.

    Any request on a stream may set one off, a few steps later. It may then land within that
    transfer, or in the publishing and storing that follow it.
    """

    def __init__(
        self,
        process: Process,
        clients: Clients,
        checker: InvariantChecker,
        files: FileWorkload,
        store: ModelStore,
        rates: Rates,
        rng: random.Random,
        history: History,
    ) -> None:
        self._process = process
        self._clients = clients
        self._checker = checker
        self._files = files
        self._store = store
        self._rates = rates
        self._rng = rng
        self._history = history
        self._target: tuple[Machine, ModelStream] | None = None
        self._steps_left = 0
        # It outlasts the time for faults, since most inputs are staged after that.
        self._rewrite_chance = rates.input_rewrite
        self._published_urls: set[str] = set()
        store.on_publish = self._published
        store.on_late_write = self._written_late

    def watch(self, machine: Machine) -> None:
        def opened(stream: ModelStream) -> None:
            stream.on_request = partial(self._aim, machine, stream)
            if self._rng.random() < self._rewrite_chance:
                self._rewrite_inputs()

        machine.files.store = self._store
        machine.on_stream = opened

    def step(self) -> None:
        self._steps_left -= 1
        if self._target and self._steps_left <= 0:
            target, self._target = self._target, None
            self._rng.choice(
                [
                    *[self._cut] * 3,
                    *[self._crash] * 2,
                    *[self._lose_node] * 2,
                    *[self._crash_and_lose_node] * 2,
                    *[self._cancel] * 2,
                    *[self._disable_store] * 2,
                ]
            )(*target)

    def _aim(self, machine: Machine, stream: ModelStream) -> None:
        if not self._target and self._rng.random() < self._rates.transfer_fault:
            self._target, self._steps_left = (machine, stream), self._rng.randint(0, 12)

    def _published(self, url: str) -> None:
        """Most outputs come after the time for faults, so these go on, once for each file."""
        if url in self._published_urls:
            return
        self._published_urls.add(url)
        self._files.maybe_edit(url)
        if url.endswith("/a") and self._rng.random() < 0.4:
            self._history.fault(Fault.CRASH_IN_PUBLISHING, url)
            after(0, self._process.crash)

    def _written_late(self) -> None:
        """The next dispatcher then knows nothing of the record that is on its way."""
        if self._rng.random() < 0.3:
            after(0, self._process.crash)

    def _cut(self, machine: Machine, stream: ModelStream) -> None:
        if stream.open:
            self._history.fault(Fault.TRANSFER_CUT, machine.id)
            self._checker.streams_cut(machine.id)
            stream.close()

    def _crash(self, machine: Machine, stream: ModelStream) -> None:
        if self._process.alive:
            self._history.fault(Fault.CRASH_IN_TRANSFER, machine.id)
            self._process.crash()

    def _lose_node(self, machine: Machine, stream: ModelStream) -> None:
        collecting = stream.attempt_id in machine.files.outputs
        fault = Fault.NODE_LOST_WITH_OUTPUTS if collecting else Fault.NODE_LOST_IN_TRANSFER
        self._history.fault(fault, machine.id)
        self._checker.harmed.add(machine.id)
        if self._rng.choice([True, False]):
            machine.terminate()
        else:
            machine.reboot(3)

    def _crash_and_lose_node(self, machine: Machine, stream: ModelStream) -> None:
        """Then no second collection writes over the drafts that the first has left."""
        self._crash(machine, stream)
        self._lose_node(machine, stream)

    def _cancel(self, machine: Machine, stream: ModelStream) -> None:
        parts = self._process.parts
        for uuid, container in parts.queue.unfinished.items() if parts else ():
            if container.open_attempt and container.open_attempt.id == stream.attempt_id:
                self._history.fault(Fault.CANCEL_IN_TRANSFER, uuid)
                self._clients.cancel(uuid)

    def _rewrite_inputs(self) -> None:
        """That outdates the nodes' caches, and may fall between a listing and its read."""
        after(self._rng.uniform(0, 0.02), self._files.rewrite_sources)

    def _disable_store(self, machine: Machine, stream: ModelStream) -> None:
        """For less than the time that outputs wait for a store, so none may be given up."""
        _set_for(
            self._rng.choice([1, 10, 100]), self._store, self._rng.choice(["down", "full"]), True
        )


def _set_for(duration_s: float, target: object, attribute: str, value: object) -> None:
    if not (before := getattr(target, attribute)):
        setattr(target, attribute, value)
        after(duration_s, partial(setattr, target, attribute, before))
