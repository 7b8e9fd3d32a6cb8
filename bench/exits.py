"""What one exit costs in a full fleet with a long queue, and how soon a raised limit acts.

The real scheduler, pool and queue (SQLite in memory) run over the modelled cloud, on the virtual
clock, so all the time that passes is work. An exit is timed from the node's report until 0.1 s
later by that clock: the stored result, the next start in its slot, and the planning.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable

from dispatcher.model.container import Spec
from dispatcher.service.logging import configure_logging
from dispatcher.simulation.machine import Behaviour
from test.support.world import GIB, LARGE, World, sleeper

WORKERS = 1000
QUEUED = 100_000
BLOCKED = 15_000
EXITS = 300
EXIT_GAP_S = 0.1
TARGET_MS = 5
SLOTS = LARGE["VCPUs"]
# Probes and listings have their own benchmark, and would fall into the timed spans by chance.
SETTINGS = {"types": {"large": LARGE}, "ProbeInterval": "24h", "SyncInterval": "24h"}
AT_ONCE = {
    "dispatch": {"Patience": 0},
    "MaxCloudOpsPerSecond": 0,
    "MaxConcurrentInstanceCreateOps": 0,
}
"""Only while the fleet is bought, which is not timed."""

Mix = Callable[[int], Spec]


def word(number: int) -> str:
    """Names that differ only in their digits would be one family."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def alike(number: int) -> Spec:
    return sleeper(0)


def of_100_names(number: int) -> Spec:
    return sleeper(0, name=word(number % 100))


def each_its_own_name(number: int) -> Spec:
    return sleeper(0, name=word(number))


def each_its_own_size(number: int) -> Spec:
    return sleeper(0, ram=3 * GIB + number)


def fill(world: World, workers: int, queued: int, mix: Mix) -> None:
    """At `MaxInstances`, and for long enough that room is held for the first in line."""
    world.new_machines_have(boot_s=30, program=lambda job: Behaviour(math.inf))
    world.start(MaxInstances=workers, **SETTINGS, **AT_ONCE)
    world.submit_all([alike(n) for n in range(workers * SLOTS)])
    world.until(lambda: len(world.cloud.truth.runs) == workers * SLOTS)
    world.reconfigure(MaxInstances=workers, **SETTINGS)
    world.submit_all([mix(n) for n in range(queued)])
    world.advance(600)


def time_exits(workers: int, queued: int, mix: Mix) -> list[float]:
    with World(thorough=False) as world:
        fill(world, workers, queued, mix)
        truth, took_ms = world.cloud.truth, []
        for (run,) in world.rng.sample(list(truth.runs.values()), EXITS):
            machine, began_at = world.cloud.machines[run.instance_id], time.process_time()
            world.do(machine.exit, run.job.attempt_id)
            world.advance(EXIT_GAP_S)
            took_ms.append((time.process_time() - began_at) * 1000)
        assert len(truth.runs) == workers * SLOTS + EXITS, "not every slot was filled again"
        return took_ms


def time_raise(mix: Mix) -> float:
    """From a reload that lifts `MaxInstances` until the cloud has made another VM."""
    with World(thorough=False) as world:
        fill(world, 10, BLOCKED, mix)
        began_at = time.process_time()
        world.reconfigure(MaxInstances=20, **SETTINGS)
        waited_s = world.until(lambda: len(world.cloud.machines) > 10)
        return float(waited_s + time.process_time() - began_at)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=WORKERS)
    parser.add_argument("--queued", type=int, default=QUEUED)
    options = parser.parse_args(arguments or [])
    if min(options.workers * SLOTS, options.queued) < EXITS:
        parser.error(f"{EXITS} exits need as many queued, and as many slots at {SLOTS} a worker")
    configure_logging("warn", "text")
    print(f"One exit, with {options.workers:,} workers and {options.queued:,} queued")
    means_ms = []
    for mix in (alike, of_100_names):
        took_ms = time_exits(options.workers, options.queued, mix)
        means_ms.append(statistics.mean(took_ms))
        print(
            f"  {mix.__name__.replace('_', ' ')}: mean {means_ms[-1]:.2f} ms "
            f"(target {TARGET_MS} ms), median {statistics.median(took_ms):.2f}, "
            f"worst of {EXITS} {max(took_ms):.1f}"
        )
    print(f"A raised limit, with {BLOCKED:,} blocked (target: seconds)")
    for mix in (alike, each_its_own_name, each_its_own_size):
        print(f"  {mix.__name__.replace('_', ' ')}: a new VM after {time_raise(mix):.2f} s")
    return max(means_ms) > TARGET_MS


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
