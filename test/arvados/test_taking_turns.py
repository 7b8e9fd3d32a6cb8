"""From arvados-dispatch-cloud to us, and back, over real SSH."""

import hashlib
import random
import shlex
from subprocess import DEVNULL

import asyncssh
import pytest

from dispatcher.model.instance import Intent
from dispatcher.simulation.machine import Behaviour
from test.arvados.cluster import KEY, PUBLIC_KEY, StubService, in_state
from test.stubdriver.arvados import ArvadosStubCloud
from test.support.arvados_api import AUTH_UUIDS, ROOT_TOKEN, FakeArvados
from test.support.polling import eventually

PATIENT = dict.fromkeys(["TimeoutBooting", "TimeoutProbe", "TimeoutIdle", "TimeoutTERM"], "10m")
SLOW_SSH = {"TimeoutConnect": "3s", "TimeoutRequest": "3s"}


@pytest.fixture
async def cluster(tmp_path):
    api = FakeArvados()
    async with api.serve() as url, ArvadosStubCloud(random.Random(0), api) as cloud:
        cloud.prepare = lambda machine: vars(machine).update(program=lambda job: Behaviour(600))
        yield api, cloud, StubService(tmp_path, url, cloud, SLOW_SSH, **PATIENT)
        assert not api.mistakes


def let_finish(cloud, uuid):
    [run] = cloud.truth.runs[uuid]
    cloud.machines[run.instance_id].exit(run.job.attempt_id)


async def test_a_start_among_anothers_vms_and_locks_disturbs_no_running_container(cluster):
    api, cloud, service = cluster
    kind = service.config.types["type4"]
    machines = [cloud.launch_foreign(kind, PUBLIC_KEY) for _ in range(4)]
    machines += [cloud.launch_foreign(kind, PUBLIC_KEY, intent) for intent in ("drain", "hold")]
    sound, silent, degraded, retyped, draining, held = machines
    running = [api.add() for _ in machines * 2]
    for uuid, machine in zip(running, machines * 2, strict=True):
        api.lock(uuid)
        cloud.run_foreign(machine, uuid)
    await eventually(lambda: in_state(api, "Running") == running)
    silent.silent, degraded.boot_s = True, 600
    retyped.tags["ArvadosInstanceType"] = "retired"
    awaits_a_boot, dead, new = api.add(), api.add(), api.add()
    api.lock(awaits_a_boot)
    api.lock(dead)
    api.update(dead, state="Running")

    async with service:
        await service.until(lambda: new in in_state(api, "Running"))
        listings = len(cloud.link.calls["instances"])
        await service.until(lambda: len(cloud.link.calls["instances"]) > listings + 10)
        assert in_state(api, "Running") == [*running, dead, new]
        silent.silent = False
        await service.until(lambda: in_state(api, "Running") == [*running, awaits_a_boot, new])
        assert in_state(api, "Cancelled") == [dead]
        assert all(service.scheduling.view.run_of(uuid) for uuid in running)
        for uuid in running:
            let_finish(cloud, uuid)
        await service.until(lambda: cloud.live[:3] == [sound, silent, held])

    assert in_state(api, "Complete") == running
    touched = {path for method, path, _ in api.requests if method != "GET"}
    assert not any(uuid in path for uuid in running for path in touched)
    starts = [uuid for what, uuid, _ in cloud.events if what == "start"]
    assert sorted(starts) == sorted([*running, awaits_a_boot, new])
    assert draining.terminated_at and not any(what == "kill" for what, *_ in cloud.events)


async def test_what_we_leave_can_be_taken_back_by_arvados_rules(cluster):
    api, cloud, service = cluster
    uuids = [api.add(vcpus=vcpus) for vcpus in (16, 16, 1)]
    async with service:
        await service.until(lambda: in_state(api, "Running") == uuids)
        held = cloud.live[0]
        await service.pool.set_intent(held.id, Intent.HOLD)
        await service.until(lambda: held.tags["ArvadosIdleBehavior"] == "hold")
        types = service.config.types

    ours = {"ArvadosInstanceSetID": hashlib.md5(ROOT_TOKEN.encode()).hexdigest()}
    instances = await cloud.instances(ours)
    assert len(instances) == len(cloud.live)
    runner_md5 = hashlib.md5(b"the runner").hexdigest()
    runner = f"/tmp/arvados-crunch-run/crunch-run~{runner_md5}"
    found = []
    for instance in instances:
        tags, at = instance.tags, instance.endpoint
        assert types[tags["ArvadosInstanceType"]].provider_type == instance.provider_type
        assert tags["ArvadosIdleBehavior"] == ("hold" if instance.id == held.id else "run")
        login = {"client_keys": [KEY], "known_hosts": None, "config": None, "agent_path": None}
        async with asyncssh.connect(at.host, at.port, username=at.user, **login) as ssh:
            secret = await ssh.run("sudo -n cat /var/run/arvados-instance-secret", stdin=DEVNULL)
            assert secret.stdout == tags["ArvadosInstanceSecret"]
            checksum = await ssh.run(shlex.join(["md5sum", runner]), stdin=DEVNULL)
            assert checksum.stdout == f"{runner_md5}  {runner}\n"
        found += cloud.runner_of(instance.id).list()
    assert sorted(found) == sorted(uuids) and in_state(api, "Running") == uuids
    assert {api.containers[uuid]["locked_by_uuid"] for uuid in uuids} == {AUTH_UUIDS[ROOT_TOKEN]}
    for uuid in uuids:
        let_finish(cloud, uuid)
    await eventually(lambda: in_state(api, "Complete") == uuids)
