"""Running an engine's own commands, within a deadline and for as long as someone cares."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from crunch_run.errors import EngineBroken

TICK_S = 0.05
OUTPUT_BYTES = 64 * 1024


class Interrupted(Exception):
    """The caller's `interrupted` said so. Nothing that was started for it still runs."""


class Overdue(Exception):
    pass


class Program(NamedTuple):
    """How to call an engine."""

    name: str
    """docker, podman or apptainer."""
    path: str
    environment: Mapping[str, str]
    """All of it: nothing is inherited."""


class Reply(NamedTuple):
    ok: bool
    output: str
    errors: str


class Deadline(NamedTuple):
    at: float
    interrupted: Callable[[], object]

    def check(self) -> None:
        if self.interrupted():
            raise Interrupted
        if time.monotonic() >= self.at:
            raise Overdue

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left_s, TICK_S))


def run(
    program: Program,
    arguments: Sequence[str],
    deadline: Deadline,
    env: Mapping[str, str] | None = None,
    fds: Sequence[int] = (),
) -> Reply:
    try:
        process = subprocess.Popen(
            [program.path, *arguments],
            env={**program.environment, **(env or {})},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=fds,
            start_new_session=True,
        )
    except OSError as error:
        raise EngineBroken(f"cannot run {program.path}: {error.strerror}") from None
    with process:
        try:
            output, errors = _listen(process, deadline)
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Reply(process.returncode == 0, output, errors)


def _listen(process: subprocess.Popen[bytes], deadline: Deadline) -> list[str]:
    """The ends of stdout and stderr. A helper that the engine leaves may keep the pipes open."""
    heard = {pipe.fileno(): b"" for pipe in (process.stdout, process.stderr) if pipe}
    open_fds = set(heard)
    while True:
        deadline.check()
        ended = process.poll() is not None
        wait_s = 0 if ended else TICK_S if open_fds else 0.001
        ready = select.select(list(open_fds), [], [], wait_s)[0]
        if ended and not ready:
            return [data.decode(errors="replace") for data in heard.values()]
        for fd in ready:
            data = os.read(fd, OUTPUT_BYTES)
            heard[fd] = (heard[fd] + data)[-OUTPUT_BYTES:]
            if not data:
                open_fds.remove(fd)
