"""The memory of the dispatcher and of a node, over many `true` containers in waves.

Growth is the slope of resident memory after the first quarter, in which caches fill.
"""

import argparse
import statistics
import sys

import psutil

from bench.harness import Server, one_instance, serve
from bench.throughput import PROGRAM, SLOTS, run_containers

MIB = 2**20
FLAT_BYTES_EACH = 25
"""5 MiB over 200,000 containers. To keep so much as a uuid of each would cost more."""


def resident_bytes(server: Server) -> dict[str, int]:
    node = sum(process.memory_info().rss for process in server.node_processes())
    return {"dispatcher": psutil.Process(server.pid).memory_info().rss, "node": node}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containers", "-n", type=int, default=200_000)
    parser.add_argument("--waves", type=int, default=100)
    options = parser.parse_args()
    if not 2 <= options.waves <= options.containers:
        parser.error("--waves must be at least 2, and at most --containers")
    wave = options.containers // options.waves
    samples: dict[int, dict[str, int]] = {}
    with serve(**one_instance(SLOTS)) as server:
        for number in range(1, options.waves + 1):
            run_containers(server, PROGRAM, wave)
            sample = samples[number * wave] = resident_bytes(server)
            if number == 1 or number % max(1, options.waves // 10) == 0:
                sizes = ", ".join(f"{name} {size / MIB:.1f} MiB" for name, size in sample.items())
                print(f"after {number * wave}: {sizes}", flush=True)
    counts = list(samples)[options.waves // 4 :]
    slopes = {
        name: statistics.linear_regression(counts, [samples[n][name] for n in counts]).slope
        for name in ("dispatcher", "node")
    }
    for name, slope in slopes.items():
        print(f"{name}: grows by {slope:.0f} bytes for each container")
    return max(slopes.values()) > FLAT_BYTES_EACH


if __name__ == "__main__":
    sys.exit(main())
