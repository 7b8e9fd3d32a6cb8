"""A restart among many busy VMs, and then the cost of watching them.

The VMs are `test.stubdriver`'s: modelled machines, each behind its own SSH server on loopback, all
in one other process. A first dispatcher, freed of the limit on cloud calls, fills them and is
killed. The second has the default settings, and is the one that is measured. With `--chatty`
each container prints a line a second, and the logs are copied meanwhile.
"""

import argparse
import asyncio
import itertools
import json
import os
import resource
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from bench.harness import COMMAND, own_cpu_s, temporary_directory, until
from dispatcher.client.api import ApiClient
from dispatcher.client.discovery import locator
from dispatcher.drivers.registry import GROUP
from test.stubdriver import remote
from test.stubdriver.server import BOOT_PROBE

CONTAINERS_EACH = 4
WATCH_S = 20
PROBE_GAP_S = 10
USUAL_FILE_LIMIT = 1024
TARGET_VMS = 1000
TARGET_ADOPTION_S = 15
TARGET_CORE_SHARE = 0.15
TARGET_MIB = 300
TARGET_CHATTY_CORE_SHARE = 0.25
TARGET_LOG_LAG_S = 15
LINE = b"x" * 76


class Rig:
    def __init__(self, folder: Path, vms: int) -> None:
        self.folder, self.vms = folder, vms
        self.config = folder / "config.json"
        self._token = secrets.token_hex(24)
        info = folder / "stub_cloud-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: stub-cloud\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{GROUP}]\nstub = {remote.__name__}\n")

    @contextmanager
    def process(self, *command: str) -> Iterator[psutil.Process]:
        """It starts with the soft limit on open files that systemd would give it."""
        paths = os.pathsep.join([str(self.folder), str(Path(__file__).parents[1])])
        limits = USUAL_FILE_LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with subprocess.Popen(
            command,
            # An installed program has its bytecode, so a restart compiles nothing.
            env=os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
        ) as process:
            try:
                yield psutil.Process(process.pid)
            finally:
                process.kill()

    @contextmanager
    def dispatcher(self, dispatch: dict[str, Any], **cloud: Any) -> Iterator[psutil.Process]:
        cloud |= {"Driver": "stub", "MaxInstances": self.vms, "BootProbeCommand": BOOT_PROBE}
        body = {
            "ManagementToken": self._token,
            "SystemLogs": {"LogLevel": "warn"},
            "Dispatch": {"Listen": "127.0.0.1:0", "StateDir": "state"} | dispatch,
            "Containers": {"CloudVMs": cloud},
            "InstanceTypes": {"one": {"VCPUs": CONTAINERS_EACH, "RAM": "16GiB", "Price": 0.2}},
        }
        self.config.write_text(json.dumps(body))
        url = self.folder / "state" / "url"
        url.unlink(missing_ok=True)
        with self.process(*COMMAND, "serve", "--config", str(self.config)) as process:
            until(url.exists, timeout_s=60)
            yield process

    def ask_stub(self, method: str, *arguments: Any) -> Any:
        return asyncio.run(remote.RemoteCloud(self.folder).call(method, *arguments))

    def fill(self) -> None:
        count = self.vms * CONTAINERS_EACH
        with self.dispatcher({"Patience": 0}, MaxCloudOpsPerSecond=0):
            client = ApiClient(locator(self.config))
            for _ in range(CONTAINERS_EACH):
                client.submit([{"command": ["sleep", "86400"]}] * self.vms)
            until(lambda: client.page(state="Running", limit=1)["total"] == count, every_s=0.5)

    def await_adoption(self, since: float) -> None:
        # The stub is asked first: a listing of every instance would slow what is being timed.
        until(lambda: self.ask_stub("count_probed", since) == self.vms, every_s=0.2)
        client = ApiClient(locator(self.config))
        until(lambda: sum(i["state"] == "running" for i in client.instances()) == self.vms)

    def log_lag_s(self) -> float:
        """Of the stored log that is furthest behind its command."""
        lags_s = []
        for attempt, started_at in self.ask_stub("starts").items():
            path = self.folder / "state" / "logs" / attempt[-2:] / f"{attempt}.stdout"
            lines = path.read_bytes().count(b"\n") if path.exists() else 0
            lags_s.append(time.monotonic() - started_at - lines)
        return max(lags_s)


def measure(rig: Rig, stub: psutil.Process, watch_s: float, chatty: bool) -> bool:
    target_share = TARGET_CHATTY_CORE_SHARE if chatty else TARGET_CORE_SHARE
    if chatty:
        rig.ask_stub("make_chatty", LINE)
    rig.fill()
    restarted_at, stub_before_s = time.monotonic(), own_cpu_s(stub)
    with rig.dispatcher({}) as dispatcher:
        start_up_cpu_s = own_cpu_s(dispatcher)
        rig.await_adoption(restarted_at)
        adopted_at, adoption_cpu_s = time.monotonic(), own_cpu_s(dispatcher)
        stub_cpu_s = own_cpu_s(stub) - stub_before_s
        time.sleep(watch_s)
        share = (own_cpu_s(dispatcher) - adoption_cpu_s) / (time.monotonic() - adopted_at)
        mib = dispatcher.memory_info().rss / 2**20
        ended_at, probes = time.monotonic(), rig.ask_stub("probes", restarted_at)
        lag_s = rig.log_lag_s() if chatty else 0
        assert rig.ask_stub("count_running") == rig.vms * CONTAINERS_EACH, "containers were lost"
    gaps_s = [b - a for times in probes.values() for a, b in itertools.pairwise(times)]
    longest_s = max(*gaps_s, *(ended_at - times[-1] for times in probes.values()))
    adoption_s = adopted_at - restarted_at
    print(
        f"{rig.vms:,} VMs with {CONTAINERS_EACH} containers each (targets are for {TARGET_VMS:,})\n"
        f"  adopted {adoption_s:.1f} s after the restart (target {TARGET_ADOPTION_S} s), "
        f"on {adoption_cpu_s:.1f} s of CPU ({start_up_cpu_s:.1f} s to start up), "
        f"and {stub_cpu_s:.1f} s in the stub\n"
        f"  probed every {statistics.mean(gaps_s):.2f} s, by the stub's count "
        f"(target {PROBE_GAP_S} s); the longest gap was {longest_s:.2f} s\n"
        f"  {share:.1%} of a core (target {target_share:.0%}) over {watch_s:g} s, "
        f"and {mib:.0f} MiB (target {TARGET_MIB} MiB)"
    )
    if chatty:
        print(f"  no stored log was over {lag_s:.1f} s behind (target {TARGET_LOG_LAG_S} s)")
    return rig.vms > TARGET_VMS or (
        adoption_s < TARGET_ADOPTION_S
        and statistics.mean(gaps_s) <= PROBE_GAP_S
        and share < target_share
        and lag_s < TARGET_LOG_LAG_S
        and mib < TARGET_MIB
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vms", type=int, default=TARGET_VMS)
    parser.add_argument("--watch", type=float, default=WATCH_S, metavar="SECONDS")
    parser.add_argument("--chatty", action="store_true", help="each prints a line a second")
    options = parser.parse_args(arguments or [])
    if options.watch < 2 * PROBE_GAP_S:
        parser.error(f"--watch must be at least {2 * PROBE_GAP_S}, to see each VM probed twice")
    with temporary_directory() as folder:
        rig = Rig(Path(folder), options.vms)
        with rig.process(sys.executable, "-m", remote.__name__, folder) as stub:
            until((rig.folder / remote.SOCKET).exists, timeout_s=30)
            return not measure(rig, stub, options.watch, options.chatty)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
