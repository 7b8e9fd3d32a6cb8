"""Many `true` containers in 8 slots, beside other ways to run the same work.

Ours are timed from the submit until the last result is stored, on a warm worker. Each round runs
every contender once, and a ratio compares a rate with that of `xargs` in the same round.
"""

import argparse
import statistics
import sys
import time
from functools import partial

import psutil

from bench import peers
from bench.harness import Server, cpu_s, one_instance, own_cpu_s, serve

PROGRAM = "/usr/bin/true"
SLOTS = 8
OURS, LIMIT = "crunch-dispatch", "xargs"
RIVALS = [name for name in peers.PEERS if name != LIMIT]
TARGET_RATIO = 0.4


def run_containers(server: Server, program: str, count: int) -> None:
    containers = server.client.submit([{"command": [program]}] * count)
    server.await_success(containers[0]["submission"])


def _cpu_s(server: Server) -> tuple[float, float]:
    dispatcher_s = own_cpu_s(psutil.Process(server.pid))
    return dispatcher_s, sum(map(cpu_s, server.node_processes()))


def our_seconds(count: int) -> float:
    with serve(**one_instance(SLOTS)) as server:
        peers.warm_up(partial(run_containers, server))
        before, began = _cpu_s(server), time.perf_counter()
        run_containers(server, PROGRAM, count)
        took_s = time.perf_counter() - began
        dispatcher_s, node_s = (b - a for a, b in zip(before, _cpu_s(server), strict=True))
    print(
        f"  CPU: dispatcher {dispatcher_s:.2f} s ({1000 * dispatcher_s / count:.2f} ms each), "
        f"node and commands {node_s:.2f} s ({1000 * node_s / count:.2f} ms each)"
    )
    return took_s


def measure(names: list[str], count: int, rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(1, rounds + 1):
        for name in names:
            ours = name == OURS
            took_s = our_seconds(count) if ours else peers.seconds(name, PROGRAM, count, SLOTS)
            rates[name].append(count / took_s)
            print(f"round {number}: {name} took {took_s:.2f} s", flush=True)
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containers", "-n", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peers", nargs="*", choices=RIVALS, default=RIVALS, help="with no name, only xargs"
    )
    options = parser.parse_args()
    rates = measure([LIMIT, OURS, *options.peers], options.containers, options.rounds)
    print(f"{'':16}{'a second':>9}  ratio to xargs -P{SLOTS}: median (least to most)")
    medians = {}
    for name, values in rates.items():
        ratios = [rate / limit for rate, limit in zip(values, rates[LIMIT], strict=True)]
        medians[name] = statistics.median(ratios)
        spread = f"{medians[name]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:16}{statistics.median(values):9.0f}  {spread}")
    return medians[OURS] < TARGET_RATIO or any(medians[OURS] <= medians[n] for n in options.peers)


if __name__ == "__main__":
    sys.exit(main())
