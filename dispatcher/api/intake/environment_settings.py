"""Gives each container that names an environment that environment's settings."""

from collections.abc import Mapping

from dispatcher.config.sections.environments import EnvironmentSettings
from dispatcher.config.validation import suggestion
from dispatcher.model.errors import InvalidInput
from dispatcher.model.network import network_with


def settings_for(
    name: str,
    given: Mapping[str, object],
    environments: Mapping[str, EnvironmentSettings],
    place: str,
) -> dict[str, object]:
    """The fields that the environment sets. A request may repeat them, but not differ."""
    prefix = f"{place}." if place else ""
    if (environment := environments.get(name)) is None:
        cause = f"{name[:100]!a} is not in Dispatch.Environments{suggestion(name, environments)}"
        raise InvalidInput(f"{prefix}environment: {cause}")
    network = network_with(environment.network, environment.ports)
    fields: dict[str, object] = {
        "vcpus": environment.resources.centi_cpus,
        "ram": environment.ram_bytes,
        "image": environment.image,
        "network": network,
        "ports": environment.ports if network else None,
        "inactivity_timeout": environment.inactivity_s if given.get("sandbox") else None,
    }
    fields = {key: value for key, value in fields.items() if value is not None}
    if clashes := [key for key, value in fields.items() if given.get(key, value) != value]:
        cause = f"is set by the environment {name}; leave out one or the other"
        raise InvalidInput(*(f"{prefix}{key}: {cause}" for key in clashes))
    return fields
