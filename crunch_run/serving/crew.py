"""The supervisors that this process forked, each reused for task after task."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from crunch_run import processes
from crunch_run.processes import Process
from crunch_run.protocol import Json
from crunch_run.state import diagnostics
from crunch_run.state.directory import Directory
from crunch_run.state.pidfile import Pidfile
from crunch_run.supervising import tasks
from crunch_run.supervising.supervisor import become_supervisor

IDLE_MAX = 64
SEND_WAIT_S = 2.0


class Member:
    def __init__(self, process: Process, channel: socket.socket) -> None:
        self.process = process
        self.channel = channel
        self.attempt: str | None = None
        self.emptying_trash = False


class Crew:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.members: dict[int, Member] = {}
        """By the descriptor of their channel."""
        self._idle: list[Member] = []

    def assign(self, task: Json, pidfile: Pidfile | None = None) -> None:
        """If this raises OSError, no supervisor has the task."""
        while self._idle:
            with suppress(ConnectionError, socket.timeout):
                return self._hand_over(self._idle.pop(), task, pidfile)
        return self._hand_over(self._fork(), task, pidfile)

    def detach(self, task: Json, lock_fd: int) -> None:
        """Give a task and its lock to a process of its own, of which we hear no more."""
        member = self._fork()
        try:
            tasks.send(member.channel, task, lock_fd)
        finally:
            self._dismiss(member)

    def hear(self, member: Member) -> str | None:
        """Read from a channel that is ready. Return the attempt that it no longer has, if any."""
        try:
            news = member.channel.recv(16)
        except ConnectionError:
            news = b""
        attempt, member.attempt = member.attempt, None
        member.emptying_trash = False
        if not news:
            if attempt:
                diagnostics.complain(f"the supervisor of attempt {attempt} ended")
            self._dismiss(member)
        elif news.endswith(tasks.READY):
            self._idle.append(member)
            if len(self._idle) > IDLE_MAX:
                self._dismiss(member)
        return attempt

    def attempts(self) -> set[str]:
        return {member.attempt for member in self.members.values() if member.attempt}

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def _hand_over(self, member: Member, task: Json, pidfile: Pidfile | None) -> None:
        try:
            if pidfile:
                pidfile.add(supervisor=member.process)
            tasks.send(member.channel, task, pidfile.fd if pidfile else None)
        except OSError:
            self._dismiss(member)
            raise
        member.attempt = task.get("attempt")
        member.emptying_trash = task["do"] in ("empty_trash", "tidy")

    def _fork(self) -> Member:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = os.fork()
                if pid == 0:
                    become_supervisor(self._directory, theirs)
                member = Member(processes.identify(pid), ours)
            except OSError:
                ours.close()
                raise
        ours.settimeout(SEND_WAIT_S)
        self.members[ours.fileno()] = member
        return member

    def _dismiss(self, member: Member) -> None:
        if member in self._idle:
            self._idle.remove(member)
        del self.members[member.channel.fileno()]
        member.channel.close()
