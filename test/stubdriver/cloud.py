"""The modelled cloud, with every machine behind real SSH. It runs on the real clock."""

from dataclasses import replace

from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.machine import sleep_program
from test.stubdriver.server import StubServer


class StubCloud(ModelCloud):
    def __init__(self, rng):
        super().__init__(rng)
        self._servers = {}

    def launch(self, order):
        machine = super().launch(order)
        self._servers[machine.id] = self.serve(machine)
        return machine

    def serve(self, machine):
        return StubServer(machine)

    def endpoint(self, machine):
        return self._servers[machine.id].endpoint

    async def probes(self, since):
        """By machine: when each probe reached it, on the monotonic clock."""
        return {m.id: [at for at in m.link.calls["list"] if at >= since] for m in self.live}

    async def count_probed(self, since):
        return sum(max(m.link.calls["list"], default=0) >= since for m in self.live)

    async def make_chatty(self, line):
        """The containers of new machines print this each second."""
        self.prepare = lambda machine: setattr(
            machine, "program", lambda job: replace(sleep_program(job), line=line)
        )

    async def starts(self):
        """By attempt: when its command started, on the monotonic clock."""
        return {r.job.attempt_id: r.started_at for runs in self.truth.runs.values() for r in runs}

    async def count_running(self):
        self.truth.check()
        return sum(len(machine.running) for machine in self.live)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        """Apart from `close`, which a dispatcher calls, and after which its instances live on."""
        self.quota = 0
        for server in self._servers.values():
            await server.close()
