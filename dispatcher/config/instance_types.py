"""The types that a config offers: those it lists, their preemptible twins, or this host."""

import os
import shutil
from dataclasses import replace

from dispatcher.config.clouds import cloud_of, clouds_in
from dispatcher.config.schema import ClusterSettings
from dispatcher.config.sections.cloud import LOOPBACK, STATIC, CloudSettings
from dispatcher.config.sections.instance_types import TypeSettings
from dispatcher.model.instance_type import Gpu, InstanceType

HOST_TYPE = "localhost"

_DEFAULT_CONTAINER_RAM_BYTES = 2**30


def instance_types(settings: ClusterSettings) -> dict[str, InstanceType]:
    clouds = clouds_in(settings)
    types = {name: _listed(name, entry, clouds) for name, entry in settings.instance_types.items()}
    local = [name for name, cloud in clouds.items() if cloud.driver == LOOPBACK]
    if local and not types:
        types = {HOST_TYPE: _host(settings, local[0])}
    if factor := settings.containers.preemptible_price_factor:
        for kind in [kind for kind in types.values() if not (kind.preemptible or kind.owned)]:
            name = f"{kind.name}.preemptible"
            price = round(kind.price * factor, 12)
            types.setdefault(name, replace(kind, name=name, price=price, preemptible=True))
    return types


def _listed(name: str, entry: TypeSettings, clouds: dict[str, CloudSettings]) -> InstanceType:
    cloud = cloud_of(entry, clouds)
    return InstanceType(
        name=name,
        provider_type=entry.provider_type or name,
        vcpus=entry.vcpus,
        ram_bytes=entry.ram_bytes,
        price=entry.price,
        included_scratch_bytes=entry.included_scratch_bytes,
        added_scratch_bytes=entry.added_scratch_bytes,
        preemptible=entry.preemptible,
        gpu=Gpu(**dict(entry.gpu)),
        cloud=cloud,
        image_id=entry.image_id or clouds[cloud].image_id,
        arch=entry.arch,
        labels=tuple(entry.labels.items()),
        root_disk_bytes=entry.root_disk_bytes or clouds[cloud].root_disk_bytes,
        usable_ram_bytes=entry.usable_ram_bytes,
        owned=clouds[cloud].driver == STATIC,
    )


def _host(settings: ClusterSettings, cloud: str) -> InstanceType:
    state_dir = settings.dispatch.state_dir
    on_same_disk = next(path for path in (state_dir, *state_dir.parents) if os.path.exists(path))
    # On a small host, claim enough that the first container anyone tries can run.
    asked_bytes = _DEFAULT_CONTAINER_RAM_BYTES + settings.containers.reserve_extra_ram_bytes
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return InstanceType(
        name=HOST_TYPE,
        provider_type=HOST_TYPE,
        vcpus=len(os.sched_getaffinity(0)),
        ram_bytes=max(host_bytes, asked_bytes * 100 // 95),
        included_scratch_bytes=shutil.disk_usage(on_same_disk).total,
        cloud=cloud,
    )
