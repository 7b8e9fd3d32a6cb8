"""Keeps each warm pool's image on its workers, and pins the digest that the first of them got."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

import structlog

from dispatcher.model.container import Spec
from dispatcher.model.copies import changed
from dispatcher.model.instance import InstanceRecord
from dispatcher.worker.context import Context
from dispatcher.worker.node import NodeError
from dispatcher.worker.timing import backoff_s
from dispatcher.worker.worker import Worker

log = structlog.get_logger()
RECHECK_S = 300.0
"""A node that runs low on disk may remove an image."""


class WarmImage:
    """One pool's image. A task for each of the pool's workers pulls it, and checks it again."""

    def __init__(self, name: str, context: Context, on_change: Callable[[], None]) -> None:
        self.name = name
        self.pinned: str | None = None
        """With its digest, if it has one that other nodes can pull."""
        self.present: set[str] = set()
        self.errors: dict[str, str] = {}
        """These two are by the worker's token."""
        self._context = context
        self._on_change = on_change
        self._wanted: set[Worker] = set()
        self._tasks: dict[Worker, asyncio.Task[None]] = {}

    def recall(self, environment: str, records: Iterable[InstanceRecord]) -> None:
        pins = (record.pins.get(environment, "") for record in records)
        self.pinned = next((pin for pin in pins if pin.rpartition("@")[0] == self.name), None)

    def applied_to(self, spec: Spec) -> Spec:
        if self.pinned is None or spec.steps[0].image != self.name:
            return spec
        return changed(spec, steps=(changed(spec.steps[0], image=self.pinned), *spec.steps[1:]))

    def keep_on(self, workers: Iterable[Worker]) -> None:
        self._wanted = set(workers := list(workers))
        for worker in workers:
            if worker.takes_work and worker not in self._tasks:
                self._tasks[worker] = self._context.tasks.spawn(self._keep(worker))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _keep(self, worker: Worker) -> None:
        token, failures = worker.token, 0
        while worker in self._wanted:
            try:
                await self._pull(worker)
            except NodeError as error:
                failures += 1
                log.warning("warm pull failed", instance=worker.record.instance_id, error=error)
                self.errors[token] = str(error)
                self.present.discard(token)
            else:
                failures = 0
                self.errors.pop(token, None)
                self.present.add(token)
            self._on_change()
            await asyncio.sleep(backoff_s(failures, 2, RECHECK_S) if failures else RECHECK_S)
        self.present.discard(token)
        self.errors.pop(token, None)
        del self._tasks[worker]

    async def _pull(self, worker: Worker) -> None:
        asked = self.pinned or self.name
        digest = await worker.node.pull(asked)
        if self.pinned is None and digest and "@" not in self.name:
            self.pinned = f"{self.name}@{digest}"
            log.info("image pinned", image=self.pinned)
        # Even the first: apptainer keeps a file for each name.
        if self.pinned and self.pinned != asked:
            await worker.node.pull(self.pinned)


def pins_of(images: Mapping[str, WarmImage]) -> dict[str, str]:
    return {environment: image.pinned for environment, image in images.items() if image.pinned}
