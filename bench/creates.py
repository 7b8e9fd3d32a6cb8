"""From one submit until 200 VMs have been requested of a cloud that takes 2 s for each create.

The driver is `bench.slow_cloud`, found through an entry point. It notes when each call arrives.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from bench.harness import serve, temporary_directory, until
from bench.slow_cloud import CREATE_S, JOURNAL
from dispatcher.drivers.registry import GROUP

VMS = 200
TARGET_S = 30


def add_driver(folder: Path) -> None:
    info = folder / "slow_cloud-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: slow-cloud\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{GROUP}]\nslow = bench.slow_cloud\n")
    paths = [str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def main() -> int:
    with temporary_directory() as folder:
        add_driver(Path(folder))
        with serve(
            Containers={"CloudVMs": {"Driver": "slow", "MaxInstances": VMS}},
            InstanceTypes={"one": {"VCPUs": 1, "RAM": "2GiB", "Price": 0.01}},
        ) as server:
            journal = server.folder / JOURNAL
            submitted_at = time.monotonic()
            server.client.submit([{"command": ["true"]}] * VMS)
            until(lambda: journal.read_text().count("\n") >= VMS, every_s=0.25)
            requested_s = [float(line) - submitted_at for line in journal.read_text().split()]
            first_s, last_s = requested_s[0], requested_s[VMS - 1]
            print(
                f"{VMS} VMs requested in {last_s:.1f} s (target {TARGET_S} s), "
                f"the first after {first_s:.2f} s; each create takes {CREATE_S:g} s"
            )
    return last_s > TARGET_S


if __name__ == "__main__":
    argparse.ArgumentParser("python -m bench.creates", description=__doc__).parse_args()
    sys.exit(main())
