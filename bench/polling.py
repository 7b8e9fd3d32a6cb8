"""Status reads at a fixed rate while containers run, as workflow engines poll."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from bench.backlog import Dispatcher, missed, run_all, running, show, site
from bench.harness import cpu_s
from dispatcher.client.api import CONTAINERS
from dispatcher.client.transport import ServerAddress

CONNECTIONS = 32


async def poll(
    server: ServerAddress, uuids: Sequence[str], state: str, rate: float, seconds: float
) -> list[float]:
    """Each read's delay from the moment that it was due, so falling behind shows."""
    url, rng, began = urlsplit(server.url), random.Random(1), time.perf_counter()
    due = (began + number / rate for number in range(int(rate * seconds)))
    headers = f"Host: {url.netloc}\r\nAuthorization: Bearer {server.token}\r\n\r\n"
    delays_s: list[float] = []

    # A full HTTP client would take more of the machine than the server does.
    async def connection() -> None:
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        for due_at in due:
            if time.perf_counter() > began + seconds + 0.1:
                break
            await asyncio.sleep(due_at - time.perf_counter())
            uuid = rng.choice(uuids)
            writer.write(f"GET {CONTAINERS}/{uuid} HTTP/1.1\r\n{headers}".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.partition(b"Content-Length:")[2].split()[0])
            container = json.loads(await reader.readexactly(length))
            assert (container["uuid"], container["state"]) == (uuid, state), container
            delays_s.append(time.perf_counter() - due_at)
        writer.close()

    async with asyncio.timeout(seconds + 60):
        await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return delays_s


def measure(
    dispatcher: Dispatcher, uuids: Sequence[str], state: str, rate: float, seconds: float
) -> None:
    client = dispatcher.client
    completed, began = client.page(state="Complete", limit=1)["total"], time.perf_counter()
    spent_s = cpu_s(dispatcher.process)
    delays_s = asyncio.run(poll(client.server(), uuids, state, rate, seconds))
    took_s, spent_s = time.perf_counter() - began, cpu_s(dispatcher.process) - spent_s
    completed = client.page(state="Complete", limit=1)["total"] - completed
    assert client.page(state="Queued", limit=1)["total"], "the work ran out"
    ranks_ms = [1000 * delay_s for delay_s in statistics.quantiles(delays_s, n=100)]
    print(f"{state} containers, {rate:,.0f} reads offered each second")
    kept_up = len(delays_s) == int(rate * seconds)
    show("answered each second", f"{len(delays_s) / took_s:,.0f}", "all that are offered", kept_up)
    show("delay", f"median {ranks_ms[49]:.1f} ms, 99% in {ranks_ms[98]:.0f} ms")
    show("containers that ended meanwhile", f"{completed / took_s:.0f} a second")
    show("the dispatcher, for both", f"{spent_s / took_s:.0%} of a core")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10_000, help="reads of each kind")
    parser.add_argument("--rate", type=float, default=1000, help="reads offered each second")
    options = parser.parse_args()
    seconds = options.size / options.rate
    with site() as config, running(config) as dispatcher:
        client = dispatcher.client
        finished = run_all(client, max(10, options.size // 10))
        naps = client.submit([{"command": ["sleep", "600"], "vcpus": 0.25, "ram": "64MiB"}] * 4)
        client.submit([{"command": ["true"]}] * min(100_000, int(2000 * seconds)))
        while client.page(state="Running", submission=naps[0]["submission"])["total"] < len(naps):
            time.sleep(0.05)
        measure(dispatcher, [nap["uuid"] for nap in naps], "Running", options.rate, seconds)
        measure(dispatcher, finished, "Complete", options.rate, seconds)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
