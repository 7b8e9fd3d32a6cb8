"""Which configs a dispatcher starts with, and which changes it takes without a restart."""

from collections.abc import Iterator

from dispatcher.config import arvados
from dispatcher.config.clouds import place_of
from dispatcher.config.schema import Config
from dispatcher.config.sections.queue import ARVADOS
from dispatcher.drivers.registry import check_drivers
from dispatcher.model.errors import InvalidInput


def check_change(before: Config, after: Config) -> None:
    check_config(after)
    if moved := sorted(before.clouds.keys() ^ after.clouds.keys()):
        cause = "adding or dropping a cloud needs a restart"
        raise InvalidInput(*(f"{place_of(name)}: {cause}" for name in moved))
    old, new = dict(fixed_at_start(before)), dict(fixed_at_start(after))
    if changed := [key for key in old if old[key] != new.get(key)]:
        raise InvalidInput(*(f"{key}: a change needs a restart" for key in changed))


def check_config(config: Config) -> None:
    check_drivers(config)
    if config.dispatch.queue == ARVADOS and (gaps := list(arvados.gaps_in(config))):
        raise InvalidInput(*(config.locate(gap.text()) for gap in gaps))
    if not config.types:
        cause = "is empty, so nothing can run; `crunch-dispatch catalog` writes a cloud's types"
        raise InvalidInput(config.locate(f"InstanceTypes: {cause}"))


def fixed_at_start(config: Config) -> Iterator[tuple[str, object]]:
    yield "Clusters", config.cluster_id
    yield "Dispatch.Listen", config.dispatch.listen
    yield "Dispatch.StateDir", config.dispatch.state_dir
    yield "Dispatch.Queue", config.dispatch.queue
    yield "Dispatch.Lease", config.dispatch.lease_s
    yield "TLS", config.tls
    yield "Containers.DispatchPrivateKey", config.containers.dispatch_private_key
    if config.dispatch.queue == ARVADOS:
        yield "SystemRootToken", config.system_root_token
        yield "Services", config.services
        yield "API", config.api
        yield "PostgreSQL", config.postgresql
        containers, vms = config.containers, config.containers.cloud_vms
        yield "Containers.CrunchRunCommand", containers.crunch_run_command
        yield "Containers.LocalKeepBlobBuffersPerVCPU", containers.local_keep_blob_buffers_per_vcpu
        yield "Containers.CloudVMs.PollInterval", vms.poll_interval_s
        yield "Containers.CloudVMs.DeployRunnerBinary", vms.deploy_runner_binary
        yield "Containers.CloudVMs.DeployRunnerDirectory", vms.deploy_runner_directory
    for name, cloud in config.clouds.items():
        place = place_of(name)
        yield f"{place}.Driver", cloud.driver
        yield f"{place}.DriverParameters", cloud.driver_parameters
        yield f"{place}.SSHPort", cloud.ssh_port
        yield f"{place}.TagKeyPrefix", cloud.tag_key_prefix
        # Static hosts are given their types when the driver is opened.
        owned = {
            kind.name: kind.provider_type
            for kind in config.types.values()
            if kind.owned and kind.cloud == name
        }
        yield f"InstanceTypes (the names of those in {place})", owned
