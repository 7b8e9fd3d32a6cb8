"""The clouds of a config: which there are, where each is written, and its driver's defaults."""

from typing import Any

from dispatcher.config.fields import Mark
from dispatcher.config.schema import ClusterSettings
from dispatcher.config.sections.cloud import LOOPBACK, STATIC, CloudSettings
from dispatcher.config.sections.instance_types import TypeSettings
from dispatcher.config.sections.queue import ARVADOS
from dispatcher.config.validation import KeyPath
from dispatcher.model.instance_type import DEFAULT_CLOUD

_IGNORED_BY = {LOOPBACK: Mark.CLOUD_ONLY, STATIC: Mark.VM_ONLY}


def clouds_in(settings: ClusterSettings) -> dict[str, CloudSettings]:
    clouds = settings.dispatch.clouds
    if not clouds or "cloud_vms" in settings.containers.model_fields_set:
        clouds = {DEFAULT_CLOUD: settings.containers.cloud_vms, **clouds}
    return {name: _with_driver_defaults(cloud, settings) for name, cloud in clouds.items()}


def path_of(cloud: str) -> KeyPath:
    return ("Containers", "CloudVMs") if cloud == DEFAULT_CLOUD else ("Dispatch", "Clouds", cloud)


def place_of(cloud: str) -> str:
    return ".".join(map(str, path_of(cloud)))


def cloud_of(entry: TypeSettings, clouds: dict[str, CloudSettings]) -> str:
    """The name may be of no cloud, which the checks report."""
    return entry.cloud or (next(iter(clouds)) if len(clouds) == 1 else DEFAULT_CLOUD)


def is_inert(settings: ClusterSettings, marks: list[Any]) -> bool:
    """Whether a key of Arvados's has no effect with this config's queue."""
    arvados = settings.dispatch.queue == ARVADOS
    return Mark.UNUSED in marks or (Mark.ARVADOS_ONLY in marks and not arvados)


def is_ignored_by(driver: str, marks: list[Any]) -> bool:
    return driver in _IGNORED_BY and _IGNORED_BY[driver] in marks


def _with_driver_defaults(cloud: CloudSettings, settings: ClusterSettings) -> CloudSettings:
    defaults: dict[str, Any] = {}
    if cloud.driver in (LOOPBACK, STATIC):
        # These are up already, and run no first-boot script.
        defaults["boot_probe_command"] = "true"
    if cloud.driver == STATIC:
        defaults["max_instances"] = 0  # The list of hosts is the limit.
    if cloud.driver == LOOPBACK and not settings.instance_types:
        defaults["max_instances"] = 1  # Each would claim the whole host.
    unset = {name: value for name, value in defaults.items() if name not in cloud.model_fields_set}
    return cloud.model_copy(update=unset)
