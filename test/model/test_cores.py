import random
from collections import Counter

import pytest

from crunch_run.state.bindings import left_over, weight
from dispatcher.api.intake.requests import parse
from dispatcher.api.intake.specs import NewContainer
from dispatcher.model.cores import copies, plan


def test_a_fraction_takes_whole_cores_and_a_part_of_one_more():
    assert plan(8, (), 120) == ((0, 100), (1, 20))
    assert [weight(plan(8, (), amount)) for amount in (120, 200, 1)] == [205, 1024, 10]


def test_parts_go_to_the_fullest_core_that_holds_them():
    assert plan(4, ((0, 20), (2, 70), (3, 90)), 130) == ((1, 100), (2, 30))
    assert plan(2, ((0, 60), (1, 60)), 50) is None


def test_hundredths_are_exact():
    for hundredths in range(1, 401):
        spec = parse(NewContainer, {"command": ["true"], "vcpus": hundredths / 100}).spec()
        assert sum(pieces for _, pieces in plan(4, (), spec.resources.centi_cpus)) == hundredths


def test_the_unbound_get_the_cores_that_nobody_has_bound():
    assert left_over(8, [[(0, 100)], [(1, 100), (3, 20)]]) == [2, 4, 5, 6, 7]
    assert left_over(2, [[(0, 100), (1, 20)]]) == [1]
    assert left_over(2, [[(0, 100), (1, 100)]]) == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_no_run_of_binds_resizes_and_releases_overcommits_a_core(seed):
    rng = random.Random(seed)
    count, held = rng.randint(1, 12), []
    for _ in range(100):
        amount = rng.choice([rng.randint(5, 99), rng.randint(5, 350), 100, 10**12])
        own = held.pop(rng.randrange(len(held))) if held and rng.random() < 0.5 else ()
        bound = sum(held, ())
        if own:
            assert plan(count, bound, sum(pieces for _, pieces in own), own) == own
        trial, in_a_row = bound, 0
        while more := plan(count, trial, amount):
            trial, in_a_row = trial + more, in_a_row + 1
        assert copies(count, bound, amount) == in_a_row
        chosen = plan(count, bound, amount, own)
        assert bool(chosen) == bool(in_a_row)
        if chosen:
            assert sum(pieces for _, pieces in chosen) == amount
            assert sum(pieces < 100 for _, pieces in chosen) <= 1
            taken = Counter()
            for number, pieces in bound + tuple(dict(sorted(own + chosen)).items()):
                taken[number] += pieces
            assert max(taken.values()) <= 100 and set(taken) <= set(range(count))
            held.append(chosen)
