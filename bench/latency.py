"""Submit to start on a warm worker, the gap in one slot, and a link in a chain of dependencies.

Each container prints the time, so all figures include the start of its process.
"""

import argparse
import itertools
import os
import statistics
import sys
import time

from bench.harness import Server, serve
from dispatcher.client.replies import Json

ROUNDS = 200
TARGETS_MS = {"submit to start": 10, "gap in a slot": 5, "link in a chain": 15}
# It takes every CPU, so the one default instance is one slot.
CLOCK = {"command": ["date", "+%s%N"], "vcpus": len(os.sched_getaffinity(0))}


def submit_to_start_ms(server: Server) -> float:
    sent_ns = time.time_ns()
    [container] = server.client.submit(CLOCK)
    time.sleep(0.05)  # Our polling would compete with what we measure.
    server.finished(container["uuid"])
    return (int(server.stdout(container["uuid"])) - sent_ns) / 1e6


def chain() -> list[Json]:
    return [
        CLOCK | {"name": f"link-{n}", "after": [f"link-{n - 1}"] if n else []}
        for n in range(ROUNDS + 1)
    ]


def gaps_ms(server: Server, containers: list[Json]) -> list[float]:
    uuids = [container["uuid"] for container in server.client.submit(containers)]
    server.finished(uuids[-1], every_s=0.5)
    starts_ns = sorted(int(server.stdout(uuid)) for uuid in uuids)
    return [(later - earlier) / 1e6 for earlier, later in itertools.pairwise(starts_ns)]


def main() -> int:
    with serve() as server:
        submit_to_start_ms(server)  # Boots the worker.
        figures = {
            "submit to start": [submit_to_start_ms(server) for _ in range(ROUNDS)],
            "gap in a slot": gaps_ms(server, [CLOCK] * (ROUNDS + 1)),
            "link in a chain": gaps_ms(server, chain()),
        }
    for name, values in figures.items():
        median, p95 = statistics.median(values), statistics.quantiles(values, n=20)[-1]
        print(
            f"{name}: median {median:.1f} ms, mean {statistics.mean(values):.1f} ms, "
            f"95th percentile {p95:.1f} ms, of {len(values)}"
        )
    return any(statistics.median(figures[name]) >= most for name, most in TARGETS_MS.items())


if __name__ == "__main__":
    argparse.ArgumentParser("python -m bench.latency", description=__doc__).parse_args()
    sys.exit(main())
