"""Fetches one attempt's outputs from its node, and publishes them."""

import asyncio
import bisect
import stat
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from crunch_run.frames import Frame
from crunch_run.staging.archive import Malformed, read_entries
from crunch_run.staging.listing import ENTRIES_MAX, TreeEntry
from dispatcher.model.container import ADMIN, Spec
from dispatcher.model.errors import InvalidInput
from dispatcher.model.files import Collected, Output
from dispatcher.model.mirror import absolute, needs_mirror
from dispatcher.scheduler.staging.stream import TransferStream, naming
from dispatcher.storage.protocol import Draft, Storage, TransferFailed
from dispatcher.worker.node import NodeError
from dispatcher.worker.ssh.wire import Count, Text

NAME_MAX = 4096
LISTED_MAX = 1000


class _Found(BaseModel):
    count: Annotated[Count, Field(le=ENTRIES_MAX)]
    size: Count
    skipped: Annotated[list[tuple[Text, Text]], Field(max_length=10)]
    skipped_count: Count

    def omissions(self) -> str:
        texts = [f"{name[:200]!r} {why}" if name else f"it {why}" for name, why in self.skipped]
        more = self.skipped_count - len(texts)
        return ", ".join(texts) + (f", and {more:,} more" if more > 0 else "")


class OutputCollector:
    """Fetches each output into a draft, and publishes the drafts once all have come.

    It remembers what it has, so a second try goes on where the first broke off. A draft's label
    follows from the attempt's id, so the next dispatcher can remove the drafts of one that died.
    """

    def __init__(self, storage: Storage, attempt_id: str, spec: Spec, owner: str = ADMIN) -> None:
        self._storage = storage
        self._attempt_id = attempt_id
        self._owner = owner
        self._outputs = outputs = spec.outputs
        self._mirrored = needs_mirror(spec)
        self._drafts: dict[int, Draft] = {}
        self._fetched: dict[int, Collected] = {}
        self._listed = 0
        self.pending = sorted(
            range(len(outputs)), key=lambda index: not storage.hides_drafts(outputs[index].url)
        )
        """The indexes of the outputs still to fetch. Those that cannot be taken back come last."""
        self.unpublished: list[int] = []
        """The indexes of the outputs whose drafts are whole, in order."""
        self.published: list[Collected] = []
        self.problems: list[str] = []
        """Each of these fails a container that had succeeded."""
        self.notes: list[str] = []

    async def fetch_next(self, stream: TransferStream) -> None:
        """Raises TransferFailed or NodeError, and then the stream is of no more use."""
        index = self.pending[0]
        output = self._outputs[index]
        with naming(_subject(output)):
            found = await self._find(stream, output)
            if found.count:
                await self._fill_draft(index, _NodeSource(stream, found, self._room_in_listing))
        if found.skipped:
            spoilt = not found.count and not output.optional
            (self.problems if spoilt else self.notes).append(
                f"{_subject(output)}: not collected: {found.omissions()}"
            )
        elif not found.count and not output.optional:
            self.problems.append(f"{_subject(output)} is missing")
        del self.pending[0]

    def give_up_fetching_next(self, error: TransferFailed) -> None:
        self.problems.append(error.message)
        del self.pending[0]

    async def publish_next(self) -> None:
        """Raises TransferFailed, and may then be called again."""
        index = self.unpublished[0]
        with naming(_subject(self._outputs[index])):
            await self._drafts[index].publish()
        self.published.append(self._fetched[index])
        del self._drafts[index], self.unpublished[0]

    def give_up_publishing_next(self, error: TransferFailed) -> None:
        self.problems.append(error.message)
        del self.unpublished[0]

    async def discard_drafts(self) -> None:
        for draft in self._drafts.values():
            await draft.discard()

    async def discard_older_drafts(self) -> None:
        """Remove those that a dispatcher left when it died."""
        for index in range(len(self._outputs)):
            with suppress(InvalidInput):
                await (await self._new_draft(index)).discard()

    async def _new_draft(self, index: int) -> Draft:
        place = await self._storage.locate(self._outputs[index].url, self._owner, writing=True)
        return place.draft(f"{self._attempt_id}-{index}")

    async def _fill_draft(self, index: int, source: "_NodeSource") -> None:
        output = self._outputs[index]
        draft = self._drafts[index] = await self._new_draft(index)
        try:
            files = await draft.fill(source)
        except BaseException:
            await draft.discard()
            raise
        listing = tuple(source.listing)
        self._fetched[index] = Collected(output.path, output.url, files, source.size, listing)
        bisect.insort(self.unpublished, index)
        self._listed += len(listing)

    @property
    def _room_in_listing(self) -> int:
        """The outputs share one limit, but each names at least one file."""
        return max(LISTED_MAX - self._listed, 1) if self._mirrored else 0

    async def _find(self, stream: TransferStream, output: Output) -> _Found:
        request = {"op": "find", "attempt": self._attempt_id, "path": output.path}
        if self._mirrored:
            request["path"] = absolute(output.path)
            if output.path_prefix is not None:
                request["prefix"] = output.path_prefix
        try:
            reply = await stream.ask(request | {"into": output.url[-1] == "/"})
            return _Found.model_validate(reply)
        except ValidationError:
            raise NodeError("the runner sent a bad list of an output") from None


class _NodeSource:
    """The `OutputSource` for the output that the runner found last. It notes the first files."""

    def __init__(self, stream: TransferStream, found: _Found, listed_max: int) -> None:
        self.count = found.count
        self.size = found.size
        self.listing: list[tuple[str, int]] = []
        self._stream = stream
        self._listed_max = listed_max
        self._turn = asyncio.Lock()

    async def archive(self, take: Callable[[Frame], Awaitable[None]]) -> None:
        await self._stream.send({"op": "send", "contents": True})
        async with aclosing(self._stream.series()) as frames:
            async for frame in frames:
                await take(frame)
                if len(self.listing) < self._listed_max:
                    self._list(read_entries(frame))

    async def files(self) -> list[TreeEntry]:
        entries: list[TreeEntry] = []
        await self._stream.send({"op": "send", "contents": False})
        async with aclosing(self._stream.series()) as frames:
            async for frame in frames:
                more = read_entries(frame)
                if frame.body or any(len(entry.name) > NAME_MAX for entry in more):
                    raise Malformed("a list of names holds more than names")
                entries += more
                if len(entries) > self.count:
                    raise Malformed("it sent more than it announced")
        self._list(entries)
        return [entry for entry in entries if stat.S_ISREG(entry.mode)]

    async def put(
        self, name: str, url: str, headers: dict[str, str], offset: int, length: int
    ) -> str:
        request = {"op": "put", "name": name, "url": url, "headers": headers}
        async with self._turn:
            reply = await self._stream.ask(request | {"offset": offset, "length": length})
        etag = reply.get("etag")
        if not (
            isinstance(etag, str) and len(etag) <= 200 and etag.isascii() and etag.isprintable()
        ):
            raise NodeError("the runner sent a bad ETag")
        return etag

    def _list(self, entries: Iterable[TreeEntry]) -> None:
        files = [(one.name[:NAME_MAX], one.size) for one in entries if stat.S_ISREG(one.mode)]
        self.listing += files[: self._listed_max - len(self.listing)]


def _subject(output: Output) -> str:
    return f"output {output.path!r}"
