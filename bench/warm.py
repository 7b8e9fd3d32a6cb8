"""Submit to start in a warm environment whose VMs take a minute to boot, and the pool's refill.

Each container prints the time and then stays, so that only new VMs can refill the pool.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time

from bench.harness import Server, serve, until
from dispatcher.client.replies import Json

TARGET_MS = 50
SLOTS_PER_VM = 4
BOOTING = "[ -e born ] || date +%s > born; [ $(($(date +%s) - $(cat born))) -gt {} ]"


class Clock:
    """A container's way to tell the time. An image may have a `date` with no nanoseconds."""

    def __init__(self, engine: str, image: str | None) -> None:
        self._id = time.CLOCK_BOOTTIME if image else time.CLOCK_REALTIME
        self._script = "cat /proc/uptime" if image else "date +%s.%N"
        self._engine = [engine, "run", "--rm", "--network=none", image] if image else []

    def own_start_ms(self) -> float:
        began = time.clock_gettime(self._id)
        printed = subprocess.check_output([*self._engine, "sh", "-c", self._script])
        return (float(printed.split()[0]) - began) * 1000

    def start_ms(self, server: Server) -> float:
        command = ["sh", "-c", f"{self._script}; exec sleep 3600"]
        began = time.clock_gettime(self._id)
        [container] = server.client.submit({"environment": "quick", "command": command})
        time.sleep(0.1)  # Our polling would compete with what we measure.
        until(lambda: server.client.get(container["uuid"])["state"] == "Running")
        until(lambda: server.stdout(container["uuid"]))
        return (float(server.stdout(container["uuid"]).split()[0]) - began) * 1000


def fill_s(server: Server, warm: int, within_s: float) -> float:
    began = time.monotonic()

    def is_full() -> bool:
        return bool(server.client.call("GET", "/api/v1/environments")["items"][0]["ready"] == warm)

    until(is_full, within_s, every_s=0.2)
    return time.monotonic() - began


def remove_the_pool(server: Server) -> None:
    """Or it would replace each instance that the harness destroys."""
    body = json.loads(server.config.read_text())
    del body["Dispatch"]["Environments"]
    server.config.write_text(json.dumps(body))
    os.kill(server.pid, signal.SIGHUP)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.warm", description=__doc__)
    parser.add_argument("--boot", type=int, default=60, metavar="SECONDS")
    parser.add_argument("--warm", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2, help="how often to empty the pool")
    parser.add_argument("--image", help="one that the engine already has; by default none")
    parser.add_argument("--engine", choices=("podman", "docker"), default="podman")
    options = parser.parse_args()
    clock = Clock(options.engine, options.image)
    own_ms = statistics.median(clock.own_start_ms() for _ in range(9))
    quick: Json = {"RAM": "256MiB", "Warm": options.warm}
    if options.image:
        quick |= {"Image": options.image, "Network": "none"}
    cloud = {"MaxInstances": 64, "BootProbeCommand": BOOTING.format(options.boot)}
    starts_ms, fills_s, within_s = [], [], 2 * options.boot + 60
    with serve(
        Dispatch={"Environments": {"quick": quick}},
        Containers={"CloudVMs": cloud, "RuntimeEngine": options.engine},
        InstanceTypes={"node": {"VCPUs": SLOTS_PER_VM, "RAM": "4GiB", "Price": 0.1}},
    ) as server:
        try:
            print(f"first fill: {fill_s(server, options.warm, within_s):.1f} s")
            for _ in range(options.rounds):
                starts_ms += [clock.start_ms(server) for _ in range(options.warm)]
                fills_s.append(fill_s(server, options.warm, within_s))
        finally:
            remove_the_pool(server)
    median, worst = statistics.median(starts_ms), max(starts_ms)
    print(f"submit to start: median {median:.1f} ms, longest {worst:.1f} ms, of {len(starts_ms)}")
    print(f"the engine's own start: median {own_ms:.1f} ms")
    print(f"full again after the last claim: {', '.join(f'{s:.1f} s' for s in fills_s)}")
    return median > TARGET_MS + own_ms or worst > options.boot * 1000 / 2


if __name__ == "__main__":
    sys.exit(main())
