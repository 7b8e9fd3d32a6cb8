"""1 GiB on stdout, followed live: its cost to the memory and the API of the dispatcher."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from bench.harness import serve
from dispatcher.client.api import ApiClient
from dispatcher.client.discovery import locator

SIZE = 2**30


def main() -> None:
    with serve() as server, ThreadPoolExecutor(1) as thread:
        server.finished(server.client.submit({"command": ["echo", "warm"]})[0]["uuid"])
        dispatcher = psutil.Process(server.pid)
        before = peak = dispatcher.memory_info().rss
        began = time.monotonic()
        command = ["head", "-c", str(SIZE), "/dev/zero"]
        uuid = server.client.submit({"command": command})[0]["uuid"]
        log = ApiClient(locator(server.config)).log(uuid, "stdout", attempt=1, follow=True)
        followed = thread.submit(sum, map(len, log))
        delays_ms = []
        while not followed.done():
            asked = time.monotonic()
            server.client.get(uuid)
            delays_ms.append(1000 * (time.monotonic() - asked))
            peak = max(peak, dispatcher.memory_info().rss)
            time.sleep(0.02)
        took_s = time.monotonic() - began
        assert followed.result() == server.finished(uuid)["attempts"][0]["stdout_bytes"] == SIZE
    print(f"followed and stored in {took_s:.1f} s; memory: +{(peak - before) / 2**20:.0f} MiB")
    print(f"API: median {statistics.median(delays_ms):.0f} ms, slowest {max(delays_ms):.0f} ms")


if __name__ == "__main__":
    argparse.ArgumentParser("python -m bench.logs", description=__doc__).parse_args()
    main()
