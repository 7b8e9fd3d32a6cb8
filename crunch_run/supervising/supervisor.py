"""A supervisor: a detached process that sees one attempt after another to its end."""

from __future__ import annotations

import os
import select
import socket
from contextlib import suppress
from typing import NoReturn

from crunch_run.protocol import STREAMS, Json, Refused, result
from crunch_run.signals import Signals
from crunch_run.staging import room
from crunch_run.state import bindings, diagnostics, logs, pidfile, roster, spot, trash
from crunch_run.state.directory import Directory
from crunch_run.state.pidfile import Pidfile
from crunch_run.subreaper import set_subreaper
from crunch_run.supervising import orphans, tasks
from crunch_run.supervising.execution import Execution

# A shorter attempt costs less to repeat after a power cut than to fsync every time.
SYNC_AFTER_S = 1.0


def become_supervisor(directory: Directory, channel: socket.socket) -> NoReturn:
    """For the child of a fork. It exits once it is idle and the channel is closed."""
    try:
        _detach(directory, channel.fileno())
        signals = Signals()
        with roster.enrolled(directory):
            _work(directory, channel, signals)
    except Refused as error:
        diagnostics.leave(directory, str(error))
    except BaseException:
        diagnostics.leave(directory, f"a supervisor failed:\n{diagnostics.trace()}")
    finally:
        os._exit(0)


def _detach(directory: Directory, channel_fd: int) -> None:
    os.setsid()
    os.chdir("/")
    os.umask(0o022)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    with suppress(OSError):
        os.dup2(os.open(directory.errors, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), 2)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd != channel_fd:
            with suppress(OSError):
                os.close(fd)
    set_subreaper(True)


def _work(directory: Directory, channel: socket.socket, signals: Signals) -> None:
    while not signals.terminated:
        if select.select([channel.fileno(), signals.fd], [], [])[0] == [signals.fd]:
            signals.take()
            continue
        received = tasks.receive(channel)
        if received is None:
            return
        task, fds = received
        if task["do"] == "watch_spot":
            # Imported late: an HTTP client would slow the start of every runner.
            from crunch_run.supervising.spot_watch import watch

            return watch(directory)
        if task["do"] == "empty_trash":
            trash.empty(directory)
        elif task["do"] == "tidy":
            room.tidy(directory, task["engine"])
        else:
            ended = _conclude(directory, task, fds[0], signals)
            if (ended["runtime_s"] or 0) >= SYNC_AFTER_S:
                _tell(channel, tasks.FINISHED)
                _sync(directory.attempt(task["attempt"]))
        if not signals.terminated:
            _tell(channel, tasks.READY)


def _conclude(directory: Directory, task: Json, pidfile_fd: int, signals: Signals) -> Json:
    with Pidfile(pidfile_fd) as held:
        if task["do"] == "run":
            ended = Execution(directory, task["job"], held, signals).run()
        else:
            path = directory.attempt(task["attempt"])
            orphans.end(directory, path, held, held.facts()["kill_grace_s"])
            bindings.release(directory, task["attempt"])
            notice = spot.notice(directory)
            ended = notice.result() if notice else result("lost", "its supervisor died")
            ended.update(logs.salvage(directory.attempt(task["attempt"])))
        held.add(result=ended)
    return ended


def _sync(attempt_path: str) -> None:
    for name in (*STREAMS, pidfile.NAME, ".", ".."):
        with suppress(FileNotFoundError):
            fd = os.open(f"{attempt_path}/{name}", os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)


def _tell(channel: socket.socket, news: bytes) -> None:
    with suppress(ConnectionError):
        channel.send(news)
