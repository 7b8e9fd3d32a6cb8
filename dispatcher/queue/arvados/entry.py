"""What we know of one Arvados container, and how the scheduler sees it."""

import asyncio
from dataclasses import dataclass, field

from dispatcher.model.container import Attempt, Container, Spec, State
from dispatcher.model.copies import changed
from dispatcher.queue.arvados.containers import Record


@dataclass(eq=False, slots=True)
class Entry:
    record: Record
    sequence: int
    first_seen_at: float
    spec: Spec | None = None
    """None until its mounts are known. The scheduler does not hear of it before."""
    failed_sizings: int = 0
    spec_is_a_guess: bool = False
    """Good enough to adopt its runner by, but not to choose an instance by."""
    attempt: Attempt | None = None
    unused_lock: bool = False
    """We may hold its lock, and have started nothing under it."""
    lost: bool = False
    """Deleted, locked by another token, or to be found afresh by the next poll."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for each exchange with the server about it."""

    @property
    def taken(self) -> bool:
        return not self.lost and self.record.state in (State.LOCKED, State.RUNNING)

    @property
    def waiting(self) -> bool:
        if self.lost or self.attempt or self.record.priority <= 0:
            return False
        state = self.record.state
        return state is State.QUEUED or (state is State.LOCKED and self.unused_lock)

    @property
    def of_interest(self) -> bool:
        return self.taken or self.waiting or self.attempt is not None

    def as_container(self, spec: Spec) -> Container:
        record, state, cancel_reason = self.record, self.record.state, None
        if self.waiting:
            state = State.QUEUED
        elif self.lost or not (self.of_interest or state.final):
            state = State.CANCELLED  # For us it is over, whatever becomes of it.
        elif self.attempt and record.priority <= 0:
            cancel_reason = "its priority is 0"
        elif self.attempt and state is State.QUEUED:
            state, cancel_reason = State.LOCKED, "it was unlocked"
        return Container(
            uuid=record.uuid,
            sequence=self.sequence,
            spec=changed(spec, priority=record.priority),
            created_at=record.created_at.timestamp(),
            submission=record.uuid,
            state=state,
            attempts=(self.attempt,) if self.attempt else (),
            cancel_reason=cancel_reason,
        )
