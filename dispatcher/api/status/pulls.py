"""The images that could not be pulled of late. Their containers have ended, so nothing waits."""

from collections.abc import Sequence

from dispatcher.model.container import Container, Outcome
from dispatcher.model.problem import Problem, Trouble
from dispatcher.queue.protocol import Queue
from dispatcher.worker.timing import now

NEWS_FOR_S = 900.0
IMAGES_MAX = 20
_RUNNERS_WORDS = "cannot pull the image "


class FailedPulls:
    def __init__(self, queue: Queue) -> None:
        self._failures: dict[tuple[str, str | None], tuple[float, str]] = {}
        """By owner and image: when, and why. The newest is last."""
        queue.subscribe(self._note)

    def problems(self) -> list[Problem]:
        fresh = now() - NEWS_FOR_S
        self._failures = {key: seen for key, seen in self._failures.items() if seen[0] > fresh}
        return [
            Problem(Trouble.PULL_FAILED, cause, user=owner)
            for (owner, _), (_, cause) in self._failures.items()
        ]

    def _note(self, containers: Sequence[Container]) -> None:
        for container in containers:
            if container.outcome is Outcome.START_FAILED:
                self._failed(container)
            elif self._failures and container.outcome is Outcome.EXITED:
                for step in container.spec.steps:
                    self._failures.pop((container.owner, step.image), None)

    def _failed(self, container: Container) -> None:
        for step in container.spec.steps:
            if f"{_RUNNERS_WORDS}{step.image}: " in container.message:
                key = container.owner, step.image
                self._failures.pop(key, None)
                self._failures[key] = now(), container.message
        while len(self._failures) > IMAGES_MAX:
            del self._failures[next(iter(self._failures))]
