"""Keeps what today's code stores, for later code to open: python -m test.formats.freeze FOLDER.

Run it when a stored format gets a new version, with a new folder. Never run it over a released one.
"""

import asyncio
import json
import lzma
import shutil
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from crunch_run import bundle, processes
from crunch_run.state import ledger
from crunch_run.state.pidfile import read_facts
from crunch_run.teardown import end_everything
from dispatcher.config.load import load_config, parse_config
from dispatcher.drivers.protocol import Order
from dispatcher.drivers.registry import open_driver
from dispatcher.service.backup.writing import back_up
from test.crunch_run.client import job
from test.support.daemon import Daemon, gate
from test.support.polling import until

GATED = f"echo before; {gate('go')}; echo after; exit 3"
FINISHED = {"name": "finished", "command": ["echo", "stored"]}
LEASE_TAGS = {"ArvadosInstanceSetID": "a-set"}
NOT_KEPT = ("lock", "url", "ssh_key", "queue.db*", "crunch-run~*", "runners", "transfers")


def static_config(folder):
    """Nothing connects to this host."""
    (folder / "known").touch()
    hosts = {"KnownHosts": "known", "Hosts": [{"Address": "node1.invalid", "User": "crunch"}]}
    clouds = {"lab": {"Driver": "static", "DriverParameters": hosts}}
    types = {"tower": {"VCPUs": 1, "RAM": "2GiB", "Cloud": "lab"}}
    body = {"Dispatch": {"StateDir": "state", "Clouds": clouds}, "InstanceTypes": types}
    return parse_config(body, folder)


def submit_finished(client):
    headers = {"Idempotency-Key": "first"}
    return client._call("POST", "/api/v1/containers", body=[FINISHED], headers=headers)["items"][0]


async def lease_a_host(config):
    driver = open_driver(config, "lab")
    await driver.create(Order(config.types["tower"], LEASE_TAGS, "a-token", "a-secret", "a-key"))
    await driver.close()


def fill(client):
    """Returns the uuid and the attempt's id of each running container, by name."""
    finished = submit_finished(client)
    until(lambda: client.get(finished["uuid"])["state"] == "Complete")
    gated = {"command": ["sh", "-c", GATED], "max_attempts": 1}
    waiting = {"name": "waiting", "command": ["true"], "after_any": ["alive"]}
    client.submit([*({"name": n} | gated for n in ("alive", "uncollected", "rebooted")), waiting])
    until(lambda: client.page(state="Running")["total"] == 3)
    running = list(client.containers(state="Running"))
    return {c["name"]: (c["uuid"], c["attempts"][0]["id"]) for c in running}


def freeze(folder, target):
    daemon, state = Daemon(folder), folder / "state"
    try:
        running = fill(daemon.client)
        [instance] = state.glob("loopback/*/*")
        daemon.client.steer_instance(instance.name, "hold")
        until(lambda: '"hold"' in (instance / "instance.json").read_text())
    finally:
        daemon.stop(signal.SIGKILL)
    runner = instance / "runner"
    attempts = {name: runner / "attempts" / attempt for name, (_, attempt) in running.items()}
    until(lambda: all((path / "stdout").exists() for path in attempts.values()))
    (attempts["uncollected"] / "work/go").touch()
    until(lambda: "result" in read_facts(attempts["uncollected"]))
    asyncio.run(lease_a_host(static_config(folder)))
    kept = target / "state"
    shutil.copytree(state, kept, ignore=shutil.ignore_patterns(*NOT_KEPT))
    end_everything(runner)

    # A process cannot be kept, so the test starts this one again, with the runner of its day.
    uuid, attempt = running["alive"]
    kept_runner = kept / runner.relative_to(state)
    shutil.rmtree(kept_runner / "attempts" / attempt)
    for bucket in (kept_runner / "ledger").iterdir():
        bucket.write_text(bucket.read_text().replace(f"\n{attempt} {ledger.USED}", ""))
    (target / "start.json").write_text(json.dumps(job(attempt, GATED) | {"container": uuid}) + "\n")
    (target / "crunch-run.xz").write_bytes(lzma.compress(bundle.build()))
    shutil.copy(daemon.config, target)

    (state / "ssh_key").unlink()
    back_up(load_config(daemon.config), target / "backup.zip", with_logs=True, overwrite=False)
    with closing(sqlite3.connect(state / "queue.db")) as database:
        (target / "queue.sql").write_text("\n".join(database.iterdump()) + "\n")
        [[record]] = database.execute("SELECT record FROM instances")
    description = json.loads((runner.parent / "instance.json").read_text())
    blanks = {
        json.dumps(description["host_private_key"])[1:-1]: "@HOST_PRIVATE_KEY@",
        json.loads(record)["host_key"]: "@HOST_KEY@",
        description["authorized_key"]: "@AUTHORIZED_KEY@",
        processes.boot_id(): "00000000-0000-0000-0000-000000000000",
    }
    for path in [target / "queue.sql", *filter(Path.is_file, kept.rglob("*"))]:
        text = path.read_text()
        for value, blank in blanks.items():
            text = text.replace(value, blank)
        path.write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(scratch), Path(sys.argv[1]))
