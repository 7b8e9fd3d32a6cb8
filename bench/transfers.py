"""Inputs, outputs and a long stdout over OpenSSH on loopback, beside `scp` and `tar` over `ssh`.

Our times run from the submission to the final state, fsyncs included. Those of `scp` and `tar`
include their login and no fsync; they use the same cipher.
"""

import argparse
import asyncio
import getpass
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import asyncssh
import psutil

from bench.harness import PREFIX, Server, disk_directory, serve
from crunch_run.teardown import end_everything
from dispatcher.client.api import ApiClient
from dispatcher.client.discovery import locator
from dispatcher.client.replies import Json
from dispatcher.worker.ssh.dial import CIPHERS
from test.support.sshd import Sshd

MIB = 2**20
SMALL_FILE_BYTES = 4096


@dataclass
class Measure:
    seconds: float = 0
    cpu_s: float = 0
    added_bytes: int = 0
    slowest_reply_s: float = 0


def measure(server: Server, container: Json) -> tuple[Measure, Json]:
    """Runs one container, and meanwhile watches the dispatcher's memory and its API."""
    process, found, over = psutil.Process(server.pid), Measure(), threading.Event()
    os.sync()
    resident, cpu_s = process.memory_info().rss, sum(process.cpu_times()[:2])

    def watch() -> None:
        client = ApiClient(locator(server.config))
        while not over.wait(0.05):
            asked_at = time.monotonic()
            client.instances()
            found.slowest_reply_s = max(found.slowest_reply_s, time.monotonic() - asked_at)
            found.added_bytes = max(found.added_bytes, process.memory_info().rss - resident)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        began = time.monotonic()
        done = server.finished(server.client.submit([container])[0]["uuid"])
        found.seconds = time.monotonic() - began
    finally:
        over.set()
        watcher.join()
    found.cpu_s = sum(process.cpu_times()[:2]) - cpu_s
    if (done["outcome"], done["exit_code"]) != ("exited", 0):
        sys.exit(f"a container ended as {done['outcome']} {done['exit_code']}: {done['message']}")
    return found, done


def timed(script: str) -> float:
    os.sync()
    began = time.monotonic()
    subprocess.run(["bash", "-o", "pipefail", "-c", script], check=True)
    return time.monotonic() - began


def show(name: str, ours: Measure, peer: str = "", peer_s: float = 0) -> None:
    beside = f"; {peer} {peer_s:.2f} s, so {ours.seconds / peer_s:.2f} times" if peer else ""
    print(
        f"{name}: {ours.seconds:.2f} s{beside}; dispatcher: {ours.cpu_s:.2f} s of CPU, "
        f"+{ours.added_bytes / MIB:.0f} MiB, slowest reply {ours.slowest_reply_s * 1000:.0f} ms",
        flush=True,
    )


def both_ways(server: Server, name: str, source: Path, peer: str, there: str, back: str) -> None:
    """`source` goes to the node, where a move makes it the next container's output."""
    kept, returned = source.with_suffix(".kept"), source.with_suffix(".returned")
    peer_s = timed(there)
    inputs = [{"url": str(source), "path": "x"}]
    ours, _ = measure(server, {"command": ["mv", "x", str(kept)], "inputs": inputs})
    show(f"{name}, input", ours, peer, peer_s)
    peer_s = timed(back)
    outputs = [{"path": "x", "url": str(returned)}]
    ours, _ = measure(server, {"command": ["mv", str(kept), "x"], "outputs": outputs})
    show(f"{name}, output", ours, peer, peer_s)
    subprocess.run(["diff", "-rq", source, returned], check=True)


def checkpoints(server: Server, data: Path, mib: int) -> None:
    """The first container saves the large file as it runs, and the second gets it back."""
    saves, at = data / "saves", shlex.quote(str(data))
    checkpoint = {"path": "x", "every": 1, "url": str(saves)}
    script = f"mv {at}/large x; until ls {at}/saves/*.json; do sleep 0.2; done 2>/dev/null"
    for name, command in ("saved", script), ("restored", "test -s x"):
        ours, _ = measure(server, {"command": ["sh", "-c", command], "checkpoint": checkpoint})
        show(f"{mib} MiB, checkpoint {name}", ours)


def compare(server: Server, data: Path, login: str, options: argparse.Namespace) -> None:
    measure(server, {"command": ["true"]})
    rng, at = random.Random(1), shlex.quote(str(data))
    with (data / "large").open("wb") as file:
        for _ in range(options.mib):
            file.write(rng.randbytes(MIB))
    if options.checkpoint:
        return checkpoints(server, data, options.mib)
    there = f"scp -q {login} {at}/large 127.0.0.1:{at}/large.there"
    back = f"scp -q {login} 127.0.0.1:{at}/large.there {at}/large.back"
    both_ways(server, f"{options.mib} MiB", data / "large", "scp", there, back)
    for path in data.iterdir():
        path.unlink()

    for index in range(options.files):
        path = data / "small" / str(index % 100) / str(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.randbytes(SMALL_FILE_BYTES))
    for name in ("there", "back"):
        (data / name).mkdir()
    there = f"tar -C {at}/small -c . | ssh {login} 127.0.0.1 tar -C {at}/there -x"
    back = f"ssh {login} 127.0.0.1 tar -C {at}/there -c . | tar -C {at}/back -x"
    both_ways(server, f"{options.files:,} files", data / "small", "tar", there, back)

    command = ["head", "-c", str(options.stdout_mib * MIB), "/dev/zero"]
    ours, done = measure(server, {"command": command})
    stored_mib = done["attempts"][0]["stdout_bytes"] / MIB
    show(f"{options.stdout_mib} MiB on stdout, {stored_mib:.0f} MiB stored", ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size of the large file")
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--stdout-mib", type=int, default=1024)
    # In a run of its own, since memory that an earlier transfer took would hide what it takes.
    parser.add_argument("--checkpoint", action="store_true", help="only save and restore that file")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=disk_directory()))
    key = asyncssh.generate_private_key("ssh-ed25519")
    sshd = Sshd(folder / "sshd", key.export_public_key().decode(), Subsystem="sftp internal-sftp")
    try:
        asyncio.run(sshd.start())
        (folder / "key").touch(0o600)
        key.write_private_key(folder / "key")
        (folder / "known").write_text(f"[127.0.0.1]:{sshd.port} {sshd.host_key}\n")
        (folder / "data").mkdir()
        login = ["-F", "none", "-i", f"{folder}/key", "-c", CIPHERS[0], "-o", f"Port={sshd.port}"]
        login += ["-o", f"UserKnownHostsFile={folder}/known", "-o", "BatchMode=yes"]
        host = {"Address": f"127.0.0.1:{sshd.port}", "User": getpass.getuser()}
        host |= {"Directory": str(folder / "node"), "Python": sys.executable}
        hosts = {"KnownHosts": str(folder / "known"), "Hosts": [host]}
        with serve(
            Dispatch={
                "StorageRoots": [str(folder / "data")],
                "MaxLogSize": f"{2 * options.stdout_mib}MiB",
                "Clouds": {"lab": {"Driver": "static", "DriverParameters": hosts}},
            },
            Containers={"DispatchPrivateKey": key.export_private_key().decode()},
            InstanceTypes={"host": {"VCPUs": 2, "RAM": "4GiB"}},
            leave_instances=True,
        ) as server:
            compare(server, folder / "data", shlex.join(login), options)
    finally:
        sshd.stop()
        for directory in folder.glob("node/*"):
            end_everything(directory)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
