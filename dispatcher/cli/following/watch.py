"""Follows containers to their ends, on one stream of events."""

from collections import Counter
from collections.abc import Iterator, Sequence

from dispatcher.cli.describe import expired
from dispatcher.cli.selection import refresh
from dispatcher.client.api import ApiClient
from dispatcher.client.replies import Json, is_final, succeeded


class Watch:
    """One thread iterates; others may read."""

    def __init__(self, client: ApiClient, containers: Sequence[Json]) -> None:
        self.client = client
        self._latest = {container["uuid"]: container for container in containers}
        submissions = {container["submission"] for container in containers}
        self.submission: str | None = submissions.pop() if len(submissions) == 1 else None

    def __contains__(self, uuid: str) -> bool:
        return uuid in self._latest

    @property
    def containers(self) -> list[Json]:
        return list(self._latest.values())

    @property
    def unfinished(self) -> list[Json]:
        return [container for container in self.containers if not is_final(container)]

    def counts(self) -> Counter[str]:
        return Counter(map(_stage, self.containers))

    def wait(self) -> None:
        for _ in self.endings():
            pass

    def endings(self) -> Iterator[Json]:
        """Yield each container once, when it is final."""
        yield from filter(is_final, self.containers)
        left = {container["uuid"] for container in self.unfinished}
        if not left:
            return
        for container in self.client.container_events(self.submission, self._catch_up):
            if container["uuid"] not in left:
                continue
            self._latest[container["uuid"]] = container
            if is_final(container):
                left.remove(container["uuid"])
                yield container
                if not left:
                    return

    def _catch_up(self) -> list[Json]:
        fresh = refresh(self.client, self.unfinished)
        return sorted(fresh, key=lambda container: container["finished_at"] or "")


def _stage(container: Json) -> str:
    if expired(container):
        return "expired"
    if is_final(container):
        return "succeeded" if succeeded(container) else "failed"
    return {"Queued": "queued", "Locked": "starting"}.get(container["state"], "running")
