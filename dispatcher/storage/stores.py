"""Finds the place that a URL names. Only this module asks which kind of store it is in."""

from collections.abc import Callable, Sequence

from dispatcher.config.schema import Config
from dispatcher.storage.local import LocalDisks, LocalPlace
from dispatcher.storage.protocol import Download, Draft, InputPart, Place, TransferFailed, key_of
from dispatcher.storage.roots import HttpUrl, LocalPath, Roots, S3Location
from dispatcher.storage.s3 import S3, S3Place


class Stores:
    """The real `Storage`: the dispatcher's own disks, S3, and web servers.

    It reads the config afresh for each URL, so a reload applies to the next transfer. It starts no
    thread until a container has an input or an output.
    """

    def __init__(
        self, config: Callable[[], Config], require_lead: Callable[[], None] = lambda: None
    ) -> None:
        self._config = config
        self._disks = LocalDisks(require_lead)
        self._s3_clients: list[tuple[object, S3]] = []

    async def locate(self, url: str, user: str, writing: bool) -> Place:
        roots = Roots(self._config(), user)
        match await self._disks.run(roots.check, url, writing):
            case LocalPath() as path:
                return LocalPlace(self._disks, roots, url, path)
            case S3Location() as location:
                return S3Place(self._s3, location)
            case HttpUrl():
                return _WebPlace(url)

    def hides_drafts(self, url: str) -> bool:
        return url[:3].lower() != "s3:"

    def close(self) -> None:
        self._disks.close()
        for _, client in self._s3_clients:
            client.close()

    def _s3(self) -> S3:
        """A client that a reload has replaced stays open, since a transfer may still use it."""
        config = self._config()
        if not self._s3_clients or self._s3_clients[-1][0] != config.dispatch.s3:
            self._s3_clients.append((config.dispatch.s3, S3(config)))
        return self._s3_clients[-1][1]


class _WebPlace:
    """Only the node asks the server, so we know neither whether it exists nor its version."""

    def __init__(self, url: str) -> None:
        self._url = url

    async def input_parts(self, scope: str) -> Sequence[InputPart]:
        return [
            InputPart(key_of(self._url, scope), lambda sink: sink.download(Download(self._url)))
        ]

    def draft(self, label: str) -> Draft:
        raise TransferFailed("an output cannot go to an http(s) URL")
