"""Nodes, reached over SSH."""

import asyncio
import hashlib
from collections.abc import Callable

import asyncssh

from crunch_run import bundle
from dispatcher.config.schema import Config
from dispatcher.model.container import Stream
from dispatcher.worker.node import (
    AttemptStatus,
    Duplex,
    Job,
    Node,
    NodeError,
    NodeEvents,
    Report,
    Target,
)
from dispatcher.worker.ssh import commands, wire
from dispatcher.worker.ssh.bastion import Bastions
from dispatcher.worker.ssh.channel import Reply, RunnerChannel, StderrLog
from dispatcher.worker.ssh.confinement import describe_confinement
from dispatcher.worker.ssh.link import Link, SessionRefused, open_link
from dispatcher.worker.ssh.registries import describe_registries
from dispatcher.worker.ssh.sessions import Session
from dispatcher.worker.ssh.shared_call import SharedCall
from dispatcher.worker.ssh.streams import SessionStream, SshDuplex, Turns
from dispatcher.worker.timing import Gate

COMMAND_NOT_FOUND = 127
FIRST_BOOT_UNFINISHED = 75
HANDSHAKES_AT_ONCE = 64
"""Thousands at once, as after a restart, would share the CPU until they all timed out."""
SLOW_HANDSHAKE_S = 1.0


class SshConnector:
    def __init__(
        self,
        key: asyncssh.SSHKey,
        config: Callable[[], Config],
        epoch: int | None = None,
        require_lead: Callable[[], None] = lambda: None,
    ) -> None:
        self.epoch = epoch
        self.require_lead = require_lead
        self.key = key
        self.config = config
        self.bastions = Bastions(key, lambda: config().dispatch.timeout_connect_s)
        self.handshakes = Gate(HANDSHAKES_AT_ONCE, SLOW_HANDSHAKE_S)
        self.runner = bundle.build()
        self.runner_digest = hashlib.sha256(self.runner).hexdigest()

    def __call__(self, target: Target, events: NodeEvents) -> Node:
        return SshNode(self, target, events)


class SshNode:
    """Calls share two sessions, the runner's and a boot probe. Streams take turns at others."""

    def __init__(self, connector: SshConnector, target: Target, events: NodeEvents) -> None:
        self._connector = connector
        self._target = target
        self._events = events
        self._host_key = target.endpoint.host_key or target.pinned_host_key
        self._stderr_log = StderrLog(target.instance_id)
        self._link: Link | None = None
        self._serving: tuple[Link, RunnerChannel] | None = None
        self._closed = False
        self._turns = Turns()
        self._connect = SharedCall(self._open_link)
        self._serve = SharedCall(self._open_channel)
        self._probe = SharedCall(self._run_boot_probe)

    async def boot_probe(self) -> None:
        await self._probe()

    async def report(self, held: bool = False) -> Report:
        return wire.read_report((await self._request("list", held=held)).fields)

    async def start(self, job: Job) -> AttemptStatus:
        settings = self._connector.config().dispatch
        described = wire.describe_job(job) | {"max_log_bytes": settings.max_log_bytes}
        described |= describe_confinement(job.spec, settings)
        if any(step.image for step in job.spec.steps):
            described["registries"] = await describe_registries(job.spec, settings)
        reply = await self._request(
            "start",
            attempt=job.attempt_id,
            container=job.container_uuid,
            job=described,
        )
        return wire.read_status(reply.fields, job.attempt_id)

    async def revoke(self, attempt_id: str) -> AttemptStatus:
        reply = await self._request("revoke", attempt=attempt_id)
        return wire.read_status(reply.fields, attempt_id)

    async def kill(self, attempt_id: str) -> None:
        await self._request("kill", attempt=attempt_id)

    async def read_log(self, attempt_id: str, stream: Stream, offset: int) -> bytes:
        return (await self._request("read", attempt=attempt_id, stream=stream, offset=offset)).body

    async def forget(self, attempt_id: str) -> None:
        await self._request("forget", attempt=attempt_id)

    async def open_stream(self, role: str) -> Duplex:
        while True:
            await self._turns.take(role)
            ended_before = self._turns.ended
            try:
                return await self._begin_stream(role)
            except SessionRefused:
                # Under a low MaxSessions, there is room once another stream has ended.
                if not self._turns.flowing and self._turns.ended == ended_before:
                    raise

    async def _begin_stream(self, role: str) -> Duplex:
        session = SshDuplex(on_end=lambda: self._turns.give_back(role, session))
        digest, epoch = self._connector.runner_digest, self._connector.epoch
        command = commands.stream(self._target.endpoint, digest, role, epoch)
        try:
            self._connector.require_lead()
            serving = self._serving
            link, _ = serving if serving and not serving[1].ended.is_set() else await self._serve()
            async with asyncio.timeout(self._timeout_s):
                await link.begin(session, command)
                if not session.ended.is_set():
                    self._turns.flowing.add(session)
                await session.beginning()
        except BaseException as error:
            session.abort("given up")
            if isinstance(error, TimeoutError):
                raise NodeError(f"a stream did not begin within {self._timeout_s:g}s") from None
            raise
        return SessionStream(session)

    def close(self) -> None:
        self._closed = True
        for call in (self._connect, self._serve, self._probe):
            call.close()
        if self._link is not None:
            self._link.close()
        self._connector.bastions.use(self, None)

    @property
    def _timeout_s(self) -> float:
        return self._connector.config().dispatch.timeout_request_s

    def _tell(self, listener: Callable[..., None], *args: object) -> None:
        # Deferred, so that replies and events keep their order, and so that asyncssh does not
        # take a listener's bug for a fault of the connection.
        asyncio.get_running_loop().call_soon(self._tell_now, listener, *args)

    def _tell_now(self, listener: Callable[..., None], *args: object) -> None:
        if not self._closed:
            listener(*args)

    async def _request(self, op: str, **fields: object) -> Reply:
        serving = self._serving
        if serving is None or serving[1].ended.is_set():
            serving = await self._serve()
        link, channel = serving
        self._connector.require_lead()
        # A node that calls our epoch old fails like any other: it is not trusted to depose us.
        fields["epoch"] = self._connector.epoch
        timeout_s = self._timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await channel.request(op, fields)
        except TimeoutError:
            problem = f"the runner did not answer '{op}' within {timeout_s:g}s"
            link.give_up(channel, problem)
            raise NodeError(problem) from None

    async def _live_link(self) -> Link:
        return self._link if self._link and self._link.alive else await self._connect()

    async def _open_link(self) -> Link:
        async with self._connector.handshakes.turn():
            bastion = self._connector.config().clouds[self._target.cloud].bastion
            self._link = await open_link(
                self._target.endpoint,
                self._connector.key,
                host_key=self._host_key,
                secret_sha256=self._target.secret_sha256,
                connect_timeout_s=self._connector.config().dispatch.timeout_connect_s,
                command_timeout_s=self._timeout_s,
                bastion=self._connector.bastions.use(self, bastion),
            )
        self._host_key = self._link.host_key
        self._tell(self._events.connected, self._host_key)
        return self._link

    async def _run_boot_probe(self) -> None:
        command = self._connector.config().clouds[self._target.cloud].boot_probe_command or "true"
        link = await self._live_link()
        session = await link.run(f"the boot probe `{command}`", command, self._timeout_s)
        if session.exit_status != 0 or session.problem:
            output = wire.last_words(session.stdout)
            printed = f"; it printed: {output}" if output else ""
            raise NodeError(f"the boot probe `{command}` failed: {session.explain_end()}{printed}")

    async def _open_channel(self) -> tuple[Link, RunnerChannel]:
        link = await self._live_link()
        channel, greeted = await self._start_runner(link)
        if not greeted and channel.exit_status == commands.RUNNER_MISSING:
            await self._upload(link)
            channel, greeted = await self._start_runner(link)
        if not greeted:
            raise self._failure("the runner did not start", channel)
        self._serving = link, channel
        return self._serving

    async def _start_runner(self, link: Link) -> tuple[RunnerChannel, bool]:
        channel = RunnerChannel(
            self._stderr_log,
            on_exit=lambda status: self._tell(self._events.exited, status),
            on_break=lambda: self._tell(self._events.disconnected),
        )
        command = commands.serve(self._target.endpoint, self._connector.runner_digest)
        timeout_s = self._timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await link.begin(channel, command)
                return channel, await channel.greeting()
        except TimeoutError:
            link.give_up(channel, f"no greeting within {timeout_s:g}s")
        except NodeError as error:
            link.give_up(channel, str(error))
        return channel, False

    async def _upload(self, link: Link) -> None:
        endpoint = self._target.endpoint
        command = commands.upload(endpoint, self._connector.runner_digest)
        purpose = f"uploading the runner to {endpoint.directory}"
        session = await link.run(purpose, command, self._timeout_s, self._connector.runner)
        if session.exit_status != 0:
            raise self._failure(f"{purpose} failed", session)

    def _failure(self, what: str, session: Session) -> NodeError:
        endpoint = self._target.endpoint
        advice = ""
        if endpoint.sudo and session.exit_status != FIRST_BOOT_UNFINISHED:
            advice = f"; the node needs {endpoint.python}, and sudo without a password"
        elif session.exit_status == COMMAND_NOT_FOUND:
            advice = f"; install {endpoint.python} (3.9 or later) on the node"
        return NodeError(f"{what}: {session.explain_end()}{advice}")
