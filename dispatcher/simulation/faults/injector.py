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
from dispatcher.simulation.faults.scenario import FAULTS_FOR_S
from dispatcher.simulation.link import NEVER, after
from dispatcher.simulation.machine import Machine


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
            (8, self._crash),
            (2, self._fill_disk),
            (1, self._black_out),
            (1, self._sell_out),
            (2, clients.cancel),
            (1, clients.reprioritize),
            (3, clients.resize),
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

    def _crash(self) -> None:
        process = self._process
        if process.alive:
            self._history.fault(Fault.CRASH if process.parts else Fault.CRASH_AT_START)
            process.kill()
            after(self._rng.choice([0.01, 1, 1, 10, 100]), process.start)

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
        harm()

    def _machines(self) -> list[Machine]:
        return [m for m in self._checker.machines.values() if m.terminated_at is None]


def _set_for(duration_s: float, machine: Machine, attribute: str, value: object) -> None:
    if not (before := getattr(machine, attribute)):
        setattr(machine, attribute, value)
        after(duration_s, partial(setattr, machine, attribute, before))
