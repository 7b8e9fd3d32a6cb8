"""The default policy, through the whole scheduler on the virtual clock."""

import statistics
from pathlib import Path

import pytest

from dispatcher.config.load import parse_config
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy.learning import IdleTimes, SharingRecord
from dispatcher.scheduler.policy.runtimes import Estimate, family_of
from dispatcher.simulation.replay import Saving, Task, replay
from test.support.world import GIB, LARGE, SMALL, sleeper

TYPES = {
    "two": {"VCPUs": 2, "RAM": "8GiB", "Price": 0.1},
    "four": {"VCPUs": 4, "RAM": "16GiB", "Price": 0.2},
    "twelve": {"VCPUs": 12, "RAM": "48GiB", "Price": 0.6},
}
SPOT = TYPES["two"] | {"Preemptible": True, "Price": 0.06}


def tasks(name, count, runtime_s, at=0, every=0, vcpus=1, **fields):
    size = Resources(vcpus * 100, GIB)
    return [
        Task(f"{name}{at}-{n}", name, at + n * every, runtime_s, size, **fields)
        for n in range(count)
    ]


def run(work, types=TYPES, cloud=None, spot_life_s=float("inf"), saving=None, **dispatch):
    containers = {"CloudVMs": {"Driver": "ec2", "MaxInstances": 0} | (cloud or {})}
    body = {"Dispatch": dispatch, "Containers": containers, "InstanceTypes": types}
    work = sorted(work, key=lambda task: task.submit_s)
    return replay(
        work,
        parse_config(body, Path("/nowhere")),
        boot_s=60,
        spot_life_s=spot_life_s,
        saving=saving,
    )


def cost(schedule):
    return (
        sum(v.instance_type.price * (v.destroyed_s - v.created_s) for v in schedule.leases) / 3600
    )


def bought(schedule, since_s=0):
    return [v.instance_type.name for v in schedule.leases if v.created_s >= since_s]


def execution(schedule, task):
    return next(e for e in schedule.executions if e.task == task.id)


def test_a_type_is_chosen_for_the_work_that_it_will_hold():
    work = tasks("align", 30, 1000, vcpus=3) + tasks("align", 8, 1000, at=5000, vcpus=3)
    assert bought(run(work), since_s=5000) == ["twelve"] * 2
    assert bought(run(work, Policy="plain"), since_s=5000) == ["four"] * 8


def test_a_long_container_does_not_strand_a_large_vm():
    [long] = tasks("slow", 1, 20_000, at=30_500)
    work = [*tasks("slow", 1, 20_000), *tasks("wide", 5, 600, every=7500, vcpus=11), long]
    schedule = run(work)
    on = {lease.instance: lease.instance_type.name for lease in schedule.leases}
    assert on[execution(schedule, long).instance] == "two"
    assert any(
        on[e.instance] == "twelve" and e.start_s < 30_500 < e.end_s for e in schedule.executions
    )


@pytest.mark.parametrize(("patience", "waits"), [(0, False), (1, True)])
def test_with_no_patience_any_ready_room_is_taken(patience, waits):
    [long] = tasks("slow", 1, 20_000, at=30_500)
    work = [*tasks("slow", 1, 20_000), *tasks("wide", 5, 600, every=7500, vcpus=11), long]
    assert (execution(run(work, Patience=patience), long).start_s > long.submit_s) is waits


def test_a_short_container_rides_beside_a_long_one():
    [short] = tasks("quick", 1, 30, at=5000)
    schedule = run([*tasks("wide", 1, 20_000, vcpus=11), short])
    assert (bought(schedule), execution(schedule, short).start_s) == (["twelve"], 5000)


def test_a_slot_that_frees_sooner_than_a_vm_boots_is_waited_for():
    work = tasks("step", 10, 100, every=1000, vcpus=2) + tasks("step", 1, 100, at=9140, vcpus=2)
    assert bought(run(work), since_s=9100) == []
    assert bought(run(work, Patience=0), since_s=9100) == ["two"]


@pytest.mark.parametrize(("runtime_s", "least", "most"), [(2, 256, 268), (1000, 500, 512)])
def test_a_burst_of_unknown_length_is_bought_for_step_by_step(runtime_s, least, most):
    schedule = run(tasks("burst", 500, runtime_s))
    assert least <= sum(lease.instance_type.vcpus for lease in schedule.leases) <= most
    assert max(e.start_s for e in schedule.executions) < 180


def test_patience_trades_waiting_for_cost():
    work = tasks("burst", 500, 20)
    eager, usual, patient = (run(work, Patience=patience) for patience in (0, 1, 4))
    waits = [statistics.fmean(e.start_s for e in s.executions) for s in (eager, usual, patient)]
    assert cost(eager) > cost(usual) > cost(patient)
    assert waits[0] < waits[1] < waits[2]


def test_near_the_limit_on_instances_larger_ones_are_bought():
    assert bought(run(tasks("burst", 24, 500), cloud={"MaxInstances": 2})) == ["twelve"] * 2


def idle_times_s(schedule):
    last_end = {e.instance: e.end_s for e in sorted(schedule.executions, key=lambda e: e.end_s)}
    return sorted(round(v.destroyed_s - last_end[v.instance]) for v in schedule.leases)


def test_empty_vms_go_at_once_but_for_the_last_and_a_stated_idle_time_is_obeyed():
    work = tasks("burst", 4, 100, vcpus=2)
    assert idle_times_s(run(work)) == [0, 0, 0, 60]
    assert idle_times_s(run(work, cloud={"TimeoutIdle": "5m"})) == [300] * 4


@pytest.mark.parametrize(("gap_s", "kept_s"), [(10, 10), (200, 0)])
def test_idle_time_follows_how_soon_a_type_was_wanted_again(gap_s, kept_s):
    times = IdleTimes()
    for at in range(0, 10_000, 1000):
        times.emptied("two", at)
        times.wanted("two", at + gap_s)
    assert times.best_s("two", 10_000, miss_s=60) == kept_s


def test_spot_is_spread_over_types_of_about_one_price():
    types = {"a": SPOT, "b": SPOT | {"Price": 0.061}, "dear": SPOT | {"Price": 0.09}}
    work = tasks("job", 10, 5000, every=100, vcpus=2, preemptible=True)
    assert set(bought(run(work, types))) == {"a", "b"}


def test_work_that_preemptions_would_mostly_undo_goes_on_demand():
    types = {"spot": SPOT, "two": TYPES["two"]}
    days = 86_400
    work = [
        *tasks("long", 1, 2 * days, vcpus=2),
        *tasks("long", 1, 2 * days, at=3 * days, vcpus=2, preemptible=True),
        *tasks("short", 2, 600, at=6 * days, every=1000, vcpus=2, preemptible=True),
    ]
    assert bought(run(work, types)) == ["two", "two", "spot", "spot"]
    assert bought(run(work, types, saving=Saving(600, 30, 30))) == ["two", "spot", "spot", "spot"]


def test_work_that_checkpoints_stays_on_spot_and_loses_one_interval_at_most():
    types, work = {"spot": SPOT, "two": TYPES["two"]}, tasks("long", 1, 1e6, preemptible=True)
    schedule = run(work, types, spot_life_s=7200, saving=Saving(60, 3, 5))
    *preempted, last = schedule.executions
    assert len(preempted) > 100 and set(bought(schedule)) == {"spot"}
    assert all(0 <= e.end_s - e.start_s - e.kept_s < 68 for e in preempted)
    kept_s = [e.kept_s for e in preempted if e.kept_s]
    at_work_s = sum(kept_s) + last.end_s - last.start_s
    assert at_work_s == pytest.approx(1e6 + 3 * (1e6 // 60) + 5 * len(kept_s), abs=1)


def test_work_that_never_gets_as_far_as_a_save_still_moves_to_on_demand():
    types, work = {"spot": SPOT, "two": TYPES["two"]}, tasks("long", 1, 1e5, preemptible=True)
    schedule = run(work, types, spot_life_s=100, saving=Saving(5000, 30, 30))
    assert bought(schedule) == ["spot", "spot", "spot", "two"]


@pytest.mark.parametrize("policy", ["thrifty", "plain"])
@pytest.mark.parametrize("first", ["two", "twelve"])
def test_a_large_container_does_not_starve_under_a_stream_of_small_ones(policy, first):
    [large] = tasks("large", 1, 10, at=200, vcpus=12)
    opener = tasks("opener", 1, 100, vcpus=TYPES[first]["VCPUs"])
    stream = tasks("small", 150, 35, at=100, every=20)
    schedule = run([*opener, *stream, large], cloud={"MaxInstances": 1}, Policy=policy)
    assert execution(schedule, large).start_s < 200 + 300 + 35 + 60 + 5
    assert len(schedule.executions) == 152


def test_each_choice_gives_its_reason(world):
    world.new_machines_have(boot_s=60)
    world.start(types={"small": SMALL, "large": LARGE})
    first, machine = world.running(1000, vcpus=3)
    second, _ = world.running(1)
    assert f"for container {first}: of the types that fit" in world.view(machine).reason
    assert "on a new instance" in world.container(second).attempts[0].reason


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("FASTQC (liver_1)", "FASTQC"),
        ("align-NA12878", "align"),
        ("mDiffFit_ID0017", "mDiffFit"),
        ("BOWTIE2_ALIGN", "BOWTIE2_ALIGN"),
        ("17", ""),
        ("S17-align", "align"),
        ("NA12878_L001.align", "align"),
        ("sample3 align", "align"),
        ("2025-03-01-backup", "backup"),
        ("[liver] align", "align"),
        ("align (a (b) c)", "align"),
        ("S17-bowtie2", "bowtie2"),
        ("job17", "job"),
        ("job-3fa85f64-beef-456b-b3fc-2c963f66afa6", "job"),
        ("train-7b", "train-7b"),
        ("train-70b-seed3", "train-70b"),
        ("train_1.5B_4", "train_1.5B"),
        ("7b-train", "7b-train"),
        ("call-30x-S2", "call-30x"),
        ("align-7be41f", "align"),
        ("run star", "run star"),
        ("run fastqc S17", "run fastqc"),
        ("resnet50-train", "resnet50-train"),
        ("выравнивание-17", "выравнивание"),
        ("--", ""),
    ],
)
def test_a_sample_in_a_name_does_not_make_a_family_of_its_own(name, stem):
    assert family_of(sleeper(1, name=name)).name == stem


def test_a_stated_family_is_taken_as_it_is_and_shares_what_was_learnt():
    assert family_of(sleeper(1, name="a", family="v2 (big)")).name == "v2 (big)"
    known = tasks("step", 10, 100, every=1000, vcpus=2)
    for family, more in (("step", []), ("", ["two"])):
        late = tasks("other", 1, 100, at=9140, vcpus=2, family=family)
        assert bought(run(known + late), since_s=9100) == more


def test_doubt_follows_what_sharing_has_saved():
    record = SharingRecord()
    assert record.doubt == 1
    for attempt in "abcd":
        record.started("vm", 2, attempt, alone_price=1, now=0)
    for attempt in "abc":
        record.stopped("vm", attempt, now=100)
    assert record.doubt == 0
    record.stopped("vm", "d", now=400)
    assert record.doubt == 1


@pytest.mark.parametrize(("name", "shares"), [("step", True), ("", False)])
def test_in_doubt_only_named_work_counts_on_one_container_to_keep_a_large_vm(name, shares):
    known = tasks(name, 3, 3000, every=4000)
    [late] = tasks(name, 1, 3000, at=40_000)
    types = {"one": TYPES["two"] | {"VCPUs": 1, "Price": 0.01}, "twelve": TYPES["twelve"]}
    schedule = run([*known, *tasks("wide", 1, 50_000, at=20_000, vcpus=11), late], types)
    assert (execution(schedule, late).start_s == late.submit_s) is shares


@pytest.mark.parametrize("firmness", [0.3, 1, 10])
def test_an_unsure_horizon_agrees_with_sampling(world, firmness):
    estimate, rng = Estimate(4, 0.8), world.rng
    horizons = (100 * (2 * rng.random()) ** (1 / firmness) for _ in range(40_000))
    beyond = statistics.fmean(max(0, rng.lognormvariate(*estimate) - h) for h in horizons)
    assert estimate.beyond_unsure_s(100, firmness) == pytest.approx(beyond, rel=0.05)


def test_the_estimates_agree_with_sampling(world):
    estimate = Estimate(4, 0.8)
    draws = [world.rng.lognormvariate(*estimate) for _ in range(40_000)]
    longest = statistics.fmean(max(draws[n : n + 8]) for n in range(0, len(draws), 8))
    beyond = statistics.fmean(max(0, draw - 100) for draw in draws)
    left = statistics.median(draw - 100 for draw in draws if draw > 100)
    assert (estimate.beyond_s(100), estimate.left_s(100)) == pytest.approx((beyond, left), rel=0.05)
    assert longest <= estimate.longest_s(8) <= 1.25 * longest
