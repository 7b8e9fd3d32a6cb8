"""Writes a random reference to data/, and paired reads from it for each row of the sheets.

Files that exist are left alone, so that the work on them can be reused.
"""

import csv
import random
from pathlib import Path

HERE = Path(__file__).parent
BASES = "ACGT"
COMPLEMENT = str.maketrans(BASES, "TGCA")
CHROMOSOME_LENGTHS = {"chr1": 30_000, "chr2": 20_000}
PAIRS = 1000
READ_LENGTH = 100
ERROR_RATE = 0.01


def fastq(rng: random.Random, name: str, strand: str) -> str:
    read = (rng.choice(BASES) if rng.random() < ERROR_RATE else b for b in strand[:READ_LENGTH])
    return f"@{name}\n{''.join(read)}\n+\n{'I' * READ_LENGTH}\n"


def write_reads(genome: dict[str, str], first: Path, second: Path) -> None:
    rng = random.Random(first.name)
    with first.open("w") as forward, second.open("w") as reverse:
        for number in range(PAIRS):
            chromosome = rng.choice(list(genome.values()))
            length = rng.randrange(250, 350)
            start = rng.randrange(len(chromosome) - length)
            fragment, name = chromosome[start : start + length], f"{first.stem}.{number}"
            forward.write(fastq(rng, name, fragment))
            reverse.write(fastq(rng, name, fragment.translate(COMPLEMENT)[::-1]))


def main() -> None:
    rng = random.Random(1)
    genome = {name: "".join(rng.choices(BASES, k=n)) for name, n in CHROMOSOME_LENGTHS.items()}
    (HERE / "data").mkdir(exist_ok=True)
    if not (reference := HERE / "data/reference.fa").exists():
        reference.write_text("".join(f">{name}\n{bases}\n" for name, bases in genome.items()))
    for sheet in "samples.csv", "lanes.csv":
        for row in csv.DictReader((HERE / sheet).read_text().splitlines()):
            first, second = HERE / row["reads_1"], HERE / row["reads_2"]
            if not (first.exists() and second.exists()):
                write_reads(genome, first, second)


if __name__ == "__main__":
    main()
