"""Gives each checkpoint's `url` one writer at a time."""

from collections.abc import Iterator

from dispatcher.model.container import Container
from dispatcher.model.files import normal_url
from dispatcher.scheduler.policy.fit import Options
from dispatcher.scheduler.protocols import Feature, Queue
from dispatcher.scheduler.scheduler import Scheduler


class CheckpointUrls(Feature):
    """The first container that can start has the URL, through all its attempts. The others wait.

    It gives the URL up when it ends, or when it is held back between two attempts.
    """

    def __init__(self, scheduler: Scheduler, queue: Queue) -> None:
        self._scheduler = scheduler
        self._queue = queue
        self._writers: dict[str, str] = {}
        self._waiting: dict[str, dict[str, None]] = {}
        """By URL, as is `_writers`. The uuids are in the order in which they came."""

    def start(self) -> None:
        begun = (c for c in self._queue.unfinished.values() if c.attempts and _url(c))
        for container in sorted(
            begun, key=lambda c: (bool(c.open_attempt), c.attempts[-1].locked_at)
        ):
            if container.open_attempt or container.runnable:
                self._writers[_url(container)] = container.uuid

    def stored(self, container: Container) -> None:
        if not (url := _url(container)) or container.open_attempt or container.runnable:
            return
        if self._writers.get(url) == container.uuid:
            del self._writers[url]
            for uuid in self._waiting.pop(url, {}):
                self._scheduler.reconsider(uuid)

    def consider(self, container: Container, options: Options | None) -> bool:
        if not (url := _url(container)):
            return False
        if options is None or self._writers.setdefault(url, container.uuid) == container.uuid:
            self._waiting.get(url, {}).pop(container.uuid, None)
            return False
        self._waiting.setdefault(url, {})[container.uuid] = None
        return True

    def waiting(self) -> Iterator[Container]:
        return (self._queue.unfinished[uuid] for some in self._waiting.values() for uuid in some)

    def awaited_by(self, container: Container) -> Container | None:
        """The container that has the URL which this one waits for."""
        url = _url(container)
        waits = container.uuid in self._waiting.get(url, ())
        return self._queue.unfinished.get(self._writers[url]) if waits else None


def _url(container: Container) -> str:
    checkpoint = container.spec.checkpoint
    return normal_url(checkpoint.url) if checkpoint and checkpoint.url else ""
