"""Which cores a container that binds gets. Each has 100 pieces, and all sums are of integers."""

from dispatcher.model.resources import CENTI

Cores = tuple[tuple[int, int], ...]
"""A core's number, from 0, and a count of its pieces. Several bindings are joined with `+`."""


def plan(count: int, bound: Cores, centi_cpus: int, own: Cores = ()) -> Cores | None:
    """Whole cores, and the rest on the fullest core that holds it. None if they are not there.

    `bound` is what others have of the `count` cores. It stays on its `own` where it can.
    """
    free, had = _free(count, bound), dict(own)
    whole, rest = divmod(centi_cpus, CENTI)
    empty = sorted((n for n in range(count) if free[n] == CENTI), key=lambda n: -had.get(n, 0))
    if len(empty) < whole:
        return None
    chosen = dict.fromkeys(empty[:whole], CENTI)
    if rest:
        roomy = [n for n in range(count) if free[n] >= rest and n not in chosen]
        if not roomy:
            return None
        chosen[min(roomy, key=lambda n: (n not in had, free[n]))] = rest
    return tuple(sorted(chosen.items()))


def copies(count: int, bound: Cores, centi_cpus: int) -> int:
    """How many times in a row `plan` would succeed."""
    free = _free(count, bound)
    whole, rest = divmod(centi_cpus, CENTI)
    by_whole = free.count(CENTI) // whole if whole else count * CENTI
    if not rest:
        return by_whole
    # Each whole core that a copy takes is lost to the rests.
    return min(by_whole, sum(left // rest for left in free) // (1 + whole * (CENTI // rest)))


def _free(count: int, bound: Cores) -> list[int]:
    free = [CENTI] * count
    for number, pieces in bound:
        # The config may have shrunk its type since.
        if number < count:
            free[number] = max(0, free[number] - pieces)
    return free
