"""How long after the leader dies or freezes a new container starts, with default settings."""

import argparse
import signal
import time
from pathlib import Path

from bench.harness import temporary_directory, until
from dispatcher.client.api import ApiClient
from dispatcher.client.replies import is_final
from test.support.pair import running_pair
from test.support.postgres import running_postgres

TARGET_S = 15


def start_time(client: ApiClient) -> float:
    [container] = client.submit({"command": ["date", "+%s.%N"]})
    until(lambda: is_final(client.get(container["uuid"])), timeout_s=60)
    return float(b"".join(client.log(container["uuid"], "stdout", attempt=1)))


def main() -> None:
    slowest_s = 0.0
    with (
        temporary_directory() as folder,
        running_postgres(fsync=True) as postgres,
        running_pair(Path(folder), postgres.new_database()) as pair,
    ):
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            leader, _ = pair.settled()
            start_time(pair.client)
            struck_at = time.time()
            leader.process.send_signal(fault)
            took_s = start_time(pair.client) - struck_at
            slowest_s = max(slowest_s, took_s)
            print(f"{fault.name}: the next container started after {took_s:.1f} s", flush=True)
            if fault is signal.SIGSTOP:
                leader.process.send_signal(signal.SIGCONT)
            else:
                leader.process.wait()
                leader.start()
        pair.settled()
    if slowest_s > TARGET_S:
        raise SystemExit(f"the slowest takeover was over {TARGET_S} s")


if __name__ == "__main__":
    argparse.ArgumentParser("python -m bench.takeover", description=__doc__).parse_args()
    main()
