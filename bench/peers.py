"""Other ways to run a program many times in a few slots. Each gives the seconds that it took.

Start-up is left out, no output is kept, and any exit code but 0 is an error.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

Run = Callable[[str, int], float | None]
"""Runs a program so many times, and waits. It may return by how many seconds it overslept."""

WARM_UP_RUNS = 64
# HyperQueue listens on every address, and its worker dials the host's name.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c"]
ISOLATED += ['ip link set lo up && hostname localhost && exec "$@"', "sh"]


def warm_up(run: Run) -> None:
    """Also proves that `run` executes its program, once for each time that it is asked to."""
    with tempfile.TemporaryDirectory(prefix="crunch-bench-") as folder:
        program, tally = Path(folder, "count"), Path(folder, "tally")
        program.write_text(f"#!/bin/sh\necho >> '{tally}'\n")
        program.chmod(0o700)
        tally.touch()
        run(str(program), WARM_UP_RUNS)
        if (runs := tally.stat().st_size) != WARM_UP_RUNS:
            raise RuntimeError(f"asked for {WARM_UP_RUNS} runs, and counted {runs}")


@contextmanager
def _xargs(slots: int) -> Iterator[Run]:
    yield partial(_for_each_line, ["xargs", f"-P{slots}", "-n1"])


@contextmanager
def _parallel(slots: int) -> Iterator[Run]:
    # It gives each job a shell, and by default two temporary files for its output.
    command = ["env", "PARALLEL_SHELL=/bin/sh", "parallel", "--plain", "--ungroup", f"-j{slots}"]
    yield partial(_for_each_line, command)


def _for_each_line(command: list[str], program: str, count: int) -> None:
    subprocess.run([*command, program], input=b"x\n" * count, check=True)


@contextmanager
def _hyperqueue(slots: int) -> Iterator[Run]:
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with (
        tempfile.TemporaryDirectory(prefix="crunch-bench-") as folder,
        LocalCluster(folder, WorkerConfig(cores=slots)) as cluster,
    ):
        client = cluster.client()

        def run(program: str, count: int) -> float:
            job = Job(default_workdir=folder)
            for _ in range(count):
                job.program([program], stdout=None, stderr=None)
            # Its client asks only once a second, so the last task to start notes the time.
            mark = Path(folder, "ended")
            job.program(["touch", str(mark)], stdout=None, stderr=None, priority=-1)
            client.wait_for_jobs([client.submit(job)])
            return time.time() - mark.stat().st_mtime

        yield run


@contextmanager
def _dask(slots: int) -> Iterator[Run]:
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=1, threads_per_worker=slots, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):

        def run(program: str, count: int) -> None:
            client.gather(client.map(subprocess.check_call, [program] * count, pure=False))

        yield run


PEERS = {"xargs": _xargs, "hyperqueue": _hyperqueue, "dask": _dask, "parallel": _parallel}
_SERVERS = ("hyperqueue", "dask")


def seconds(peer: str, program: str, count: int, slots: int) -> float:
    """A peer with a server runs in a network namespace that has only loopback."""
    if peer not in _SERVERS:
        with PEERS[peer](slots) as run:
            warm_up(run)
            start_up_s = _timed(run, program, 1)
            return _timed(run, program, count + 1) - start_up_s
    child = subprocess.run(
        [*ISOLATED, sys.executable, "-m", __name__, peer, program, str(count), str(slots)],
        env=os.environ | {"TQDM_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise RuntimeError(f"{peer} failed:\n{child.stderr}")
    return float(child.stdout.splitlines()[-1])


def _timed(run: Run, program: str, count: int) -> float:
    began = time.perf_counter()
    overslept_s = run(program, count) or 0.0
    return time.perf_counter() - began - overslept_s


def _serve_and_time(peer: str, program: str, count: str, slots: str) -> float:
    with PEERS[peer](int(slots)) as run:
        warm_up(run)
        return _timed(run, program, int(count))


if __name__ == "__main__":
    print(_serve_and_time(*sys.argv[1:]))
