"""What all transfers share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from dispatcher.config.schema import Config
from dispatcher.storage.roots import Roots
from dispatcher.storage.s3 import S3

T = TypeVar("T")
THREADS = 8
FLOWS_MAX = 16


class Means:
    """Costs no thread until a container has an input or an output."""

    def __init__(
        self, config: Callable[[], Config], require_lead: Callable[[], None] = lambda: None
    ) -> None:
        self._config = config
        self._require_lead = require_lead
        self._threads = ThreadPoolExecutor(THREADS, "staging")
        self._clients: list[tuple[object, S3]] = []
        self.flows = asyncio.Semaphore(FLOWS_MAX)
        """Held while files pass through our memory, which this bounds for a fleet of any size."""

    def roots(self, user: str) -> Roots:
        return Roots(self._config(), user)

    @property
    def s3(self) -> S3:
        config = self._config()
        if not self._clients or self._clients[-1][0] != config.dispatch.s3:
            self._clients.append((config.dispatch.s3, S3(config)))
        return self._clients[-1][1]

    @property
    def patience_s(self) -> float:
        """A working node sends a pulse every few seconds."""
        return max(60.0, self._config().dispatch.timeout_request_s)

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """A cancelled caller waits for the thread, so that its clean-up comes after the work."""

        def work_if_leading() -> T:
            # A successor gives its drafts the same names: we must not publish or remove them.
            self._require_lead()
            return work(*arguments)

        future = asyncio.get_running_loop().run_in_executor(self._threads, work_if_leading)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        for _, client in self._clients:
            client.close()
