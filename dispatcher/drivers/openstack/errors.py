"""Turns OpenStack's refusals into the pool's errors, each with the config key to change."""

import re
from collections.abc import Callable

from dispatcher.drivers.protocol import CloudError, OverQuota, RateLimited, Refused
from dispatcher.drivers.retries import retry_after_s
from dispatcher.model.instance_type import InstanceType

TEXT_MAX = 300
QUOTA = re.compile(
    r"quota exceeded|number of ports exceeded|VolumeLimitExceeded|ExceedsAvailableQuota", re.I
)
SOLD_OUT = re.compile(r"No valid host|Exceeded maximum number of retries", re.I)
ZONE_CLOSED = re.compile(r"availability zone", re.I)
NETWORK_FULL = re.compile(r"No fixed IP addresses|Failed to allocate the network", re.I)

# Nova has no error codes, only these words. The first match counts.
_KEYS = {
    r"user_data": "InstanceInitCommand",
    r"metadata": "ResourceTags",
    r"zero disk|volume is smaller|disk is (too )?small": "RootDiskSize",
    r"volume.type": "DriverParameters.VolumeType",
    r"security.group": "DriverParameters.SecurityGroups",
    r"availability zone": "DriverParameters.AvailabilityZones",
    r"key_name": "DriverParameters.KeyName",
    r"policy": "the roles of the credentials in DriverParameters",
    r"flavor": "the type's ProviderType",
    r"image": "ImageID",
    r"network|subnet": "DriverParameters.Networks",
}


class Rejected(Refused):
    """A 4xx answer that is not about the rate or the credentials."""

    def __init__(self, status: int, words: str) -> None:
        super().__init__(f"OpenStack refused (HTTP {status}: {words})")
        self.status = status
        self.words = words


def of_answer(status: int, body: object, retry_after: str | None) -> CloudError:
    words = tidy(_message(body)) or "no reason given"
    if status == 429 or (status == 413 and retry_after is not None and not QUOTA.search(words)):
        return RateLimited(f"OpenStack limits our rate (HTTP {status})", retry_after_s(retry_after))
    if 400 <= status < 500 and status != 408:
        return Rejected(status, words)
    return CloudError(f"OpenStack failed (HTTP {status}: {words})")


def of_create(error: Rejected, instance_type: InstanceType) -> Refused:
    if QUOTA.search(error.words):
        return over_quota(error.words, instance_type)
    for pattern, key in _KEYS.items():
        if re.search(pattern, error.words, re.I):
            return Refused(f"{error}: check {key}")
    return Refused(str(error))


def over_quota(words: str, refused: InstanceType) -> OverQuota:
    return OverQuota(f"the OpenStack project is at its quota ({words})", _scope(words, refused))


def tidy(text: str) -> str:
    """One printable line with no request id, so that repeats are equal."""
    text = re.sub(r"Neutron server returns request_ids.*|\(Request-ID: [^)]*\)", "", text)
    text = re.sub(r"req-[0-9a-f-]{36}", "", text)
    # A schema error quotes the value, and user data holds the instance's secret.
    text = re.sub(r"(?s)(attribute user_data)\b.*", r"\1", text)
    return "".join(filter(str.isprintable, " ".join(text.split())))[:TEXT_MAX].rstrip(". ")


def _scope(words: str, refused: InstanceType) -> Callable[[InstanceType], bool] | None:
    """Where cores or RAM ran out, a smaller flavor may still fit."""
    match = re.search(r"Quota exceeded for ([\w, ]+):", words)
    spent = set(match[1].split(", ")) if match else set()
    if not spent or not spent <= {"cores", "ram"}:
        return None
    return lambda other: (
        ("cores" in spent and other.vcpus >= refused.vcpus)
        or ("ram" in spent and other.ram_bytes >= refused.ram_bytes)
    )


def _message(body: object) -> str:
    """Each service wraps its message in a key of its own, such as badRequest or NeutronError."""
    if not isinstance(body, dict):
        return ""
    holders = [body, *(value for value in body.values() if isinstance(value, dict))]
    return next((str(holder["message"]) for holder in holders if "message" in holder), "")
