"""`--exec`, `--cp`, `--stdin` and `--ports`: one client's visit to a running attempt."""

from __future__ import annotations

import fcntl
import math
import os
import signal
import struct
import subprocess
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from crunch_run import processes
from crunch_run.engines.protocol import EngineBroken, StartFailed
from crunch_run.engines.registry import enter, running_engine
from crunch_run.inside import activity, copy_job, stdin
from crunch_run.inside.guest import Guest
from crunch_run.inside.peer import Gone, Peer
from crunch_run.protocol import Json, Refused, id_field
from crunch_run.signals import WAKE
from crunch_run.state import spares
from crunch_run.state.directory import Directory, try_lock
from crunch_run.state.pidfile import Pidfile, read_facts, supervisor_in
from crunch_run.subreaper import set_subreaper

START_WAIT_S = 20.0
PORTS_WAIT_S = 2.0
LOOK_INTERVAL_S = 0.05
ENDED = "the container has ended"
TIMED_OUT = 124
KILLED = 128 + signal.SIGKILL

T = TypeVar("T")


class Busy(Refused):
    """Worth another try."""


def serve(directory: Directory, role: str) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _leave)
    peer = Peer()
    with suppress(Gone):
        try:
            visit = _Visit(directory, peer)
            if role == "ports":
                peer.send("ports", items=visit.ports())
            else:
                carry_out = {"exec": visit.run_command, "cp": visit.copy, "stdin": visit.feed}[role]
                peer.send("exit", exit_code=carry_out(), **visit.ending)
        except (Refused, StartFailed, EngineBroken, OSError) as error:
            peer.send("error", message=str(error), transient=isinstance(error, Busy))
        peer.flush()
    return 0


def _leave(*_: object) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise Gone


class _Visit:
    def __init__(self, directory: Directory, peer: Peer) -> None:
        self._directory = directory
        self._peer = peer
        self._request = peer.request()
        self._attempt = id_field(self._request, "attempt")
        self._path = directory.attempt(self._attempt)
        self._look_at = 0.0
        self._open = True
        self.ending: Json = {}
        """More to say beside the exit code."""

    def run_command(self) -> int:
        request = self._request
        terminal = request["term"] if request["tty"] else None
        self._hold_the_clock()
        guest = self._once_started(
            partial(Guest, self._directory, self._attempt, request["command"], terminal)
        )
        self._announce()
        set_subreaper(True)
        kills_before = self._oom_kills()
        try:
            with_terminal = terminal is not None
            (self._start_on_terminal if with_terminal else self._start_on_pipes)(guest)
            self._peer.send("taken", total=0)
            code = self._attend(lambda: guest.exit_code, with_terminal, request.get("timeout"))
            if code is None and self._is_open():
                guest.warn()
                self._attend(lambda: guest.exit_code, with_terminal, request["kill_grace_s"])
                code, self.ending = TIMED_OUT, {"end_reason": "timeout"}
            elif code == KILLED and self._oom_kills() > kills_before:
                self.ending = {"end_reason": "oom"}
        finally:
            guest.end(processes.identify(os.getpid()))
        self._drain()
        if code is None:
            raise Refused(ENDED)
        return code

    def ports(self) -> list[Json]:
        """Answers once the command runs, so it also tells that an exec would be taken."""
        reach = partial(enter, self._directory, self._attempt, ["true"], False)
        self._once_started(reach, PORTS_WAIT_S)
        engine = running_engine(self._path)
        return engine.ports() if engine else []

    def copy(self) -> int:
        self._hold_the_clock()
        work = self._once_started(partial(_open_directory, f"{self._path}/work"))
        job = copy_job.CopyJob(work, self._request, "mirrored" in read_facts(self._path))
        try:
            self._start_on_pipes(job, with_input=True)
            self._peer.send("taken", total=0)
            code = self._attend(lambda: job.exit_code)
        finally:
            job.end()
        self._drain()
        if code is None:
            raise Refused(ENDED)
        return code

    def feed(self) -> int:
        """The container's end is no error here: a command need not read all of its input."""
        peer, fifo_path = self._peer, f"{self._path}/{stdin.FIFO}"
        try:
            fifo = self._once_started(partial(os.open, fifo_path, os.O_WRONLY | os.O_NONBLOCK))
            progress = stdin.Progress(self._path)
        except (Refused, OSError):
            if self._is_open(now=True):
                raise Busy("its stdin is not open") from None
            return 0
        if not try_lock(progress.fd):
            raise Busy("another client feeds its stdin")
        state = progress.read()
        if not state.isdigit():
            return 0
        peer.taken, peer.sink = int(state), fifo
        progress.write(stdin.WRITING)
        try:
            peer.send("taken", total=peer.taken)
            while self._is_open() and not peer.input_delivered:
                peer.turn()
        except Gone:
            progress.write(b"%d" % peer.taken)
            raise
        progress.write(stdin.ENDED)
        os.close(fifo)
        if supervisor := supervisor_in(read_facts(self._path)):
            processes.send(supervisor, WAKE)
        return 0

    def _hold_the_clock(self) -> None:
        spares.withhold(self._directory, self._attempt)
        if not activity.attend(self._path):
            raise Refused(f"{ENDED}: it was inactive for too long")

    def _oom_kills(self) -> int:
        with suppress(EngineBroken):
            if engine := running_engine(self._path):
                return engine.oom_kills()
        return 0

    def _is_open(self, now: bool = False) -> bool:
        if now or time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + LOOK_INTERVAL_S
            facts = read_facts(self._path)
            self._open = supervisor_in(facts) is not None and "result" not in facts
        return self._open

    def _once_started(self, reach: Callable[[], T], wait_s: float = START_WAIT_S) -> T:
        """An attempt counts as running a little before its command does."""
        deadline = time.monotonic() + wait_s
        while self._is_open():
            spares.withhold(self._directory, self._attempt)
            try:
                return reach()
            except (StartFailed, FileNotFoundError):
                if time.monotonic() > deadline:
                    raise
            self._peer.turn()
        raise Refused(ENDED)

    def _announce(self) -> None:
        """Have the supervisor end what we start, even if we are killed first."""
        with self._directory.locked():
            if not self._is_open(now=True):
                raise Refused(ENDED)
            with Pidfile.open(self._path) as pidfile:
                if "visited" not in pidfile.facts():
                    pidfile.add(visited=True)

    def _start_on_pipes(self, guest: Guest | copy_job.CopyJob, with_input: bool = False) -> None:
        their_input = subprocess.DEVNULL
        if with_input or self._request["stdin"]:
            their_input, self._peer.sink = os.pipe()
            os.set_blocking(self._peer.sink, False)
        outputs = [os.pipe(), os.pipe()]
        guest.start(their_input, outputs[0][1], outputs[1][1])
        for stream, (ours, theirs) in enumerate(outputs, start=1):
            os.close(theirs)
            os.set_blocking(ours, False)
            self._peer.sources[ours] = stream
        if their_input != subprocess.DEVNULL:
            os.close(their_input)

    def _start_on_terminal(self, guest: Guest) -> None:
        ours, theirs = os.openpty()
        self._peer.on_resize = partial(_resize, ours)
        _resize(ours, self._request)
        guest.start(theirs, theirs, theirs)
        os.close(theirs)
        os.set_blocking(ours, False)
        self._peer.sources[ours] = 1
        self._peer.sink = ours if self._request["stdin"] else None

    def _attend(
        self,
        exit_code: Callable[[], int | None],
        terminal: bool = False,
        limit_s: float | None = None,
    ) -> int | None:
        """None if the container ended first, or the limit passed."""
        peer = self._peer
        deadline = math.inf if limit_s is None else time.monotonic() + limit_s
        while (code := exit_code()) is None and self._is_open() and time.monotonic() < deadline:
            peer.turn(LOOK_INTERVAL_S if peer.sources else 0.005)
            if peer.input_delivered and peer.sink is not None:
                if not terminal:
                    os.close(peer.sink)
                elif not _type_end_of_file(peer.sink):
                    continue
                peer.sink = None
        return code

    def _drain(self) -> None:
        """Send what was written before the end. A writer that would not die is not waited for."""
        peer = self._peer
        peer.sink = None
        while peer.sources:
            if not peer.keeps_up:
                peer.turn()
            elif not peer.turn():
                return


def _open_directory(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _resize(terminal: int, size: Json) -> None:
    fcntl.ioctl(
        terminal, termios.TIOCSWINSZ, struct.pack("4H", size["rows"], size["columns"], 0, 0)
    )


def _type_end_of_file(terminal: int) -> bool:
    """Twice, since the first only hands over a line that has no newline."""
    try:
        os.write(terminal, b"\x04\x04")
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True
