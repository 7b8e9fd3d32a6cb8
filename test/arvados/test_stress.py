"""The stress test on the Arvados queue, with restarts and 503s."""

import random

import pytest

from dispatcher.drivers.protocol import NoCapacity
from dispatcher.model.container import Outcome
from test.arvados.cluster import StubService, in_state
from test.stubdriver.arvados import ArvadosStubCloud
from test.stubdriver.faults import StressFaults
from test.support.arvados_api import FakeArvados
from test.support.world import GIB
from test.test_stress import ATTEMPTS, TICK_S

# The fake shares our thread, and each probe is an SSH command.
SETTINGS = {"PollInterval": "500ms", "ProbeInterval": "100ms", "TimeoutBooting": "1s"}


@pytest.mark.real
@pytest.mark.parametrize("seed", [0])
async def test_every_container_runs_once_and_no_vm_is_left(seed, tmp_path, fair_clock):
    rng, api = random.Random(seed), FakeArvados(max_attempts=ATTEMPTS)
    for i in range(200):
        api.add(priority=i % 20 + 1, vcpus=i % 8 + 1, ram=(i % 3 + 1) * GIB)

    def left():
        return len(in_state(api, "Queued", "Locked", "Running"))

    inherited = 0
    async with api.serve() as url, ArvadosStubCloud(rng, api) as cloud:
        faults = StressFaults(cloud, rng, TICK_S)
        cloud.setup_s = 10 * TICK_S
        for mark in rng.randrange(130, 170), rng.randrange(80, 120), rng.randrange(30, 70):
            async with StubService(tmp_path, url, cloud, **SETTINGS) as service:
                await service.until(lambda mark=mark: left() <= mark + 20)
                api.overload()
                await service.until(lambda: service.scheduling.view.max_concurrent())
                await service.until(lambda mark=mark: left() <= mark and in_state(api, "Locked"))
            inherited += len(in_state(api, "Locked", "Running"))
        async with StubService(tmp_path, url, cloud, **SETTINGS) as service:
            await service.until(lambda: not left())
            await service.until(lambda: not cloud.live and not service.pool.views())

    cloud.truth.check_all_returned()
    for uuid, container in api.containers.items():
        runs = cloud.truth.runs[uuid]
        assert len(runs) == 1, container
        [run] = runs
        if container["state"] == "Cancelled":
            # It crashed, or its VM fell silent: none was cancelled while its runner was at work.
            assert run.outcome is Outcome.LOST or cloud.machines[run.instance_id].silent
        else:
            assert (run.outcome, run.exit_code) == (Outcome.EXITED, container["exit_code"])
    assert set(faults.fired) == {"silent", "has_runner", "broken", "crash", "stale"}
    assert inherited and cloud.errors[NoCapacity]
    assert not api.mistakes
