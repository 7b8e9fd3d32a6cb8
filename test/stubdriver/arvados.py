"""The stub cloud, with Arvados's compute image on every machine."""

import asyncio
import hashlib
import re
import shlex
from dataclasses import replace

from dispatcher.drivers.protocol import Order
from dispatcher.worker.arvados.commands import WATCH
from test.stubdriver.arvados_runner import StubRunner
from test.stubdriver.cloud import StubCloud
from test.stubdriver.server import BOOT_PROBE, StubServer
from test.support.arvados_api import ROOT_TOKEN


class ArvadosStubCloud(StubCloud):
    def __init__(self, rng, api):
        super().__init__(rng)
        self.api = api
        self.setup_s = 0.0
        """How long a runner takes from Locked to Running."""
        self.events = []
        """Each runner's start, kill and exit, with its uuid and its machine's id."""

    def serve(self, machine):
        return ArvadosServer(machine, StubRunner(machine, self))

    def launch_foreign(self, kind, public_key, idle_behavior="run"):
        """As arvados-dispatch-cloud would."""
        secret = f"{self._rng.getrandbits(160):040x}"
        tags = {
            "ArvadosInstanceSetID": hashlib.md5(ROOT_TOKEN.encode()).hexdigest(),
            "ArvadosInstanceType": kind.name,
            "ArvadosIdleBehavior": idle_behavior,
            "ArvadosInstanceSecret": secret,
        }
        return self.launch(Order(kind, tags, "", secret, public_key))

    def run_foreign(self, machine, uuid):
        assert self.runner_of(machine.id).detach(uuid)

    def runner_of(self, instance_id):
        return self._servers[instance_id].runner


class ArvadosServer(StubServer):
    """Plays our shell scripts by their names; test/worker/arvados runs the real ones."""

    def __init__(self, machine, runner):
        super().__init__(machine)
        self.endpoint = replace(self.endpoint, sudo=True)
        self.runner = runner
        self._files = {}
        self._open = {}
        self._used = set()
        self._term = None

    async def close(self):
        self.runner.close()
        await super().close()

    async def _execute(self, process):
        if process.command == WATCH:
            return await self._watch(process)
        stdin = await process.stdin.read()
        match shlex.split(process.command):
            case [command] if command == BOOT_PROBE:
                return 0 if self.machine.booted else 1
            case ["sudo", "-n", "cat", "/var/run/arvados-instance-secret"]:
                process.stdout.write(self.machine.order.secret.encode())
            case ["md5sum", path]:
                if path not in self._files:
                    return 1
                process.stdout.write(f"{self._files[path]}  {path}\n".encode())
            case ["sudo", "-n", "sh", "-c", _, "upload", path, _]:
                self._files[path] = hashlib.md5(stdin).hexdigest()
            case ["sh", "-c", script, name, _, *arguments] if self._can_run(script):
                reply = self.machine.link.send(
                    "list" if name == "survey" else name,
                    lambda: self.machine.answers and self._play(name, stdin, *arguments),
                )
                closed = asyncio.ensure_future(process.wait_closed())
                await asyncio.wait([reply, closed], return_when=asyncio.FIRST_COMPLETED)
                if not (reply.done() and reply.result()):
                    await closed
                    return 1
                status, lines = reply.result()
                process.stdout.write("".join(f"{line}\n" for line in lines).encode())
                return status
            case _:
                process.stderr.write(b"command not found\n")
                return 127
        return 0

    def _can_run(self, script):
        deployed = re.findall(r"sudo -n '([^']+~(\w+))'", script)
        return self.machine.has_runner and all(self._files.get(p) == md5 for p, md5 in deployed)

    def _play(self, name, stdin, term, attempt=None, uuid=None):
        if name in ("survey", "revoke", "start") and term not in self._used:
            self._term = term
            self._used.add(term)
        if name == "start" and term == self._term and attempt not in self._used:
            self._used.add(attempt)
            self._open[uuid] = attempt
            if not stdin:  # The dispatcher stopped before it had sent the config.
                return 1, []
            self.runner.check_config(uuid, stdin)
            if not self.runner.detach(uuid):
                return 1, []
        elif name == "revoke":
            self._used.add(attempt)
        elif name == "kill":
            marker = f"{self._open[uuid]}.{uuid}" if uuid in self._open else ""
            if marker == attempt and uuid in self.runner.list():
                self.runner.kill(uuid)
        elif name == "forget":
            self._open = {uuid: held for uuid, held in self._open.items() if held != attempt}
        markers = [f"{attempt}.{uuid}" for uuid, attempt in self._open.items()]
        return 0, markers + (self.runner.list() if name in ("survey", "revoke") else [])

    async def _watch(self, process):
        def tell(line):
            if self.machine.answers and not process.is_closing():
                process.stdout.write(line)

        while line := await process.stdin.readline():
            if lock := self.runner.locks.get(line.decode().strip()):
                lock.task.add_done_callback(lambda _, line=line: tell(line))
            else:
                tell(line)
        return 0
