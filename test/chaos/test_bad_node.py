"""A whole service with two nodes. One babbles; only its own container suffers."""

import asyncio
import itertools
import json
from contextlib import suppress

import asyncssh
import pytest

from crunch_run import frames, protocol
from dispatcher.config.load import parse_config
from dispatcher.drivers.loopback.listener import SshListener
from dispatcher.scheduler.staging import stager
from dispatcher.worker.ssh.commands import STREAM_BEGINS
from test.api.conftest import CONTAINERS, TOKEN, gated, serving
from test.support.polling import eventually

pytestmark = pytest.mark.real

HELLO = b'{"event":"hello","protocol":1}\n'
FOUND = frames.pack({"count": 1, "size": 1, "skipped": [], "skipped_count": 0})
SESSION_BYTES_MAX = 32 * 2**20


def flood(first, piece):
    async def babble(session):
        session.stdout.write(first)
        for _ in range(SESSION_BYTES_MAX // 2**15):
            session.stdout.write(piece * (2**15 // len(piece)))
            await session.stdout.drain()
            await asyncio.sleep(0)
        return "the dispatcher kept listening"

    return babble


async def invent_attempts(session):
    """Every answer is well formed, and every listing names attempts that nobody started."""
    session.stdout.write(HELLO)
    numbers, heard = itertools.count(), set()
    while line := await session.stdin.readline():
        request, attempts = json.loads(line), []
        if request["op"] == "list":
            attempts = [protocol.status(f"a{next(numbers)}", "c", "running") for _ in range(2500)]
        status = protocol.status(request.get("attempt"), "c", "running")
        session.stdout.write(
            protocol.encode({"id": request["id"], "attempts": attempts, "status": status})
        )
        heard.add(request.get("attempt"))
        if len(heard) > 4500:
            return "the dispatcher took them all on"


BABBLES = {
    "garbage": ("serve", flood(HELLO, b"\xff\0garbage\n")),
    "a line without end": ("serve", flood(HELLO, b"x")),
    "attempts without end": ("serve", invent_attempts),
    "garbage for inputs": ("stage", flood(STREAM_BEGINS, b"\xff\0garbage\n")),
    "pulses for inputs": ("stage", flood(STREAM_BEGINS, frames.pack({"pulse": "." * 200}))),
    "a header without end": ("collect", flood(STREAM_BEGINS, b"x")),
    "an output without end": (
        "collect",
        flood(
            STREAM_BEGINS + FOUND + frames.pack({"entries": [["", 0o100644, 2**40, 0]]}, b"x"),
            frames.pack({}, b"x" * 1000),
        ),
    ),
}


class BadNode:
    """Takes over one role on the instance of the type `bad`, behind its real SSH server."""

    def __init__(self, role, babble):
        self.role, self.babble = role, babble
        self.listener = None
        self.active = role != "serve"
        self.sessions = 0
        self.complaints = []

    def install(self, monkeypatch):
        honest = SshListener._run

        async def run(listener, session, command):
            description = json.loads((listener._directory / "instance.json").read_text())
            if description["provider_type"] == "bad":
                self.listener = listener
                if self.active and f"--{self.role}" in command:
                    return await self._take_over(session)
            await honest(listener, session, command)

        monkeypatch.setattr(SshListener, "_run", run)

    def turn(self):
        self.active = True
        if self.role == "serve":
            for connection in list(self.listener._connections):
                connection.abort()

    async def _take_over(self, session):
        self.sessions += 1
        with suppress(OSError, asyncssh.Error):
            if complaint := await self.babble(session):
                self.complaints.append(complaint)
            session.exit(1)


def two_nodes(folder):
    """RAM sends a container to the bad node, and CPUs to the good one."""
    (folder / "data").mkdir()
    body = {
        "ManagementToken": TOKEN,
        "Dispatch": {"Listen": "127.0.0.1:0", "StateDir": "state", "StorageRoots": ["data"]},
        "Containers": {
            "CloudVMs": {"MaxInstances": 2, "ProbeInterval": "200ms", "TimeoutProbe": "500ms"}
        },
        "InstanceTypes": {
            "bad": {"VCPUs": 1, "RAM": "32GiB", "Price": 0.1},
            "good": {"VCPUs": 8, "RAM": "8GiB", "Price": 0.1},
        },
    }
    return parse_config(body, folder)


def copier(folder, name, **fields):
    return {
        **gated(folder / "gate", after="cp in out; echo done"),
        "inputs": [{"path": "in", "content": name}],
        "outputs": [{"path": "out", "url": str(folder / "data" / name)}],
        **fields,
    }


@pytest.mark.parametrize("kind", BABBLES)
async def test_a_babbling_node_harms_only_itself(kind, tmp_path, monkeypatch):
    bad = BadNode(*BABBLES[kind])
    bad.install(monkeypatch)
    monkeypatch.setattr(stager, "backoff_s", lambda *_: 0.01)
    victim = copier(tmp_path, "victim", ram="16GiB", max_attempts=1)
    async with serving(two_nodes(tmp_path)) as api:
        victim_path = await api.path_of(victim)
        bystander = await api.running(copier(tmp_path, "early", vcpus=2))

        async def victim_is_there():
            return (await api.json(victim_path))["state"] in ("Running", "Cancelled")

        async def victim_is_over():
            assert not bad.complaints
            return (await api.json(victim_path))["outcome"]

        await eventually(victim_is_there)
        bad.turn()
        (tmp_path / "gate").touch()
        late = await api.finished(copier(tmp_path, "late", vcpus=2))
        early = await api.json(f"{CONTAINERS}/{bystander['uuid']}?wait=60")
        assert await eventually(victim_is_over) == "lost"
        for container in (early, late):
            assert (container["exit_code"], len(container["attempts"])) == (0, 1)
            assert await api.read(f"{CONTAINERS}/{container['uuid']}/logs/stdout") == b"done\n"
        assert early["instance"] == late["instance"]
    assert bad.sessions and not bad.complaints
    stored = {path.name: path.read_text() for path in (tmp_path / "data").iterdir()}
    assert stored == {"early": "early", "late": "late"}
