"""How long `ls` and `run --local -- true` take, from the start of the process to its end."""

import argparse
import compileall
import statistics
import subprocess
import sys
import time

import crunch_run
import dispatcher
from bench.harness import COMMAND, serve

TARGETS_MS = {"ls": 300, "run --local -- true": 2000}
CONTAINERS = 100


def times_ms(arguments: list[str], rounds: int) -> list[float]:
    values = []
    for _ in range(rounds):
        began = time.perf_counter()
        subprocess.run([*COMMAND, *arguments], stdout=subprocess.DEVNULL, check=True)
        values.append(1000 * (time.perf_counter() - began))
    return values


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument(
        "--no-compile", action="store_true", help="do not first write bytecode, as pip install does"
    )
    options = parser.parse_args()
    if not options.no_compile:
        for package in (dispatcher, crunch_run):
            compileall.compile_dir(package.__path__[0], quiet=1)
    with serve() as server:
        containers = server.client.submit([{"command": ["true"]}] * CONTAINERS)
        server.await_success(containers[0]["submission"])
        figures = {"ls": times_ms(["ls", "--config", str(server.config)], options.rounds)}
    figures["run --local -- true"] = times_ms(["run", "--local", "--", "true"], options.rounds)
    for name, values in figures.items():
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"{name}: median {statistics.median(values):.0f} ms ({spread}), of {len(values)}")
    return any(statistics.median(figures[name]) >= most for name, most in TARGETS_MS.items())


if __name__ == "__main__":
    sys.exit(main())
