"""Whether the admin has stopped the whole dispatcher from starting work."""

from dataclasses import dataclass
from enum import StrEnum


class Mode(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    """Nothing starts, and nothing is bought."""
    DRAINING = "draining"
    """Paused, and each VM is given back as soon as it is empty."""


@dataclass(frozen=True, slots=True)
class Maintenance:
    mode: Mode = Mode.RUNNING
    reason: str = ""
    since: float | None = None

    @property
    def status(self) -> str | None:
        """Why nothing starts, if that is so."""
        if self.mode is Mode.RUNNING:
            return None
        reason = f": {self.reason}" if self.reason else ""
        return f"the dispatcher is {self.mode} for maintenance until the admin resumes it{reason}"
