"""Makes a variant of a trace or a catalog, to judge the policy on work that it was not tuned on.

    python -m bench.variants trace TRACE.csv --stretch 3 --thin 0.3 --rename --seed 1 > other.csv
    python -m bench.variants catalog CATALOG.csv --scatter 0.2 --seed 1 > prices.csv

The files are plain CSV, with the columns that docs/simulate.md gives. One seed gives one result.
"""

import argparse
import csv
import random
import string
import sys
from collections import defaultdict
from pathlib import Path

Row = dict[str, str]


def thinned(rows: list[Row], share: float, rng: random.Random) -> list[Row]:
    """A task that is left out hands its parents on to its children."""
    kept = {row["id"] for row in rows if rng.random() < share}
    parents = {row["id"]: row.get("after", "").split() for row in rows}

    def ancestors(task: str) -> set[str]:
        return {a for p in parents[task] for a in ({p} if p in kept else ancestors(p))}

    return [
        row | {"after": " ".join(sorted(ancestors(row["id"])))} for row in rows if row["id"] in kept
    ]


def stretched(rows: list[Row], factor: float, scatter: float, rng: random.Random) -> list[Row]:
    """Each runtime is multiplied by `factor`, and by a draw for its name and one for itself."""
    by_name: defaultdict[str, float] = defaultdict(lambda: rng.lognormvariate(0, scatter))

    def runtime_s(row: Row) -> float:
        drawn = by_name[row.get("name", "")] * rng.lognormvariate(0, scatter)
        return float(row["runtime_s"]) * factor * drawn

    return [row | {"runtime_s": f"{runtime_s(row):.3f}"} for row in rows]


def renamed(rows: list[Row], rng: random.Random) -> list[Row]:
    """Each step gets another word, and each task a sample's name in one of the usual styles."""
    styles = ("S{1}-{0}", "{0}_SRR{1:07}", "run {0} sample{1}", "{0} (liver {1})", "{0}.{1}")
    forms: defaultdict[str, tuple[str, str]] = defaultdict(
        lambda: (rng.choice(styles), "".join(rng.choices(string.ascii_lowercase, k=8)))
    )

    def name(row: Row, number: int) -> str:
        style, word = forms[row["name"]]
        return style.format(word, number)

    return [row | {"name": name(row, n)} if row.get("name") else row for n, row in enumerate(rows)]


def repriced(rows: list[Row], scatter: float, rng: random.Random) -> list[Row]:
    """A type's spot price keeps its ratio to its price."""
    found = []
    for row in rows:
        factor = rng.lognormvariate(0, scatter)
        prices = (key for key in ("price", "spot_price") if row.get(key))
        found.append(row | {key: f"{float(row[key]) * factor:.6f}" for key in prices})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.variants",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("kind", choices=("trace", "catalog"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--stretch", type=float, default=1, help="multiplies every runtime")
    parser.add_argument("--scatter", type=float, default=0, help="the sigma of lognormal factors")
    parser.add_argument("--thin", type=float, default=1, help="the share of tasks to keep")
    parser.add_argument("--rename", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with args.file.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if args.kind == "catalog":
        rows = repriced(rows, args.scatter, rng)
    else:
        rows = stretched(thinned(rows, args.thin, rng), args.stretch, args.scatter, rng)
        rows = renamed(rows, rng) if args.rename else rows
    if not rows:
        parser.error("no row is left")
    writer = csv.DictWriter(sys.stdout, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
