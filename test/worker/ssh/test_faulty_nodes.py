"""A node that hangs, babbles or answers wrongly costs a NodeError, and nothing more."""

import asyncio
import hashlib
import json
from contextlib import suppress
from dataclasses import replace

import asyncssh
import pytest
from structlog.testing import capture_logs

from dispatcher.drivers.protocol import Endpoint
from dispatcher.model.container import Stream
from dispatcher.worker.node import NodeError, Report
from dispatcher.worker.ssh.dial import CIPHERS
from test.support.polling import eventually
from test.worker.ssh.helpers import KEY, PUBLIC_KEY, job

HELLO = b'{"event":"hello","protocol":1}\n'
EMPTY = b'{"id":ID,"attempts":[],"broken":null}\n'
SECRET_SHA256 = hashlib.sha256(b"the-secret").hexdigest()


class ScriptedHost:
    """Greets with `greeting`, and answers each request with `answer`, ID being its id."""

    def __init__(self):
        self.greeting = HELLO
        self.answer = EMPTY
        self.secret = b"the-secret"
        self.flood = None
        self.commands = []
        self.requests = []

    async def on_session(self, session):
        self.commands.append(session.command.split()[0])
        self.cipher = session.get_extra_info("recv_cipher")
        with suppress(OSError, asyncssh.Error):
            if session.command.startswith("cat "):
                session.stdout.write(self.secret)
                session.exit(0)
            elif session.command == "hang":
                await session.wait_closed()
            elif session.command == "babble":
                await self.babble(session.stdout, b"x" * 1000)
            else:
                await self.serve(session)

    async def serve(self, session):
        session.stdout.write(self.greeting)
        while line := await session.stdin.readline():
            self.requests.append(request := json.loads(line))
            session.stdout.write(self.answer.replace(b"ID", b"%d" % request["id"]))
            if self.flood:
                await self.babble(getattr(session, self.flood[0]), self.flood[1])

    async def babble(self, stream, data):
        for _ in range(2000):
            stream.write(data * (2**15 // len(data)))
            await stream.drain()
            await asyncio.sleep(0)


@pytest.fixture
async def host():
    host = ScriptedHost()
    host_key = asyncssh.generate_private_key("ssh-ed25519")
    server = await asyncssh.listen(
        "127.0.0.1",
        0,
        server_host_keys=[host_key],
        authorized_client_keys=asyncssh.import_authorized_keys(PUBLIC_KEY),
        process_factory=host.on_session,
        encoding=None,
    )
    host.key = host_key.export_public_key().decode().strip()
    host.unproven = Endpoint("127.0.0.1", server.get_port(), "user", "runner")
    host.endpoint = replace(host.unproven, host_key=host.key)
    host.provable = replace(host.unproven, secret_path="/secret")
    yield host
    server.close()


def listing(result=None, **fields):
    status = {"attempt": "a", "container": "c", "phase": "finished", **fields}
    status["result"] = result and {"outcome": "exited", "exit_code": 0, **result}
    return b'{"id":ID,"attempts":[%s]}\n' % json.dumps(status).encode()


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (b"\xff\x00 not json\n", "no JSON object"),
        (b"[1]\n", "no JSON object"),
        pytest.param(b"[" * 100_000 + b"\n", "no JSON object", id="nested"),
        (b'{"id":999}\n', "did not make"),
        (b'{"id":[1]}\n', "did not make"),
        (b'{"id":ID,"bytes":1000000000}\n', "chunk"),
        (b'{"id":ID,"bytes":-1}\n', "chunk"),
        (b'{"id":ID}\n', "attempts"),
        (b'{"id":ID,"error":"disk full"}\n', "could not list: disk full"),
        (b'{"event":"exit","status":7}\n', "bad message"),
        (b'{"event":"exit","status":{"attempt":"a","phase":"running"}}\n', "no result"),
        (listing(), "a result goes with"),
        (listing(phase="dancing"), "phase"),
        (listing(phase="running", attempt="../../x"), "attempt"),
        (listing(phase="running", attempt="a\n"), "attempt"),
        (listing(phase="running", container="\udc80"), "container"),
        (listing({"exit_code": None}), "exit code"),
        (listing({"exit_code": 2**70}), "exit_code"),
        (listing({"runtime_s": float("nan")}), "runtime_s"),
        (listing({"stdout_bytes": -1}), "stdout_bytes"),
    ],
)
async def test_a_bad_answer_is_an_error_and_the_next_call_works(host, nodes, answer, complaint):
    node, heard = nodes.connect(host.endpoint)
    host.answer = answer
    with pytest.raises(NodeError, match=complaint):
        await node.report()
    host.answer = EMPTY
    assert await node.report() == Report([])
    assert not heard.exits


async def test_an_answer_about_another_attempt_is_refused(host, nodes):
    host.answer = b'{"id":ID,"status":{"attempt":"other","phase":"revoked"}}\n'
    with pytest.raises(NodeError, match="other, not mine"):
        await nodes.connect(host.endpoint)[0].revoke("mine")


async def test_login_noise_and_unknown_fields_and_events_are_tolerated(host, nodes):
    host.greeting = b'Welcome!\n\xff{"json":1}\nno newline' + HELLO + b'{"event":"new"}\n'
    host.answer = listing({"new": 1, "message": "a\x1b[2J\nb\udc80"}, newer=[])
    [status] = (await nodes.connect(host.endpoint)[0].report()).attempts
    assert status.result.message == r"a\x1b[2J b\udc80"


@pytest.mark.parametrize(
    ("greeting", "complaint"),
    [
        pytest.param(b"motd\n" * 20_000, "login shell", id="noise"),
        (b'{"event":"hello","protocol":99}\n', "protocol 1"),
    ],
)
async def test_a_wrong_greeting_is_an_error(host, nodes, greeting, complaint):
    host.greeting = greeting
    with pytest.raises(NodeError, match=complaint):
        await nodes.connect(host.endpoint)[0].report()


@pytest.mark.parametrize(
    ("stream", "data", "complaint"),
    [
        ("stdout", b"x", "a line of more than"),
        ("stdout", b'{"event":"new"}\n', "flood of events"),
        ("stderr", b"oh dear, oh dear, oh dear\n", "flood on stderr"),
    ],
)
async def test_endless_output_is_cut_off(host, nodes, stream, data, complaint):
    host.answer, host.flood = b"", (stream, data)
    with capture_logs() as logs, pytest.raises(NodeError, match=complaint):
        await nodes.connect(host.endpoint)[0].report()
    said = [entry["text"] for entry in logs]
    assert len(said) < 100
    assert ("oh dear, oh dear, oh dear" in said) == (stream == "stderr")


async def test_a_babbling_boot_probe_is_cut_off(host, nodes):
    nodes.configure(boot_probe="babble")
    with pytest.raises(NodeError, match="bytes of output"):
        await nodes.connect(host.endpoint)[0].boot_probe()


async def test_a_silent_port_meets_the_handshake_deadline(host, nodes):
    writers = []
    server = await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0)
    nodes.configure(TimeoutConnect="200ms")
    node, _ = nodes.connect(replace(host.endpoint, port=server.sockets[0].getsockname()[1]))
    with pytest.raises(NodeError, match="no SSH handshake"):
        await node.report()
    server.close()
    for writer in writers:
        writer.close()


async def test_a_missing_greeting_meets_its_deadline(host, nodes):
    host.greeting = b""
    nodes.configure(TimeoutRequest="200ms")
    with pytest.raises(NodeError, match="no greeting"):
        await nodes.connect(host.endpoint)[0].report()


async def test_a_hung_boot_probe_meets_its_deadline_and_spares_the_runner(host, nodes):
    node, heard = nodes.connect(host.endpoint)
    await node.report()
    nodes.configure(boot_probe="hang", TimeoutRequest="200ms")
    with pytest.raises(NodeError, match=r"`hang` did not end within 0\.2s"):
        await node.boot_probe()
    nodes.configure()
    await node.report()
    assert (heard.breaks, len(heard.host_keys)) == (0, 1)


async def test_an_unanswered_request_drops_the_channel(host, nodes):
    node, heard = nodes.connect(host.endpoint)
    await node.report()
    host.answer = b'{"id":ID,"bytes":100}\nonly a part'
    nodes.configure(TimeoutRequest="200ms")
    with pytest.raises(NodeError, match="did not answer 'read'"):
        await node.read_log("a", Stream.STDOUT, 0)
    await eventually(lambda: host.requests[-1]["op"] == "read")
    host.answer = EMPTY
    nodes.configure()
    assert await node.report() == Report([])
    assert heard.breaks == 1


async def test_a_cancelled_caller_harms_no_other(host, nodes):
    node, heard = nodes.connect(host.endpoint)
    first, second = (asyncio.create_task(node.report()) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    await second
    third = asyncio.create_task(node.report())
    await asyncio.sleep(0)
    third.cancel()
    assert await node.report() == Report([])
    assert (len(host.requests), heard.breaks) == (3, 0)


@pytest.mark.parametrize("connected", [False, True])
async def test_close_fails_calls_in_flight_and_later_ones(host, nodes, connected):
    host.answer = b""
    node, heard = nodes.connect(host.endpoint)
    call = asyncio.create_task(node.report())
    await eventually(lambda: host.requests) if connected else await asyncio.sleep(0)
    node.close()
    for attempt in (call, node.report(), node.boot_probe()):
        with pytest.raises(NodeError, match="closed"):
            await attempt
    assert heard.breaks == 0


@pytest.mark.parametrize("pinned", [None, PUBLIC_KEY], ids=["new", "changed"])
async def test_a_host_with_the_wrong_secret_is_sent_nothing_else(host, nodes, pinned):
    host.secret = b"another"
    node, heard = nodes.connect(host.provable, secret_sha256=SECRET_SHA256, pinned=pinned)
    for call in (node.start(job("a", "private")), node.boot_probe()):
        with pytest.raises(NodeError, match="wrong secret"):
            await call
    assert (host.commands, heard.host_keys) == (["cat", "cat"], [])


@pytest.mark.parametrize("pinned", [None, PUBLIC_KEY], ids=["new", "changed"])
async def test_the_secret_proves_a_host_key(host, nodes, pinned):
    host.secret = b"Welcome!\nthe-secret\n"
    node, heard = nodes.connect(host.provable, secret_sha256=SECRET_SHA256, pinned=pinned)
    await node.report()
    assert (host.commands, heard.host_keys) == (["cat", "sh"], [host.key])


async def test_a_pinned_key_needs_no_secret(host, nodes):
    await nodes.connect(host.provable, secret_sha256=SECRET_SHA256, pinned=host.key)[0].report()
    assert host.commands == ["sh"]
    assert "gcm" in host.cipher


def test_no_cbc_cipher_is_offered():
    """CBC is what needs the decoy packets that we drop."""
    assert CIPHERS and not [name for name in CIPHERS if "cbc" in name]


@pytest.mark.parametrize(
    ("pinned", "complaint"), [(None, "no secret"), (PUBLIC_KEY, "host key")], ids=["new", "changed"]
)
async def test_a_host_that_cannot_be_proven_is_refused(host, nodes, pinned, complaint):
    with pytest.raises(NodeError, match=complaint):
        await nodes.connect(host.unproven, pinned=pinned)[0].report()
    assert not host.commands


async def test_our_own_users_ssh_files_are_not_used(host, nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text("ProxyCommand false\n")
    (tmp_path / ".ssh/ca-bundle.crt").write_text("-----BEGIN CERTIFICATE-----\n")
    KEY.write_private_key(tmp_path / ".ssh/id_ed25519")
    node, _ = nodes.connect(host.endpoint, key=asyncssh.generate_private_key("ssh-ed25519"))
    with pytest.raises(NodeError, match="refused our SSH key for the user user"):
        await node.report()
