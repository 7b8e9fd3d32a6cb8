"""A parent that ran again may have changed what we cannot see, unless it supplies an input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from crunch_run.staging import patterns
from dispatcher.model.container import Container, Original
from dispatcher.model.files import DIRECTORY, Collected, Input
from dispatcher.scheduler.staging.versions import FileRecords, FileVersions


class ParentCheck:
    def __init__(self, records: FileRecords, versions: FileVersions) -> None:
        self._records = records
        self._versions = versions

    async def objections(self, pairs: Sequence[tuple[Container, Original]]) -> list[str | None]:
        """For each container, why its parents forbid it to reuse that run. Raises StorageError."""
        uuids = sorted({uuid for container, _ in pairs for uuid in _parents_of(container)})
        parents = await self._records.stored(uuids) if uuids else {}
        return [await self._objection(child, original, parents) for child, original in pairs]

    async def _objection(
        self, child: Container, original: Original, parents: Mapping[str, Container]
    ) -> str | None:
        inputs = None
        for uuid in _parents_of(child):
            if (parent := parents.get(uuid)) is None:
                return f"{uuid}, which this comes after, is no longer on record"
            if not _ran_again(parent, child, original):
                continue
            inputs = inputs or _Inputs(child.spec.inputs)
            if not inputs.take_from(parent) and not inputs.hold_any(await self._files(parent)):
                name = f"{parent.spec.name!r} ({uuid})" if parent.spec.name else uuid
                return f"this comes after {name}, which ran again and supplies none of its inputs"
        return None

    async def _files(self, parent: Container) -> Iterator[str]:
        manifests = await self._versions.manifests(parent.collected)
        return (
            _url_of(output, name)
            for output, manifest in zip(parent.collected, manifests, strict=True)
            for name, version in (manifest or {}).items()
            if version != DIRECTORY
        )


def _parents_of(container: Container) -> tuple[str, ...]:
    return container.spec.after + container.spec.after_any


def _ran_again(parent: Container, child: Container, original: Original) -> bool:
    """A parent that is reused now may still stand for a run that the child has never followed."""
    if parent.original:
        return parent.original.finished_at > original.locked_at
    return parent.submission == child.submission or (parent.finished_at or 0) > original.locked_at


def _url_of(output: Collected, name: str) -> str:
    return f"{output.url.rstrip('/')}/{name}".removesuffix("/")


class _Inputs:
    """URLs are compared as they were written. Two spellings of one file only cause a run."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._urls = {entry.url.rstrip("/") for entry in inputs if entry.url}
        self._globs = list(filter(None, map(patterns.split, self._urls)))
        self._by_parent: dict[str, list[Input]] = {}
        for entry in inputs:
            for uuid in entry.parents:
                self._by_parent.setdefault(uuid, []).append(entry)

    def take_from(self, parent: Container) -> bool:
        entries = self._by_parent.get(parent.uuid, ())
        return any(entry.takes(output) for entry in entries for output in parent.collected)

    def hold_any(self, files: Iterable[str]) -> bool:
        return any(map(self._hold, files))

    def _hold(self, url: str) -> bool:
        above = url
        while above:
            if above in self._urls:
                return True
            above = above.rpartition("/")[0]
        return any(
            url.startswith(f"{base}/") and glob.selects(url[len(base) + 1 :])
            for base, glob in self._globs
        )
