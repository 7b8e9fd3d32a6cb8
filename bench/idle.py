"""The CPU that a dispatcher with nothing to do takes: with no worker, and with an idle one.

Each is watched for a whole `SyncInterval`, so that a listing is counted, and both at once.
"""

import argparse
import sys
import time

import psutil

from bench.harness import own_cpu_s, serve

WATCH_S = 60
SETTLE_S = 1
TARGET_CORE_SHARE = 0.005


def main() -> int:
    with serve() as empty, serve(Containers={"CloudVMs": {"TimeoutIdle": "1h"}}) as warm:
        warm.finished(warm.client.submit({"command": ["true"]})[0]["uuid"])
        time.sleep(SETTLE_S)
        pids = {"no worker": empty.pid, "one idle loopback worker": warm.pid}
        before_s = {case: own_cpu_s(psutil.Process(pid)) for case, pid in pids.items()}
        time.sleep(WATCH_S)
        shares = {
            case: (own_cpu_s(psutil.Process(pid)) - before_s[case]) / WATCH_S
            for case, pid in pids.items()
        }
        assert [instance["state"] for instance in warm.client.instances()] == ["idle"]
    for case, share in shares.items():
        print(f"Idle, with {case}: {share:.2%} of a core (target {TARGET_CORE_SHARE:.1%})")
    return max(shares.values()) > TARGET_CORE_SHARE


if __name__ == "__main__":
    argparse.ArgumentParser("python -m bench.idle", description=__doc__).parse_args()
    sys.exit(main())
