"""A real `crunch-dispatch serve` on loopback, in a temporary directory."""

import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from dispatcher.client.api import SUBMISSIONS, ApiClient
from dispatcher.client.discovery import locator
from dispatcher.client.replies import Json, is_final
from dispatcher.model.errors import NotFound

COMMAND = [sys.executable, "-m", "dispatcher"]
PREFIX = "crunch-bench-"
IN_MEMORY = ("tmpfs", "ramfs")


def disk_directory() -> str:
    """Where temporary files go. Exits if that is in memory, where an fsync would cost nothing."""
    directory = tempfile.gettempdir()
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", directory], text=True).strip()
    if kind in IN_MEMORY:
        raise SystemExit(
            f"{directory} is on {kind}, where fsync is free, so the times would be too good; "
            "set TMPDIR to a directory on a real disk"
        )
    return directory


def temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=PREFIX, dir=disk_directory())


def until(condition: Callable[[], object], timeout_s: float = 600, every_s: float = 0.05) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s in vain")
        time.sleep(every_s)


def one_instance(slots: int) -> Json:
    """Settings for `serve`: one loopback instance with room for `slots` default containers."""
    return {
        "Containers": {"CloudVMs": {"MaxInstances": 1}},
        "InstanceTypes": {"node": {"VCPUs": slots, "RAM": f"{2 * slots}GiB", "Price": 0.1}},
    }


def own_cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def cpu_s(process: psutil.Process) -> float:
    """With that of the children which it has waited for."""
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:4])
    return 0.0


@dataclass
class Server:
    folder: Path
    config: Path
    pid: int
    client: ApiClient

    def finished(self, uuid: str, every_s: float = 0.05) -> Json:
        until(lambda: is_final(self.client.get(uuid)), every_s=every_s)
        return self.client.get(uuid)

    def stdout(self, uuid: str) -> bytes:
        return b"".join(self.client.log(uuid, "stdout", attempt=1))

    def await_success(self, submission: str, every_s: float = 0.05) -> None:
        """Returns once every container of it has a stored result, which must be exit code 0."""
        progress: Json = {}

        def ended() -> bool:
            progress.update(self.client.call("GET", f"{SUBMISSIONS}/{submission}"))
            return not progress["queued"] + progress["running"]

        until(ended, every_s=every_s)
        if progress["succeeded"] != progress["total"]:
            raise RuntimeError(f"not all succeeded: {progress}")

    def node_processes(self) -> list[psutil.Process]:
        """Runners and supervisors. The latter detach, so they are known by their directory."""
        return [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if process.pid != self.pid
            and str(self.folder) in f"{process.info['cmdline']} {process.info['cwd']}"
        ]


def _kill_instances(client: ApiClient) -> int:
    instances = client.instances()
    for instance in instances:
        if instance["id"] and instance["state"] != "shutdown":
            with suppress(NotFound):
                client.steer_instance(instance["id"], "kill")
    return len(instances)


@contextmanager
def serve(leave_instances: bool = False, **settings: Any) -> Iterator[Server]:
    """Everything not in `settings` has its default, but for the address, token and directory."""
    with temporary_directory() as name:
        folder = Path(name)
        config = folder / "config.json"
        own = {"Listen": "127.0.0.1:0", "StateDir": "state"} | settings.pop("Dispatch", {})
        body = {"ManagementToken": secrets.token_hex(24), "SystemLogs": {"LogLevel": "warn"}}
        config.write_text(json.dumps(body | settings | {"Dispatch": own}))
        process = subprocess.Popen([*COMMAND, "serve", "--config", str(config)])
        try:
            until((folder / "state" / "url").exists, timeout_s=30)
            client = ApiClient(locator(config))
            try:
                yield Server(folder, config, process.pid, client)
            finally:
                for container in client.containers(state="Queued,Locked,Running"):
                    client.cancel(container["uuid"])
                until(lambda: leave_instances or not _kill_instances(client), every_s=1)
        finally:
            process.terminate()
            process.wait()
