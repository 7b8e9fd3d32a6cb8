"""The kinds of value that a config holds, and the base of its sections."""

import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from dispatcher.config.validation import Duration, Size, keys_of
from dispatcher.model.type_labels import ARCH_ALIASES
from dispatcher.model.units import parse_duration, parse_size

ESTIMATED = " (estimated)"
"""Follows a figure in the dump that nobody set, so that it is not set when loaded again."""

_KEY_FILE_MAX_BYTES = 2**16


class Mark(Enum):
    """Annotations on a field."""

    SECRET = "masked in the dump"
    UNUSED = "accepted for Arvados's sake, with no effect"
    ARVADOS_ONLY = "no effect without the Arvados queue"
    CLOUD_ONLY = "no effect on loopback"
    VM_ONLY = "no effect on static hosts"
    ZERO_IS_DEFAULT = "zero or less keeps the default, as in Arvados"


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _keep_defaults(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        unset = {key for key in keys_of(cls) if data.get(key) is None}
        for field in cls.model_fields.values():
            if Mark.ZERO_IS_DEFAULT in field.metadata and is_zero_or_less(data.get(field.alias)):
                unset.add(str(field.alias))
        return {key: value for key, value in data.items() if key not in unset}


def is_zero_or_less(value: object) -> bool:
    text = str(value).strip()
    try:
        return text.startswith("-") or parse_duration(text) == 0
    except ValueError:
        return False


def without_sample(data: Any) -> Any:
    """Arvados's default file shows the shape of a map under the key SAMPLE."""
    if not isinstance(data, Mapping):
        return data
    return {key: value for key, value in data.items() if key != "SAMPLE"}


def _address(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(\[[\w:.%]+\]|[\w.-]*):)?([0-9]{1,5})", str(value).strip(), re.ASCII)
    if not match or int(match[2]) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:9006 or '[::1]:9006'")
    if match[1] == "":
        raise ValueError(f"names no host: write 127.0.0.1:{match[2]}, or 0.0.0.0:{match[2]}")
    return (match[1] or "127.0.0.1").strip("[]"), int(match[2])


def _address_text(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class SshAddress(NamedTuple):
    host: str
    port: int | None


def _ssh_address(value: object) -> SshAddress:
    text = str(value).strip()
    if text.count(":") > 1 and "[" not in text:
        text = f"[{text}]"
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|(\w[\w.-]*))(?::([0-9]{1,5}))?", text, re.ASCII)
    if not isinstance(value, str) or not match or not 0 < int(match[3] or 22) <= 65535:
        hint = "; the user's name goes in User" if "@" in text else ""
        raise ValueError(f"must be HOST or HOST:PORT, such as node1 or 10.0.0.5:2222{hint}")
    host = str(ipaddress.ip_address(match[1])) if match[1] else match[2].lower()
    return SshAddress(host, int(match[3]) if match[3] else None)


def ssh_address_text(address: SshAddress) -> str:
    return address.host if address.port is None else _address_text((address.host, address.port))


def _user_name(value: str) -> str:
    if not re.fullmatch(r"\S+", value) or not value.isprintable():
        raise ValueError("must be the name of a user, with no spaces")
    return value


def _port(value: object) -> object:
    if not isinstance(value, str) or not value[:1].isalpha():
        return 22 if value == "" else value
    try:
        return socket.getservbyname(value, "tcp")
    except OSError:
        raise ValueError("must be a port number or the name of a service") from None


def resolve_path(value: object, info: ValidationInfo) -> Path:
    text = str(value) if isinstance(value, str | Path) else ""
    if not text or not text.isprintable():
        raise ValueError("must be a path")
    base_dir: Path = (info.context or {}).get("base_dir", Path())
    return Path(os.path.abspath(base_dir / os.path.expanduser(text.removeprefix("file://"))))


def _file(value: object, info: ValidationInfo) -> Path:
    path = resolve_path(value, info)
    if os.path.isdir(path):
        raise ValueError(f"{path} is a directory, not a file")
    return path


def default_known_hosts() -> Path:
    return Path(os.path.expanduser("~/.ssh/known_hosts"))


def _directory(value: object, info: ValidationInfo) -> Path:
    path = resolve_path(value, info)
    if os.path.isfile(path):
        raise ValueError(f"{path} is a file, not a directory")
    return path


def _read_key_file(value: object, info: ValidationInfo) -> str:
    path = resolve_path(value, info)
    try:
        with path.open("rb") as file:
            return file.read(_KEY_FILE_MAX_BYTES).decode("utf-8-sig", "replace")
    except OSError as error:
        # What is not plainly a path may be the key itself.
        name = path if str(value).startswith("file://") else "the file that it names"
        raise ValueError(f"cannot read {name}: {error.strerror}") from None


def _pem_file(value: object, info: ValidationInfo) -> Path | None:
    if value == "":
        return None
    if "-----BEGIN" not in _read_key_file(value, info):
        raise ValueError("must name a file in PEM form")
    return resolve_path(value, info)


def _private_key(value: str, info: ValidationInfo) -> str:
    if not value:
        return value
    text = value if "-----BEGIN" in value else _read_key_file(value, info)
    if "PRIVATE KEY-----" not in text:
        raise ValueError("must be a private key in PEM or OpenSSH form, or name a file with one")
    return text


def _token(value: str) -> str:
    if not re.fullmatch(r"[!-~]*", value.strip()):
        raise ValueError("may hold only ASCII letters, digits and punctuation, with no spaces")
    return value.strip()


def _variable_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("is not a variable name: use a letter or _, then letters, digits or _")
    return value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _arch(value: object) -> object:
    return ARCH_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _disk_size(size_bytes: int) -> int:
    if 0 < size_bytes < 10**9:
        raise ValueError("must be at least 1GB, or 0; a number with no unit is in bytes")
    return size_bytes


def _ram(size_bytes: int) -> int:
    if not 2**20 <= size_bytes <= 2**50:
        raise ValueError("must be from 1MiB to 1PiB; a number with no unit is in bytes")
    return size_bytes


def _size_unless_estimated(value: Any) -> int | None:
    return None if str(value).endswith(ESTIMATED) else parse_size(value)


AnyArchName = BeforeValidator(_arch)
UnlessEstimated = BeforeValidator(_size_unless_estimated)
AnyCase = BeforeValidator(_lower)
Address = Annotated[tuple[str, int], BeforeValidator(_address), PlainSerializer(_address_text)]
Count = Annotated[int, Field(ge=0, le=10**9)]
PositiveCount = Annotated[int, Field(ge=1, le=10**9)]
Directory = Annotated[Path, BeforeValidator(_directory)]
DiskSize = Annotated[Size, AfterValidator(_disk_size)]
File = Annotated[Path, BeforeValidator(_file)]
Host = Annotated[SshAddress, PlainValidator(_ssh_address), PlainSerializer(ssh_address_text)]
UserName = Annotated[str, AfterValidator(_user_name)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Interval = Annotated[Duration, Field(gt=0)]
PemFile = Annotated[Path | None, BeforeValidator(_pem_file)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(_port)]
PrivateKey = Annotated[str, AfterValidator(_private_key), Mark.SECRET]
Ram = Annotated[Size, AfterValidator(_ram)]
Timer = Annotated[Duration, Mark.ZERO_IS_DEFAULT]
Token = Annotated[str, AfterValidator(_token), Mark.SECRET]
