"""What the scheduler needs of a queue."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Protocol, runtime_checkable

from dispatcher.model.container import Attempt, Container, Outcome, Result, State

Listener = Callable[[Sequence[Container]], None]


class Restoration(StrEnum):
    """Whether the queue came from a backup, and so may lack what the nodes have."""

    NEVER = "never"
    UNSURVEYED = "unsurveyed"
    """Not every instance has been probed since."""
    SURVEYED = "surveyed"


class Queue(Protocol):
    """Readers see only what is durable. Writes apply in the order of their calls.

    A write returns once it is durable and the listeners have heard of it. If it raises
    StorageError it changed nothing, and may be repeated. A write about an attempt that is not
    the container's open one does nothing.
    """

    @property
    def unfinished(self) -> Mapping[str, Container]:
        """Every container that is not in a final state, by uuid."""

    @property
    def restoration(self) -> Restoration: ...

    async def note_surveyed(self) -> None: ...

    async def has(self, uuid: str) -> bool:
        """Whether it holds this container, finished or not."""

    async def adopt(self, uuid: str, attempt: Attempt) -> bool:
        """Open an attempt that was found on a node, if the container is Queued."""

    async def supersede(self, uuid: str, attempt: Attempt) -> None:
        """Like `finish`, but queue it again whatever its limits: a later attempt was found."""

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Report the new and changed containers of each commit. Returns how to unsubscribe."""

    async def lock(self, container: Container, attempt: Attempt) -> bool:
        """Open an attempt, unless the container is no longer runnable or its spec changed."""

    async def mark_running(self, uuid: str, attempt_id: str, started_at: float) -> None: ...

    async def unlock(self, uuid: str, attempt_id: str) -> None:
        """Erase an attempt that is proven never to have started. It counts against nothing."""

    def will_retry(self, container: Container, result: Result) -> bool:
        """Whether `finish` would queue it again, were its open attempt to end so. Changes nothing.

        The queue's own copy of the container decides, as the caller's may be stale.
        """

    async def finish(self, uuid: str, attempt: Attempt) -> None:
        """Store the open attempt with its result, and retry or end the container."""

    async def reject(self, container: Container, outcome: Outcome, message: str) -> None:
        """End a Queued container that can never run, unless its spec changed."""


@runtime_checkable
class SharedQueue(Queue, Protocol):
    """A server's queue, which runners write to as well, and which stores none of our attempts.

    So a container may be Locked or Running with no open attempt, and `adopt` takes just those.
    """

    @property
    def last_503_at(self) -> float | None:
        """When the server last said that it is overloaded, on the event loop's clock."""

    def host_of(self, uuid: str) -> str | None:
        """Where the runner of a Running container said that it is."""

    async def state_of(self, uuid: str) -> State | None:
        """As the server has it now. None if it has no such container."""

    async def release(self, uuid: str, *, proven: bool) -> None:
        """Unlock one with no open attempt. If it is Running, cancel it only if proven dead."""
