"""An SSH server on loopback in front of one modelled machine."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import socket

import asyncssh

from crunch_run.job import parse_job
from dispatcher.drivers.protocol import Endpoint
from dispatcher.drivers.ssh_packets import drop_decoys
from dispatcher.model.container import Spec, Step, Stream
from dispatcher.model.resources import Resources
from dispatcher.worker.node import Job, NodeError
from dispatcher.worker.ssh import commands

BOOT_PROBE = "has-booted"


class StubServer:
    """It keeps its port until it is closed, so that no client reaches another server there."""

    def __init__(self, machine):
        self.machine = machine
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.endpoint = Endpoint(
            *self._socket.getsockname(), "crunch", "/var/lib/crunch", secret_path="/var/run/secret"
        )
        self._uploaded = set()
        self._connections = []
        self._listening = asyncio.create_task(self._listen())

    async def close(self):
        acceptor = await self._listening
        acceptor.close()
        for connection in self._connections:
            connection.abort()

    async def _listen(self):
        connections = self._connections

        class Server(asyncssh.SSHServer):
            def connection_made(self, connection):
                connections.append(connection)
                # One core serves a whole fleet. OpenSSH sends no decoys either.
                drop_decoys(connection)
                connection.reload_config = lambda: asyncio.sleep(0)  # There is no config file.

        return await asyncssh.listen(
            sock=self._socket,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            authorized_client_keys=asyncssh.import_authorized_keys(self.machine.order.public_key),
            process_factory=self._session,
            encoding=None,
            config=None,
            gss_host=None,
        )

    async def _session(self, process):
        with contextlib.suppress(asyncssh.Error, OSError):
            if self.machine.answers:
                process.exit(await self._execute(process))
            else:
                await process.wait_closed()

    async def _execute(self, process):
        command = process.command
        digest = command.partition("crunch-run~")[2][:64]
        if command == BOOT_PROBE:
            return 0 if self.machine.booted else 1
        if command == commands.read_secret(self.endpoint):
            process.stdout.write(self.machine.order.secret.encode())
            return 0
        if command == commands.upload(self.endpoint, digest):
            self._uploaded.add(hashlib.sha256(await process.stdin.read()).hexdigest())
            return 0
        if command == commands.serve(self.endpoint, digest) and self.machine.has_runner:
            if digest not in self._uploaded:
                return commands.RUNNER_MISSING
            await RunnerSession(self.machine, process).serve()
            return 0
        process.stderr.write(b"command not found\n")
        return 127


class RunnerSession:
    """The runner's end of the wire protocol."""

    def __init__(self, machine, process):
        self._machine = machine
        self._process = process

    async def serve(self):
        self._write({"event": "hello", "protocol": 1})
        self._machine.exit_listeners.append(self._tell_exit)
        self._machine.growth_listeners[self._tell_growth] = {}
        try:
            while line := await self._process.stdin.readline():
                self._receive(json.loads(line))
        finally:
            self._machine.exit_listeners.remove(self._tell_exit)
            del self._machine.growth_listeners[self._tell_growth]

    def _receive(self, request):
        def arrive():
            if not self._machine.answers:
                return None
            try:
                return self._answer(request)
            except NodeError as error:
                return {"error": str(error)}, b""

        def reply(future):
            if future.result():
                fields, payload = future.result()
                self._write({"id": request["id"], **fields}, payload)

        self._machine.link.send(request["op"], arrive).add_done_callback(reply)

    def _answer(self, request):
        machine = self._machine
        match request:
            case {"op": "start"}:
                return {"status": encode(machine.start(decode_job(request)))}, b""
            case {"op": "revoke", "attempt": attempt}:
                return {"status": encode(machine.revoke(attempt))}, b""
            case {"op": "list"}:
                report = machine.report()
                attempts = [encode(status) for status in report.attempts]
                return {"attempts": attempts, "broken": report.broken}, b""
            case {"op": "read", "attempt": attempt, "stream": stream, "offset": offset}:
                chunk = machine.read_log(attempt, Stream(stream), offset)
                return {"bytes": len(chunk)}, chunk
            case {"op": "kill", "attempt": attempt}:
                machine.kill(attempt)
            case {"op": "forget", "attempt": attempt}:
                machine.forget(attempt)
            case _:
                raise NodeError(f"unknown request {request}")
        return {}, b""

    def _tell_exit(self, status):
        self._write({"event": "exit", "status": encode(status)})

    def _tell_growth(self, sizes):
        self._write({"event": "logs", "sizes": {a: [size, 0] for a, size in sizes.items()}})

    def _write(self, message, payload=b""):
        with contextlib.suppress(OSError):
            self._process.stdout.write(json.dumps(message).encode() + b"\n" + payload)


def encode(status):
    return {
        "attempt": status.attempt_id,
        "container": status.container_uuid,
        "phase": status.phase,
        "result": status.result and dataclasses.asdict(status.result),
    }


def decode_job(request):
    job = parse_job(request)
    steps = tuple(Step(tuple(step.command), step.env, step.image) for step in job.steps)
    spec = Spec(steps, Resources(*job.resources), timeout_s=job.timeout_s)
    return Job(job.attempt, job.number, job.container, spec, job.engine, job.kill_grace_s)
