"""Which attempts have bound which of the node's cores, and so which cores each may run on.

The dispatcher plans the bindings, and numbers the cores from 0. The file exists only while someone
binds. Each supervisor moves its own attempt, when it is woken.
"""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from crunch_run import processes
from crunch_run.errors import StartFailed
from crunch_run.job import Cores
from crunch_run.protocol import Json, Refused, decode, encode
from crunch_run.signals import WAKE
from crunch_run.state.directory import Directory, read_file
from crunch_run.state.pidfile import read_facts, supervisor_in

PIECES = 100
FULL_WEIGHT = 1024
OLD_RUNNER = "an earlier release of the runner"


def weight(cores: Cores) -> int:
    """Only a core that it has in part is contested, so that part sets its CPU shares."""
    rest = sum(pieces for _, pieces in cores) % PIECES
    return (FULL_WEIGHT * rest + PIECES // 2) // PIECES if rest else FULL_WEIGHT


def left_over(count: int, bindings: Iterable[Cores]) -> list[int]:
    """The cores that nobody has bound; failing that, those that nobody has bound whole."""
    taken = _taken(bindings)
    untouched = [n for n in range(count) if not taken[n]]
    return untouched or [n for n in range(count) if taken[n] < PIECES] or list(range(count))


def any_bound(directory: Directory) -> bool:
    return os.access(_path(directory), os.F_OK)


def cpus_for(directory: Directory, own: Cores) -> tuple[int, ...]:
    """In the kernel's numbers, which have gaps if the runner may not use every CPU."""
    cpus = sorted(os.sched_getaffinity(0))
    numbers = [n for n, _ in own] or left_over(len(cpus), _read(directory).values())
    return tuple(cpus[n] for n in numbers)


def bind(directory: Directory, attempt: str, cores: Cores) -> None:
    """No cores is a release. Raise StartFailed if no such node could, and OSError if this can't."""
    count = len(os.sched_getaffinity(0))
    if any(n >= count for n, _ in cores):
        raise StartFailed(f"cpu_bind: this node has {count} cores, fewer than its type's VCPUs")
    try:
        with directory.locked():
            others = _open_attempts(directory)
            others.pop(attempt, None)
            bindings = {name: held for name, held in _read(directory).items() if name in others}
            if cores:
                if not all("sizable" in facts for facts in others.values()):
                    raise Refused(f"{OLD_RUNNER} runs containers here, and cannot move them aside")
                bindings[attempt] = cores
                if max(_taken(bindings.values()).values()) > PIECES:
                    raise Refused("another container has bound these cores")
            _write(directory, bindings)
    except Refused as error:
        raise OSError(errno.EBUSY, f"cpu_bind: {error}") from None
    for supervisor in filter(None, map(supervisor_in, others.values())):
        processes.send(supervisor, WAKE)


def release(directory: Directory, attempt: str) -> None:
    """If this fails, the next change drops the binding, since its attempt is then over."""
    with suppress(OSError):
        if any_bound(directory):
            bind(directory, attempt, ())


def _taken(bindings: Iterable[Cores]) -> Counter[int]:
    taken: Counter[int] = Counter()
    for cores in bindings:
        for number, pieces in cores:
            taken[number] += pieces
    return taken


def _open_attempts(directory: Directory) -> dict[str, Json]:
    every = ((name, read_facts(directory.attempt(name))) for name in directory.attempt_ids())
    boot = processes.boot_id()
    return {name: f for name, f in every if "result" not in f and f.get("boot") == boot}


def _path(directory: Directory) -> str:
    return f"{directory.path}/bindings"


def _read(directory: Directory) -> dict[str, Cores]:
    with suppress(Refused):
        stored = decode(read_file(_path(directory)) or b"{}")
        if stored.get("boot") == processes.boot_id():
            return dict(stored["attempts"])
    return {}


def _write(directory: Directory, bindings: dict[str, Cores]) -> None:
    path = _path(directory)
    if bindings:
        with open(f"{path}.new", "wb") as file:
            file.write(encode({"boot": processes.boot_id(), "attempts": bindings}))
        os.rename(f"{path}.new", path)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)
