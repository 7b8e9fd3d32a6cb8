"""Fetches one attempt's outputs. No file is published until the node has handed over them all."""

import asyncio
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from crunch_run.staging.archive import Entry, Malformed, read_entries
from crunch_run.staging.listing import ENTRIES_MAX
from dispatcher.model.container import ADMIN, Spec
from dispatcher.model.errors import Deposed, InvalidInput
from dispatcher.model.files import Collected, Output
from dispatcher.model.mirror import absolute, needs_mirror
from dispatcher.scheduler.staging.means import Means
from dispatcher.scheduler.staging.talk import Talk, naming
from dispatcher.storage.errors import TransferFailed
from dispatcher.storage.local_outputs import Draft
from dispatcher.storage.roots import LocalPath, Location, S3Location, key_problem
from dispatcher.storage.s3 import OBJECTS_MAX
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


class Harvest:
    """Remembers what it has, so that a second try goes on where the first broke off."""

    def __init__(self, means: Means, attempt_id: str, spec: Spec, owner: str = ADMIN) -> None:
        outputs = spec.outputs
        self._mirrored = needs_mirror(spec)
        self._means = means
        self._attempt_id = attempt_id
        self._owner = owner
        self._outputs = outputs
        self._drafts: dict[int, Draft] = {}
        self._collected: dict[int, Collected] = {}
        self._listing: list[tuple[str, int]] = []
        self._listed = 0
        # An upload cannot be taken back, so those come last.
        self.pending = sorted(
            range(len(outputs)), key=lambda i: outputs[i].url[:3].lower() == "s3:"
        )
        self.problems: list[str] = []
        """Each of these fails a container that had succeeded."""
        self.notes: list[str] = []

    async def fetch_next(self, talk: Talk) -> None:
        """Raises TransferFailed or NodeError, and then the stream is of no more use."""
        index = self.pending[0]
        output = self._outputs[index]
        self._listing = []
        with naming(_subject(output)):
            found = await self._find(talk, output)
            if found.count:
                location = await self._destination(output)
                if isinstance(location, S3Location):
                    files = await self._upload(talk, location)
                else:
                    assert isinstance(location, LocalPath)
                    files = await self._draft(talk, index, location, found)
                self._collected[index] = Collected(
                    output.path, output.url, files, found.size, tuple(self._listing)
                )
                self._listed += len(self._listing)
        if found.skipped:
            spoilt = not found.count and not output.optional
            (self.problems if spoilt else self.notes).append(
                f"{_subject(output)}: not collected: {found.omissions()}"
            )
        elif not found.count and not output.optional:
            self.problems.append(f"{_subject(output)} is missing")
        del self.pending[0]

    def give_up_next(self, error: TransferFailed) -> None:
        self.problems.append(error.message)
        del self.pending[0]

    async def publish(self) -> tuple[Collected, ...]:
        for index in sorted(self._drafts.keys() & self._collected.keys()):
            try:
                with naming(_subject(self._outputs[index])):
                    await self._means.on_disk(self._drafts[index].publish)
                del self._drafts[index]
            except TransferFailed as error:
                self.problems.append(error.message)
                del self._collected[index]
        return tuple(self._collected[index] for index in sorted(self._collected))

    async def discard_drafts(self) -> None:
        for draft in self._drafts.values():
            await self._discard(draft)

    async def discard_older_drafts(self) -> None:
        """Those of a dispatcher that died."""
        for index, output in enumerate(self._outputs):
            with suppress(InvalidInput):
                location = await self._destination(output)
                if isinstance(location, LocalPath):
                    await self._means.on_disk(self._new_draft(index, location).discard)

    async def _destination(self, output: Output) -> Location:
        return await self._means.on_disk(self._means.roots(self._owner).check, output.url, True)

    async def _discard(self, draft: Draft) -> None:
        try:
            await self._means.on_disk(draft.discard)
        except Deposed:
            draft.close()

    def _new_draft(self, index: int, location: LocalPath) -> Draft:
        return Draft(location.path, f"{self._attempt_id}-{index}")

    @property
    def _room_in_listing(self) -> int:
        """The outputs share one limit, but each names at least one file."""
        return max(LISTED_MAX - self._listed, 1) - len(self._listing) if self._mirrored else 0

    def _list(self, entries: Iterable[Entry]) -> None:
        files = [(one.name[:NAME_MAX], one.size) for one in entries if stat.S_ISREG(one.mode)]
        self._listing += files[: self._room_in_listing]

    async def _find(self, talk: Talk, output: Output) -> _Found:
        request = {"op": "find", "attempt": self._attempt_id, "path": output.path}
        if self._mirrored:
            request["path"] = absolute(output.path)
            if output.path_prefix is not None:
                request["prefix"] = output.path_prefix
        try:
            return _Found.model_validate(await talk.ask(request | {"into": output.url[-1] == "/"}))
        except ValidationError:
            raise NodeError("the runner sent a bad list of an output") from None

    async def _draft(self, talk: Talk, index: int, location: LocalPath, found: _Found) -> int:
        draft = self._drafts[index] = self._new_draft(index, location)
        try:
            async with self._means.flows:
                await self._means.on_disk(draft.begin, found.count, found.size)
                await talk.send({"op": "send", "contents": True})
                async for frame in talk.series():
                    await self._means.on_disk(draft.take, frame)
                    if self._room_in_listing:
                        self._list(read_entries(frame))
            await self._means.on_disk(draft.seal)
        except BaseException:
            await self._discard(draft)
            raise
        return draft.files

    async def _upload(self, talk: Talk, location: S3Location) -> int:
        files: list[Entry] = []
        count = 0
        await talk.send({"op": "send", "contents": False})
        async for frame in talk.series():
            entries = read_entries(frame)
            count += len(entries)
            if frame.body or any(len(entry.name) > NAME_MAX for entry in entries):
                raise Malformed("a list of names holds more than names")
            if count > OBJECTS_MAX:
                raise TransferFailed(f"an output to S3 may hold at most {OBJECTS_MAX:,} files")
            files += (entry for entry in entries if stat.S_ISREG(entry.mode))
        self._list(files)
        targets = [location.child(file.name) if file.name else location for file in files]
        for target in targets:
            if problem := key_problem(target.key):
                raise TransferFailed(f"{str(target)!r}: {problem}")
        turn = asyncio.Lock()
        for file, target in zip(files, targets, strict=True):
            put = partial(_put, talk, turn, file.name)
            await self._means.s3.upload(target, file.size, file.mode, put)
        return len(files)


async def _put(
    talk: Talk,
    turn: asyncio.Lock,
    name: str,
    url: str,
    headers: dict[str, str],
    offset: int,
    length: int,
) -> str:
    request = {"op": "put", "name": name, "url": url, "headers": headers}
    async with turn:
        etag = (await talk.ask(request | {"offset": offset, "length": length})).get("etag")
    if not isinstance(etag, str) or len(etag) > 200 or not (etag.isascii() and etag.isprintable()):
        raise NodeError("the runner sent a bad ETag")
    return etag


def _subject(output: Output) -> str:
    return f"output {output.path!r}"
