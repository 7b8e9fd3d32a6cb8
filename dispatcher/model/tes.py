"""What a GA4GH TES task says that a container has no other place for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Task:
    document: Mapping[str, Any]
    """As it was submitted, less the contents of inputs, which the spec holds in the same order."""
    warnings: tuple[str, ...] = ()
