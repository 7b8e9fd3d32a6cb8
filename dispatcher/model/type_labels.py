"""The labels of instance types, and what containers require of them. Letter case never counts."""

import re
from collections.abc import Mapping

from dispatcher.model.instance_type import InstanceType

DERIVED = {
    "arch": "Arch",
    "gpu_model": "GPU.Model",
    "gpu_stack": "GPU.Stack",
    "cloud": "Cloud",
    "type": "ProviderType",
}
"""Labels that follow from another key of the type."""
ARCH_ALIASES = {"x86_64": "amd64", "x64": "amd64", "aarch64": "arm64"}
LABELS_MAX = 32
_NAME = re.compile(r"[a-z0-9][a-z0-9_./-]{0,62}")


def labels_of(kind: InstanceType) -> dict[str, str]:
    facts = kind.arch, kind.gpu.model, kind.gpu.stack, kind.cloud, kind.provider_type
    derived = {name: fact for name, fact in zip(DERIVED, facts, strict=True) if fact}
    return derived | dict(kind.labels)


def satisfies(kind: InstanceType, name: str, wanted: str) -> bool:
    """`wanted` may list alternatives, with commas."""
    choices = [choice.strip().lower() for choice in wanted.split(",")]
    if name == "arch":
        choices = [ARCH_ALIASES.get(choice, choice) for choice in choices]
    value = labels_of(kind).get(name)
    return value is not None and value.lower() in choices


def checked(labels: Mapping[str, str]) -> dict[str, str]:
    """With the names in lower case. Raises ValueError."""
    if len(labels) > LABELS_MAX:
        raise ValueError(f"has more than the limit of {LABELS_MAX} labels")
    result: dict[str, str] = {}
    for given, value in labels.items():
        if not _NAME.fullmatch(name := given.strip().lower()):
            raise ValueError(f"{given[:100]!r} is no label: use up to 63 letters, digits, _ . / -")
        if name in result:
            raise ValueError(f"{name!r} is given twice, as letter case does not count")
        if not (value.strip() and value.isprintable() and len(value) <= 255):
            raise ValueError(f"the value of {name!r} must be 1 to 255 printable characters")
        result[name] = value.strip()
    return result


def own(labels: Mapping[str, str]) -> dict[str, str]:
    """Those that the admin gives a type. Raises ValueError."""
    result = checked(labels)
    for name, value in result.items():
        if name in DERIVED:
            raise ValueError(f"{name!r} follows from the type's {DERIVED[name]}, so set that")
        if "," in value:
            raise ValueError(f"the value of {name!r} has a comma, which `requires` reads as 'or'")
    return result
