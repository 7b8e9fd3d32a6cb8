"""What the Arvados queue takes from the config."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Settings:
    poll_interval_s: float
    keep_buffers_per_vcpu: int = 0
