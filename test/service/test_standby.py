"""Real processes on real PostgreSQL. `bench/takeover.py` has the time that a takeover takes."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher.client.api import ApiClient
from dispatcher.client.errors import Unreachable
from dispatcher.client.leader import Role
from dispatcher.client.replies import is_final
from dispatcher.client.transport import ServerAddress
from test.support.daemon import cli, gate, start
from test.support.pair import TOKEN, running_pair
from test.support.polling import until

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def pair(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with running_pair(folder, postgres.new_database(), Lease="3s") as pair:
        yield pair
    for member in pair.members:
        assert postgres.password not in member.log.read_text()
        assert "Traceback" not in member.log.read_text()


def noting(path, number, then="true"):
    return {"command": ["sh", "-c", f"echo {number} >> {path}; {then}"], "ram": "64MiB"}


def noted(path):
    return sorted(map(int, path.read_text().split())) if path.exists() else []


def all_succeed(client, containers):
    for container in containers:
        until(lambda uuid=container["uuid"]: is_final(client.get(uuid)))
        assert client.get(container["uuid"])["exit_code"] == 0


def test_a_standby_says_why_and_purge_is_refused(pair):
    leader, standby = pair.settled()
    with pytest.raises(Unreachable, match="standing by: another dispatcher holds the lease"):
        ApiClient(lambda: ServerAddress(standby.url, TOKEN), patience_s=0).instances()
    elsewhere = json.loads(leader.config.read_text())
    elsewhere["Dispatch"]["StateDir"] = "elsewhere"
    config = leader.config.with_name("elsewhere.json")
    config.write_text(json.dumps(elsewhere))
    assert b"holds the lease" in cli("purge", "--yes", "--config", config).stderr
    assert cli("cloudtest", "--config", leader.config).returncode == 0


def test_a_killed_leaders_work_goes_on_and_it_returns_as_a_standby(pair, tmp_path, monkeypatch):
    leader, standby = pair.settled()
    starts, go = tmp_path / "starts", tmp_path / "go"
    containers = pair.client.submit([noting(starts, n, gate(go)) for n in range(8)])
    until(lambda: len(noted(starts)) == 4)
    leader.kill()
    go.touch()
    all_succeed(pair.client, containers)
    assert noted(starts) == list(range(8))

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0crunch-standby-{os.getpid()}")
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@crunch-standby-{os.getpid()}")
        leader.start()
        assert systemd.recv(1000).startswith(b"READY=1\nSTATUS=Standing by")
    assert pair.settled() == (standby, leader)


def test_a_frozen_leader_is_replaced_and_starts_nothing_when_woken(pair, tmp_path):
    leader, standby = pair.settled()
    starts, go, later = tmp_path / "starts", tmp_path / "go", tmp_path / "later"
    script = f"echo before; {gate(go)}; echo after"
    run = start("run", "--", "sh", "-c", script, env=os.environ | pair.environment)
    try:
        assert run.stdout.readline() == b"before\n"
        # When it wakes, the old leader hears of free slots, and remembers containers that wait.
        jobs = [noting(starts, n, gate(go if n < 3 else later)) for n in range(10)]
        containers = pair.client.submit(jobs)
        until(lambda: len(noted(starts)) == 3)
        leader.process.send_signal(signal.SIGSTOP)
        go.touch()
        assert (run.communicate(timeout=45)[0], run.returncode) == (b"after\n", 0)
        until(lambda: len(noted(starts)) == 7)
    finally:
        run.kill()
        leader.process.send_signal(signal.SIGCONT)
    until(lambda: leader.role() is Role.STANDBY)
    assert noted(starts) == list(range(7))
    later.touch()
    all_succeed(pair.client, containers)
    assert noted(starts) == list(range(10))
    [stored] = leader.config.parent.glob("state/loopback/*/*/runner/epoch")
    epochs = [json.loads(line).get("epoch", 0) for line in standby.log.read_text().splitlines()]
    assert int(stored.read_text()) >= max(epochs) > 0


def test_postgres_crashes_and_restarts_under_load_and_nothing_is_lost(pair, postgres, tmp_path):
    pair.settled()
    starts, before = tmp_path / "starts", pair.client.page(limit=1)["total"]
    jobs = [noting(starts, n, "sleep 0.05") for n in range(120)]
    with ThreadPoolExecutor(2) as clients:
        replies = clients.map(pair.client.submit, jobs)
        until(lambda: len(noted(starts)) >= 5)
        postgres.stop(crash=True)
        postgres.start()
        until(lambda: len(noted(starts)) >= 40)
        postgres.stop()
        until(lambda: all(member.role() is Role.STANDBY for member in pair.members))
        postgres.start()
        all_succeed(pair.client, [container for [container] in replies])
    assert noted(starts) == list(range(120))
    assert pair.client.page(limit=1)["total"] == before + 120
