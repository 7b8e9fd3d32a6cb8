"""The static driver's DriverParameters, and the hosts that they describe."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from dispatcher.config.fields import File, Host, Section, UserName, default_known_hosts
from dispatcher.config.validation import suggestion, validate
from dispatcher.drivers.protocol import Endpoint, Setup
from dispatcher.model.errors import InvalidInput
from dispatcher.model.instance_type import InstanceType


def _remote_path(value: str) -> str:
    # No shell expands a tilde for us, but sshd starts each command in the home directory.
    path = "./" + value[2:] if value.startswith("~/") else value
    if not path or not path.isprintable() or path[0] in "~-$":
        raise ValueError("must be a path on the host: absolute, or relative to the user's home")
    return path


RemotePath = Annotated[str, AfterValidator(_remote_path)]


class HostSettings(Section):
    address: Host = Field(
        alias="Address",
        description='`node1`, `node1:2222` or `"[fd00::1]:2222"`. The default port is `SSHPort`. '
        "`~/.ssh/config` is not read.",
    )
    user: UserName = Field(alias="User", description="Who logs in. An ordinary account is enough.")
    type_name: str = Field(
        default="",
        alias="Type",
        description="An entry of `InstanceTypes`: how much of the host containers may use. Unset, "
        "the cloud's only type.",
    )
    directory: RemotePath = Field(
        default=".crunch-dispatch",
        alias="Directory",
        description="Absolute, or relative to the user's home. It must survive a reboot.",
    )
    python: RemotePath = Field(
        default="python3", alias="Python", description="The interpreter for the runner."
    )
    sudo: bool = Field(default=False, alias="Sudo", description="Start the runner with `sudo -n`.")


class Parameters(Section):
    hosts: list[HostSettings] = Field(
        default=[], alias="Hosts", max_length=10_000, description="Up to 10,000."
    )
    known_hosts: File = Field(
        default_factory=default_known_hosts,
        alias="KnownHosts",
        description="[Verifies the hosts' keys](clouds/static.md#host-keys). Unset, "
        "`~/.ssh/known_hosts`.",
    )


@dataclass(frozen=True, slots=True)
class StaticHost:
    endpoint: Endpoint
    """Its directory is the parent of the runner's."""
    instance_type: InstanceType


def read_parameters(setup: Setup) -> tuple[list[StaticHost], Path]:
    """The hosts that have a type, and the known_hosts file. Raises InvalidInput."""
    place = f"{setup.place}.DriverParameters"
    parameters = validate(Parameters, setup.settings.driver_parameters, place, setup.base_dir)
    endpoints = [
        Endpoint(
            host.address.host,
            host.address.port or setup.settings.ssh_port,
            host.user,
            host.directory,
            host.python,
            host.sudo,
        )
        for host in parameters.hosts
    ]
    types = {kind.name: kind for kind in setup.types}
    if problems := list(_problems(parameters.hosts, endpoints, types)):
        raise InvalidInput(*(f"{place}.{problem}" for problem in problems))
    machines = [
        StaticHost(endpoint, types.get(host.type_name, setup.types[0]))
        for host, endpoint in zip(parameters.hosts, endpoints, strict=True)
        if types
    ]
    return machines, parameters.known_hosts


def _problems(
    hosts: list[HostSettings], endpoints: list[Endpoint], types: dict[str, InstanceType]
) -> Iterator[str]:
    first_at: dict[tuple[str, int], int] = {}
    for index, (host, endpoint) in enumerate(zip(hosts, endpoints, strict=True)):
        if (first := first_at.setdefault((endpoint.host, endpoint.port), index)) != index:
            yield f"Hosts[{index}].Address: repeats that of Hosts[{first}]"
        if host.type_name not in types and (host.type_name or len(types) > 1):
            names = ", ".join(map(ascii, types)) or "it has none"
            yield (
                f"Hosts[{index}].Type: must be one of the InstanceTypes whose Cloud is this one "
                f"({names}){suggestion(host.type_name, types)}"
            )
