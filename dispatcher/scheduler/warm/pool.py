"""One environment's warm pool: what it wants, what it has, and whether that is well."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dispatcher.config.sections.environments import EnvironmentSettings
from dispatcher.scheduler.policy.warm import Claims, Want
from dispatcher.scheduler.warm.images import WarmImage
from dispatcher.worker.run import Run, Stage


@dataclass(eq=False, slots=True)
class WarmPool:
    name: str
    settings: EnvironmentSettings
    want: Want
    image: WarmImage | None
    misfit: str | None
    claims: Claims = field(default_factory=Claims)
    target: int = 0
    """Less than `Warm` only while its own containers queue at a limit."""
    obstacle: str | None = None
    """What kept us from buying the rest."""
    taken: list[Run] = field(default_factory=list)
    short_since: float | None = None
    resynced_at: float = 0.0

    def has_image(self, worker: str) -> bool:
        return self.image is None or worker in self.image.present

    @property
    def ready(self) -> int:
        return sum(slots for worker, slots in self.claims.free.items() if self.has_image(worker))

    @property
    def coming(self) -> int:
        """Slots that wait for a boot or a pull."""
        errors = self.image.errors if self.image else {}
        pulling = sum(n for worker, n in self.claims.free.items() if worker not in errors)
        return pulling - self.ready + sum(self.claims.booting.values())

    @property
    def workers(self) -> Iterable[str]:
        claims = self.claims
        return {**claims.free, **claims.booting, **claims.occupied, **claims.homes}

    @property
    def shortfall(self) -> str | None:
        """Why it is not full."""
        if self.ready >= self.settings.warm:
            return None
        if self.ready + self.coming >= self.settings.warm:
            return "waiting for a boot" if self.claims.booting else "pulling its image"
        errors = self.image.errors if self.image else {}
        failed = next((errors[worker] for worker in self.claims.free if worker in errors), None)
        return self.misfit or failed or self.obstacle or "its own containers wait for room"

    def count_taken(self) -> int:
        self.taken = [run for run in self.taken if run.stage is not Stage.OVER]
        return len(self.taken)

    def note_level(self, now: float) -> None:
        if self.ready >= self.settings.min_ready * self.settings.warm:
            self.short_since = None
        elif self.short_since is None:
            self.short_since = self.resynced_at = now

    def problem(self, now: float, refill_s: float) -> str | None:
        """A refill that is under way is no trouble, unless it has taken `refill_s`."""
        if self.short_since is None:
            return None
        enough = self.ready + self.coming >= self.settings.min_ready * self.settings.warm
        if enough and now - self.short_since < refill_s:
            return None
        level = f"{self.ready} of {self.settings.warm} slots are warm"
        return f"environment {self.name}: {level}: {self.shortfall}"
