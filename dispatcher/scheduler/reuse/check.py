"""Decides whether an earlier success stands in for a container. When in doubt, it does not."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from dispatcher.config.schema import Config
from dispatcher.model.container import Container, Original
from dispatcher.model.copies import changed
from dispatcher.model.files import with_own_paths
from dispatcher.queue import reuse
from dispatcher.queue.reuse import InputVersions, Sighting, Success, Traits
from dispatcher.scheduler.reuse.images import TagCheck
from dispatcher.scheduler.reuse.parents import ParentCheck
from dispatcher.scheduler.staging.versions import FileRecords, FileVersions


class Successes(Protocol):
    """The latest success under each term of `queue.reuse`. Calls may raise StorageError."""

    async def find(self, terms: Sequence[str]) -> Mapping[str, Success]: ...

    async def traits(self, terms: Sequence[str]) -> Mapping[str, Traits]: ...

    async def sightings(self, tags: Collection[str]) -> Sequence[Sighting]:
        """The last time that each of these was seen with each digest."""


@dataclass(slots=True)
class _Candidate:
    container: Container
    original: Original
    objection: str | None = None


class ReuseCheck:
    """Takes a batch through each step at once, the cheapest step first. It reads no contents."""

    def __init__(
        self,
        successes: Successes,
        records: FileRecords,
        versions: FileVersions,
        tags: TagCheck,
        config: Callable[[], Config],
    ) -> None:
        self._successes = successes
        self._records = records
        self._versions = versions
        self._parents = ParentCheck(records, versions)
        self._tags = tags
        self._config = config

    async def verdicts(self, batch: Sequence[Container]) -> list[Original | str]:
        """For each, the run that it reuses, or why it must run. Raises StorageError."""
        inputs = await self._versions.of_inputs(batch)
        terms = list(map(reuse.term, batch, inputs))
        found = await self._successes.find(terms)
        candidates, unmatched = [], []
        for container, versions, term in zip(batch, inputs, terms, strict=True):
            if success := found.get(term):
                for digest, files in success.manifests.items():
                    await self._records.manifests.store(container, digest, files)
                original = self._for(container, success.original)
                candidates.append(
                    _Candidate(container, original, _moved(success.original, original))
                )
            else:
                unmatched.append((container, versions))
        for step in self._check_outputs, self._check_parents, self._check_images:
            await step([candidate for candidate in candidates if not candidate.objection])
        verdicts = {c.container.uuid: _verdict(c) for c in candidates}
        verdicts |= await self._explain(unmatched)
        return [verdicts[container.uuid] for container in batch]

    def _for(self, container: Container, original: Original) -> Original:
        """With its outputs at this container's URLs, which may be in another transfer area."""
        result = original.result
        if result.collected:
            urls = {(o.path, reuse.destination(o.url)): o.url for o in container.spec.outputs}
            moved = (
                changed(c, url=urls[c.path, reuse.destination(c.url)]) for c in result.collected
            )
            result = changed(result, collected=tuple(moved))
        return changed(original, result=result, on_trust=self._on_trust(container))

    def _on_trust(self, container: Container) -> tuple[str, ...]:
        spec, image = container.spec, container.spec.steps[0].image
        urls = (entry.url or "" for entry in spec.inputs)
        mounts = self._config().dispatch.mounts if image else ()
        return (
            *([f"the tag {image}"] if reuse.tag_of(image) else []),
            *(f"the URL {url}" for url in urls if url.lower().startswith(("http:", "https:"))),
            *(f"the mount {mount.place}" for mount in mounts if mount.is_open_to(container.owner)),
        )

    async def _check_outputs(self, candidates: Sequence[_Candidate]) -> None:
        outputs = [(c, output) for c in candidates for output in c.original.result.collected]
        differences = await self._versions.differences([(c.container.owner, o) for c, o in outputs])
        for (candidate, _), difference in zip(outputs, differences, strict=True):
            if difference and not candidate.objection:
                candidate.objection = f"its output {difference}"

    async def _check_parents(self, candidates: Sequence[_Candidate]) -> None:
        objections = await self._parents.objections([(c.container, c.original) for c in candidates])
        for candidate, objection in zip(candidates, objections, strict=True):
            candidate.objection = objection

    async def _check_images(self, candidates: Sequence[_Candidate]) -> None:
        by_tag: dict[str, list[_Candidate]] = {}
        for candidate in candidates:
            if tag := reuse.tag_of(candidate.container.spec.steps[0].image):
                by_tag.setdefault(tag, []).append(candidate)
        sightings = await self._successes.sightings(by_tag) if by_tag else ()
        for tag, some in by_tag.items():
            seen = [sighting for sighting in sightings if sighting.tag == tag]
            for c in some:
                c.objection = await self._tags.objection(tag, seen, c.container, c.original)

    async def _explain(
        self, unmatched: Sequence[tuple[Container, InputVersions]]
    ) -> dict[str, str]:
        near = {container.uuid: reuse.near_terms(container) for container, _ in unmatched}
        found = await self._successes.traits(sorted({t for some in near.values() for t in some}))
        return {
            container.uuid: _difference(
                container, versions, [found[term] for term in near[container.uuid] if term in found]
            )
            for container, versions in unmatched
        }


def _moved(before: Original, now: Original) -> str | None:
    """A final `/` sends a file to another place. Below one, a file is recorded as a directory."""
    for old, new in zip(before.result.collected, now.result.collected, strict=True):
        had_slash = old.url.endswith("/")
        if had_slash != new.url.endswith("/") and (had_slash or not old.is_directory):
            return f"its output {old.path!r} went to {with_own_paths(old.url)!r}"
    return None


def _verdict(candidate: _Candidate) -> Original | str:
    if candidate.objection:
        return f"{candidate.original.uuid} did the same work, but {candidate.objection}"
    return candidate.original


def _difference(container: Container, versions: InputVersions, near: Sequence[Traits]) -> str:
    for entry, version in zip(container.spec.inputs, versions, strict=True):
        if version is None:
            return f"the input {entry.path!r} could not be checked"
    if near and (names := reuse.traits(container, versions).differences_from(near[0])):
        return f"it differs from {near[0].uuid} in {names}"
    return "no earlier success is like it"
