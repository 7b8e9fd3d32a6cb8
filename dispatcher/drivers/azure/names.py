"""Azure's names: those of what we make, and what the name of a VM size says.

Our names and ids are a stored format: a later release must find what an earlier one made.
"""

import hashlib
import re
from enum import StrEnum
from typing import NamedTuple

from dispatcher.drivers.protocol import Order, Tags

STEM = re.compile(r"crunch-(?P<owner>[0-9a-f]{8})-[0-9a-f]{1,32}-\d+")
"""A VM's name, with which the name of each of its parts starts."""
NIC_SUFFIX, ADDRESS_SUFFIX, ROOT_SUFFIX, SCRATCH_SUFFIX = "-nic", "-ip", "-os", "-scratch"
ARVADOS_STEM = re.compile(r"compute-(?P<set_id>[0-9a-z-]+)-[0-9a-z]{15}")
"""arvados-dispatch-cloud finds a VM's address only if its NIC is named so."""
_PART = re.compile(rf"({STEM.pattern}|{ARVADOS_STEM.pattern})-(nic|ip|os|scratch)")

_SIZE = re.compile(r"(?:standard|basic)_([a-z]+)\d+(?:-\d+)?([a-z]*)(\w*)", re.I | re.ASCII)


class ResourceKind(StrEnum):
    VM = "Microsoft.Compute/virtualMachines"
    NIC = "Microsoft.Network/networkInterfaces"
    ADDRESS = "Microsoft.Network/publicIPAddresses"
    DISK = "Microsoft.Compute/disks"


_KINDS = "|".join(ResourceKind)
_ID = re.compile(
    rf"/subscriptions/([^/]+)/resourceGroups/([^/]+)/providers/({_KINDS})/([^/]+)",
    re.I,
)


class Ref(NamedTuple):
    subscription: str
    group: str
    kind: ResourceKind
    name: str

    @property
    def id(self) -> str:
        """Azure's replies spell a group in either case, and one VM must have one id."""
        scope = f"/subscriptions/{self.subscription.lower()}/resourceGroups/{self.group.lower()}"
        return f"{scope}/providers/{self.kind}/{self.name}"

    def part(self, kind: ResourceKind, suffix: str) -> "Ref":
        return self._replace(kind=kind, name=self.name + suffix)


def parse(resource_id: str) -> Ref | None:
    match = _ID.fullmatch(resource_id)
    if not match:
        return None
    [kind] = [kind for kind in ResourceKind if kind.lower() == match[3].lower()]
    return Ref(match[1], match[2], kind, match[4])


def vm_name(order: Order, zone: str) -> str:
    set_id = order.tags.get(f"{order.settings.tag_key_prefix}InstanceSetID", "")
    if order.for_arvados:
        return f"compute-{set_id}-{_digest(order.token + zone)[:15]}"
    return f"crunch-{_digest(set_id)[:8]}-{order.token[:32]}-{zone or 0}"


def is_of_set(name: str, set_id: str) -> bool:
    """A VM's name stands for its instance set, since its request cannot tag its disks."""
    if match := ARVADOS_STEM.fullmatch(name):
        return match["set_id"] == set_id
    return name.startswith(f"crunch-{_digest(set_id)[:8]}-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def vm_name_of(part_name: str) -> str | None:
    """None for a part that we did not name."""
    match = _PART.fullmatch(part_name)
    return match[1] if match else None


def bears(tags: Tags | None, wanted: Tags) -> bool:
    """Azure ignores the case of a tag's name."""
    folded = {name.lower(): value for name, value in (tags or {}).items()}
    return all(folded.get(name.lower()) == value for name, value in wanted.items())


def is_size(name: str) -> bool:
    return _SIZE.fullmatch(name) is not None


def size_series(name: str) -> str:
    """The name less its vCPU count. The sizes of one series draw on one family's quota."""
    match = _SIZE.fullmatch(name)
    return ("/".join(match.groups()) if match else name).lower()


def is_arm(name: str) -> bool:
    match = _SIZE.fullmatch(name)
    return match is not None and match[2].lower().startswith("p")
