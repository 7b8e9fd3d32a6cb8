"""A start reconciles the stored state with each cloud and its nodes, and `check` can repeat it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from dispatcher.api.core import Core
from dispatcher.api.monitoring import metrics
from dispatcher.api.status.counts import QueueCounts
from dispatcher.model.container import Stream
from dispatcher.model.errors import StorageError
from dispatcher.model.instance import Intent
from dispatcher.model.resources import Resources
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.simulation.link import NEVER, Trip
from dispatcher.simulation.machine import Behaviour
from dispatcher.worker import audit
from test.support.world import CLOUD_VMS, LARGE, SMALL, sleeper

QUIET = {"ProbeInterval": "1h", "SyncInterval": "1h", "TimeoutIdle": "10h", "TimeoutProbe": "10h"}
ONE_LARGE = {"types": {"large": LARGE}, "MaxInstances": 1}
TWO_CLOUDS = {
    "types": {"small": SMALL, "far": LARGE | {"Cloud": "far"}},
    "dispatch": {"Clouds": {"far": CLOUD_VMS}},
}


@pytest.fixture
def saved(monkeypatch):
    """Every write of an instance's record."""
    writes, save = [], SqlRecords.save

    async def spy(records, record):
        await save(records, record)
        writes.append(record)

    monkeypatch.setattr(SqlRecords, "save", spy)
    return writes


def check(world, fix=False):
    if fix:
        world.run(audit.reconcile(world.pool))
    found = world.run(audit.differences(world.queue.unfinished, world.pool))
    return sorted((difference.kind, difference.instance) for difference in found)


def twin(world, machine, **tags):
    """A VM that the dispatcher did not order."""
    tags = machine.tags | {"InstanceSecretHash": f"twin-{len(world.cloud.machines)}"} | tags
    return world.do(world.cloud.launch, replace(machine.order, tags=tags))


def test_nothing_is_bought_before_the_listing_or_placed_before_the_probe(world):
    world.start()
    machine = world.idle_machine()
    world.lose_instance_records()
    world.cloud.link.plan("instances", Trip(back_s=30))
    machine.link.plan("report", Trip(back_s=8))
    world.restart()
    began, uuid = world.now, world.submit(1)
    world.finish()
    assert world.ran_on(uuid) == list(world.cloud.machines) == ["vm-1"]
    assert world.runs(uuid)[0].started_at >= began + 38


def test_a_vm_whose_changeable_tags_differ_is_matched_and_counted_once(world):
    world.start(**ONE_LARGE)
    _, machine = world.running(500, vcpus=3)
    before = world.view(machine).used
    machine.tags |= {"IdleBehavior": "drain", "InstanceType": "other"}
    world.restart(down_s=1)
    world.advance(20)
    [view] = world.do(world.pool.views)
    assert (view.used, view.intent, machine.tags["InstanceType"]) == (before, Intent.RUN, "large")


def test_an_unrecorded_vm_is_imported_only_if_it_bears_our_tag(world):
    world.start()
    machine = world.idle_machine()
    ours, theirs = twin(world, machine), twin(world, machine, InstanceSetID="another")
    world.restart()
    world.until(lambda: world.state(ours) == "idle")
    assert ours.id in {record.instance_id for record in world.run(world.records.live())}
    world.advance(1000)
    assert (world.cloud.live, dict(theirs.link.calls)) == ([theirs], {})


def test_a_reconciliation_that_finds_no_difference_writes_nothing(world, saved):
    world.start(**QUIET)
    world.running(10_000)
    world.advance(5)
    assert saved
    saved.clear()
    tagged, changes = len(world.cloud.link.calls["set_tags"]), []
    world.restart()
    world.queue.subscribe(changes.append)
    world.advance(5)
    assert check(world, fix=True) == []
    assert (saved, changes, len(world.cloud.link.calls["set_tags"])) == ([], [], tagged)


def test_a_pending_destroy_is_reported_and_finished_after_a_restart(world):
    world.start()
    machine = world.idle_machine()
    world.cloud.failure_rates["destroy"] = 1
    world.run(world.pool.kill(machine.id, "test"))
    world.restart()
    assert world.state(machine) == "shutdown"
    world.advance(100)
    world.restart()
    [record] = world.run(world.records.live())
    assert record.shutdown_reason == "killed by the admin: test"
    world.cloud.failure_rates.clear()
    world.finish()
    assert world.run(world.records.live()) == []


def test_a_create_is_stored_before_the_cloud_hears_of_it(world, saved):
    stored_by_then = []
    world.cloud.prepare = lambda machine: stored_by_then.extend(r.token for r in saved)
    world.start()
    _, machine = world.running(1)
    assert stored_by_then == [machine.order.token]


def test_no_records_mean_a_fresh_start_and_an_unreadable_one_is_named(world):
    world.start()
    assert world.do(world.pool.views) == []
    machine = world.idle_machine()
    world.crash()
    spoil = "UPDATE instances SET record = '{'"
    world.run(world._database.transact(lambda connection: connection.exec_driver_sql(spoil)))
    with pytest.raises(StorageError, match=f"database .* damaged .*{machine.order.token}"):
        world.start()
    assert world.cloud.live == [machine]


def test_an_import_of_no_known_type_is_set_aside_and_adds_no_capacity(world):
    world.start()
    machine = world.idle_machine()
    odd = twin(world, machine, InstanceType="unheard-of")
    world.restart()
    uuids = world.submit_all([sleeper(5), sleeper(5)])
    world.finish()
    assert [world.outcomes(uuid) for uuid in uuids] == [["exited"]] * 2
    assert not odd.link.calls["start"]


def test_a_driver_needs_none_of_the_optional_calls(world):
    needed = ("create", "instances", "lookup", "set_tags", "destroy", "close", "connect")
    bare = SimpleNamespace(**{name: getattr(world.cloud, name) for name in needed})
    world.clouds = dict.fromkeys(world.clouds, bare)
    world.start()
    uuid = world.submit(100)
    world.advance(10)
    world.restart()
    world.finish()
    assert world.outcomes(uuid) == ["exited"]


def test_a_failed_listing_removes_nothing(world):
    world.start()
    uuid, machine = world.running(600)
    world.cloud.failure_rates["instances"] = 1
    world.restart()
    world.advance(500)
    assert (world.state(machine), machine.running) == ("running", [uuid])


def test_one_silent_cloud_holds_up_no_other(world):
    far = world.add_cloud("far")
    world.start(**TWO_CLOUDS)
    uuid, _ = world.running(20)
    far.failure_rates["instances"] = 1
    world.restart()
    second = world.submit(1)
    world.until(lambda: not world.queue.unfinished, within_s=60)
    assert world.outcomes(uuid) == world.outcomes(second) == ["exited"]
    stray = twin(world, world.cloud.machines["vm-1"])
    stray.listing_lag_s = 0
    assert check(world) == [("cloud_silent", None), ("instance_unrecorded", stray.id)]


def test_failed_starts_return_exactly_their_own_reservations(world):
    world.start(**ONE_LARGE)
    _, machine = world.running(1000)
    one = world.view(machine).used
    start = machine.start
    machine.start = lambda job: machine.revoke(job.attempt_id) if job.spec.name else start(job)
    *refused, _ = world.submit_all(
        [sleeper(1000, name="a"), sleeper(1000, name="b"), sleeper(1000)]
    )
    world.until(lambda: len(machine.link.calls["start"]) == 4)
    for uuid in refused:
        world.run(world.queue.cancel(uuid, "test"))
    world.advance(20)
    assert (world.view(machine).used, len(machine.running)) == (one.plus(one), 2)


@pytest.mark.parametrize("trip", [Trip(there_s=NEVER), Trip(there_s=5), Trip(back_s=NEVER)])
def test_a_crash_during_a_start_leaks_no_room_and_no_process(world, trip):
    world.start(**ONE_LARGE, TimeoutIdle="10h")
    machine = world.idle_machine()
    machine.link.plan("start", trip)
    uuid = world.submit(30)
    world.advance(1)
    world.restart()
    world.advance(100)
    assert (world.outcomes(uuid), len(world.runs(uuid))) == (["exited"], 1)
    assert (world.view(machine).used, world.do(machine.report).attempts) == (Resources(), [])


def test_a_container_is_collected_and_removed_across_two_restarts(world):
    world.new_machines_have(program=lambda job: Behaviour(100, exit_code=3, stdout=b"out"))
    world.start(TimeoutIdle="10h")
    uuid, machine = world.running(100)
    for _ in range(2):
        world.restart(down_s=10)
        world.advance(10)
    world.advance(100)
    container = world.container(uuid)
    assert (container.exit_code, world.do(machine.report).attempts) == (3, [])
    assert world.run(world.logs.read(container.attempts[0].id, Stream.STDOUT, 0)) == b"out"


def test_gauges_are_right_after_a_restart_before_any_change(world):
    def gauges():
        core = Core(
            lambda: world.config, world.queue, world.scheduler, world.pool, world.queue.cancel, None
        )
        families = world.run(metrics.dispatch_metrics(core, QueueCounts(world.queue)))
        wanted = ("containers_running", "queue_entries", "instances_total", "instances_price")
        return [family for family in families if family.name.endswith(wanted)]

    world.start(**ONE_LARGE)
    world.running(1000, vcpus=3)
    world.submit(1, vcpus=3)
    before = gauges()
    assert len(before) == 4
    world.restart()
    assert gauges() == before


def test_check_finds_nothing_while_work_comes_and_goes(world):
    world.start()
    world.submit_all([sleeper(0.1 * n) for n in range(1, 25)])
    while world.queue.unfinished:
        assert check(world) == []
        world.advance(0.05)


def test_check_lists_each_difference_changes_nothing_and_fix_mends_them(world, saved):
    world.start(types={"small": SMALL}, **QUIET)
    uuids = world.submit_all([sleeper(50_000)] * 5)
    world.until(lambda: sum(len(m.running) for m in world.cloud.live) == 5)
    world.advance(10)
    retagged, vanished, stopped, unheard, emptied = world.cloud.live
    stray = twin(world, retagged)
    retagged.tags["IdleBehavior"] = "hold"
    world.do(vanished.terminate)
    world.do(stopped.stop)
    for machine in unheard, emptied:
        machine.silent = True
        [status] = world.do(machine.report).attempts
        world.do(machine.kill, status.attempt_id)
    world.advance(1)
    unheard.silent = emptied.silent = False
    world.do(emptied.forget, status.attempt_id)
    saved.clear()
    containers = dict(world.queue.unfinished)

    assert check(world) == [
        ("attempt_missing", emptied.id),
        ("instance_missing", vanished.id),
        ("instance_stopped", stopped.id),
        ("instance_unrecorded", stray.id),
        ("node_silent", vanished.id),
        ("node_silent", stopped.id),
        ("result_unheard", unheard.id),
        ("tags", retagged.id),
    ]
    assert (saved, dict(world.queue.unfinished)) == ([], containers)
    assert check(world, fix=True) == []
    world.advance(60)
    assert sum(len(world.runs(uuid)) for uuid in uuids) == 5 + 3


def test_check_shows_a_gap_in_usage_and_fix_closes_it(world):
    world.start(**QUIET)
    _, machine = world.running(1000)
    [worker] = world.pool.workers()
    used = worker.used
    world.scheduling.check = lambda: None
    worker.used = used.plus(used)
    assert check(world) == [("usage", machine.id)]
    assert (check(world, fix=True), worker.used) == ([], used)
