"""`python -m dispatcher.simulation.faults --seeds 0-9999 --jobs 2`"""

import argparse
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from multiprocessing import Pool

from dispatcher.service.logging import configure_logging
from dispatcher.simulation.faults.history import Fault
from dispatcher.simulation.faults.trial import TrialResult, play

_SEEDS_FOR_EVERY_FAULT = 200
"""In so many, a fault that never fires is dead."""


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    if not (chosen := range(int(first), int(last or first) + 1)):
        raise ValueError(text)
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dispatcher.simulation.faults",
        description="Run the scheduler, pool and queue under seeded faults; check the promises.",
    )
    parser.add_argument("--seeds", type=seeds, default="0-199", help="N or FIRST-LAST")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    parser.add_argument("--story", action="store_true", help="print each seed's whole history")
    parser.add_argument("--keep-going", action="store_true", help="go on past a failing seed")
    options = parser.parse_args()
    fired: Counter[Fault] = Counter()
    failed, runs = [], 0
    for result in _results(options.seeds, options.jobs, options.story):
        fired += result.fired
        runs += result.runs
        if result.story:
            print(f"seed {result.seed}, history {result.digest}:\n{result.story}")
        if result.failure:
            print(f"seed {result.seed} FAILED: {result.failure}", flush=True)
            failed.append(result.seed)
            if not options.keep_going:
                return 1
    for fault in Fault:
        print(f"{fired[fault]:>10,}  {fault}")
    print(f"{len(options.seeds):,} seeds, {runs:,} runs, {len(failed):,} failed", *failed)
    dead = [fault for fault in Fault if not fired[fault]]
    if dead and len(options.seeds) >= _SEEDS_FOR_EVERY_FAULT:
        print("never fired:", "; ".join(dead))
        return 1
    return int(bool(failed))


def _results(chosen: range, jobs: int, story: bool) -> Iterator[TrialResult]:
    quieten, one = partial(configure_logging, "fatal", "json"), partial(play, whole_story=story)
    gc.freeze()  # Or each collection would walk all that was imported.
    if jobs <= 1:
        quieten()
        yield from map(one, chosen)
        return
    with Pool(jobs, quieten) as pool:
        yield from pool.imap(one, chosen, chunksize=5)


if __name__ == "__main__":
    sys.exit(main())
