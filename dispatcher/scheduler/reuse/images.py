"""Whether an image's tag has moved, as far as can be told without asking a registry."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from dispatcher.model.container import Container, Original
from dispatcher.queue.reuse import Sighting
from dispatcher.scheduler.protocols import Workers
from dispatcher.worker.context import Context
from dispatcher.worker.node import NodeError
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

NODES_AT_ONCE = 32
ANSWERS_HOLD_S = 2.0
"""For containers that were submitted before the question. A chain need not ask at each link."""

FindImage = Callable[[str], Awaitable[str | None]]
"""The digest under a tag, or None if there is no such image. Raises NodeError."""


class _Survey(NamedTuple):
    asked_at: float
    answered_at: float
    answers: list[tuple[str, str | NodeError]]
    """From each place that has the image or could not say."""


class TagCheck:
    """Goes by what attempts have seen, and then asks the ready nodes and, on loopback, the host."""

    def __init__(self, pool: Workers, context: Context, on_host: FindImage | None) -> None:
        self._pool = pool
        self._context = context
        self._on_host = on_host
        self._surveys: dict[str, _Survey] = {}
        self._asking: dict[str, asyncio.Task[_Survey]] = {}
        self._turns = asyncio.Semaphore(NODES_AT_ONCE)

    async def objection(
        self, tag: str, seen: Sequence[Sighting], container: Container, original: Original
    ) -> str | None:
        digest = original.result.image_digest
        if any(other.digest != digest and other.seen_at > original.locked_at for other in seen):
            return f"the image {tag} has since been seen with another digest"
        for place, answer in (await self._survey(tag, container.created_at)).answers:
            if isinstance(answer, NodeError):
                return f"{place} could not say which image it has under {tag}: {answer}"
            if answer != digest:
                return f"{place} has another image under {tag}"
        return None

    async def _survey(self, tag: str, not_before: float) -> _Survey:
        survey = self._surveys.get(tag)
        if survey and now() - survey.answered_at > ANSWERS_HOLD_S:
            survey = None
        while survey is None or survey.asked_at < not_before:
            if tag not in self._asking:
                self._asking[tag] = asyncio.ensure_future(self._ask_all(tag, not_before))
            survey = await self._asking[tag]
        return survey

    async def _ask_all(self, tag: str, not_before: float) -> _Survey:
        # The time of day may have been set back since the submission.
        asked_at = max(self._context.clock(), not_before)
        questions = [self._ask(worker, tag) for worker in self._pool.workers() if worker.takes_work]
        try:
            found = await asyncio.gather(self._ask_host(tag), *questions)
        finally:
            del self._asking[tag]
        fresh = (
            pair for pair in self._surveys.items() if now() - pair[1].answered_at <= ANSWERS_HOLD_S
        )
        survey = _Survey(asked_at, now(), [(place, answer) for place, answer in found if answer])
        self._surveys = {**dict(fresh), tag: survey}
        return survey

    async def _ask_host(self, tag: str) -> tuple[str, str | NodeError | None]:
        try:
            return "this host", await self._on_host(tag) if self._on_host else None
        except NodeError as error:
            return "this host", error

    async def _ask(self, worker: Worker, tag: str) -> tuple[str, str | NodeError | None]:
        place = f"instance {worker.record.instance_id}"
        async with self._turns:
            try:
                return place, await worker.node.find_image(tag) if worker.takes_work else None
            except NodeError as error:
                # One that has been given back meanwhile will run nothing.
                return place, error if worker.takes_work else None
