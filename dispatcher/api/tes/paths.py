"""Where the TES routes are."""

OLD_BASE = "/v1"
"""Clients of TES 1.0 come here, and refuse a field that they do not know."""
BASES = ("/ga4gh/tes/v1", OLD_BASE, "")

_PREFIXES = tuple(f"{base}/{name}" for base in BASES for name in ("tasks", "service-info"))


def is_tes(path: str) -> bool:
    return path.startswith(_PREFIXES)
