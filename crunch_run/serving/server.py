"""`--serve`: requests on stdin, and replies and exits on stdout."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from crunch_run.engines.registry import prepare_for_images
from crunch_run.protocol import STREAMS, VERSION, Json, Refused, decode, id_field
from crunch_run.serving.attempts import Attempts
from crunch_run.serving.crew import Crew
from crunch_run.serving.exits import Exits
from crunch_run.serving.wire import Wire
from crunch_run.staging.room import Housekeeping
from crunch_run.state import contact, diagnostics, logs, pulls, roster, spares
from crunch_run.state.directory import Directory
from crunch_run.state.epoch import Epochs

REVIEW_INTERVAL_S = 1.0
REQUESTS_PER_TURN = 16


class Server:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._wire = Wire()
        self._epochs = Epochs(directory)
        self._crew = Crew(directory)
        self._attempts = Attempts(directory, self._crew)
        self._exits = Exits(self._attempts, self._crew, self._wire.send)
        self._herald = pulls.Herald(directory, self._wire.send)
        spares.sweep(directory)
        self._trash_waits = bool(os.listdir(directory.trash))
        self._housekeeping = Housekeeping(directory)
        self._review_at = 0.0

    def serve(self) -> None:
        roster.prune(self._directory)
        self._wire.send({"event": "hello", "protocol": VERSION})
        try:
            with suppress(ConnectionError):
                while not self._wire.exhausted:
                    self._turn()
        finally:
            self._empty_trash()
            diagnostics.relay(self._directory)
            self._wire.close()

    def _turn(self) -> None:
        if time.monotonic() >= self._review_at:
            self._review()
        if self._trash_waits and not any(m.emptying_trash for m in self._crew.members.values()):
            self._empty_trash()
        self._wire.flush()
        self._wait()
        for _ in range(REQUESTS_PER_TURN):
            if not self._wire.has_request:
                break
            self._answer(self._wire.next_request())

    def _wait(self) -> None:
        members, watched = dict(self._crew.members), set(self._exits.watched)
        poll = select.poll()
        self._wire.register(poll)
        for fd in (*members, *watched):
            poll.register(fd, select.POLLIN)
        wait_s = 0 if self._wire.has_request else max(0, self._review_at - time.monotonic())
        ready = dict(poll.poll(wait_s * 1000))
        # All are heard before any is acted on, since a recovery may dismiss or reuse a member.
        released = [self._crew.hear(members[fd]) for fd in ready if fd in members]
        for attempt in filter(None, released):
            with _surviving():
                self._exits.check(attempt)
        for fd in watched.intersection(ready):
            with _surviving():
                self._exits.supervisor_ended(fd)
        if 0 in ready:
            self._wire.fill()

    def _review(self) -> None:
        self._review_at = time.monotonic() + REVIEW_INTERVAL_S
        self._crew.reap()
        prepare_for_images(self._directory)
        diagnostics.relay(self._directory)
        with _surviving():
            present = self._directory.attempt_ids()
            self._attempts.review(present)
            self._exits.review(present)
            self._herald.review(present)
        with _surviving():
            self._attempts.watch_for_notice()
        with _surviving():
            busy = any(member.emptying_trash for member in self._crew.members.values())
            if not busy and self._housekeeping.is_due():
                self._crew.assign({"do": "tidy", "engine": self._housekeeping.engine})

    def _empty_trash(self) -> None:
        if self._trash_waits:
            self._trash_waits = False
            with _surviving():
                self._crew.assign({"do": "empty_trash"})

    def _answer(self, line: bytes) -> None:
        request: Json = {}
        payload = b""
        try:
            request = decode(line)
            self._epochs.admit(request.get("epoch"))
            if request.get("op") == "read":
                payload = self._read(request)
                reply: Json = {"bytes": len(payload)}
            else:
                reply = self._carry_out(request)
        except (Refused, OSError) as error:
            reply = {"error": str(error)}
        except Exception as error:
            diagnostics.complain(diagnostics.trace())
            reply = {"error": f"the runner failed: {error!r}"}
        self._wire.send({"id": request.get("id"), **reply}, payload)

    def _carry_out(self, request: Json) -> Json:
        op = request.get("op")
        if op == "start":
            status, _ = self._attempts.start(request)
            self._exits.note(status)
            self._housekeeping.note_job(request["job"])
            return {"status": status}
        if op == "list":
            contact.note(self._directory, request.get("held") is True)
            return self._attempts.report()
        if op == "revoke":
            return {"status": self._attempts.revoke(id_field(request, "attempt"))}
        if op == "resize":
            from crunch_run.state.resizes import ask

            return ask(self._directory, request)
        if op == "kill":
            self._attempts.kill(id_field(request, "attempt"))
        elif op == "forget":
            self._trash_waits |= self._attempts.forget(id_field(request, "attempt"))
        else:
            raise Refused("op: must be start, revoke, kill, resize, list, read or forget")
        return {}

    def _read(self, request: Json) -> bytes:
        path = self._directory.attempt(id_field(request, "attempt"))
        stream, offset = request.get("stream"), request.get("offset")
        if stream not in STREAMS:
            raise Refused("stream: must be stdout or stderr")
        if not isinstance(offset, int) or not 0 <= offset < 2**62:
            raise Refused("offset: must be a number of bytes")
        return logs.read(path, str(stream), offset)


@contextmanager
def _surviving() -> Iterator[None]:
    """For work that nobody waits on, and that a later review or forget takes up again."""
    try:
        yield
    except (Refused, OSError) as error:
        diagnostics.complain(str(error))
