"""Refuses a start or a reload that cannot work, or that would abandon or destroy instances."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import structlog
from pydantic import BaseModel, ValidationError

from dispatcher.config import arvados
from dispatcher.config.clouds import place_of
from dispatcher.config.schema import Config
from dispatcher.config.sections.queue import ARVADOS, SQLITE
from dispatcher.drivers.registry import check_drivers
from dispatcher.durable import write_durably
from dispatcher.model.errors import InvalidInput, StorageError
from dispatcher.queue.sql import rows
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import read_live
from dispatcher.service.notifier import require_apprise
from dispatcher.worker.ssh.keys import SETTING, load_or_create_key

log = structlog.get_logger()

_PUBLIC_KEY = "ssh_public_key"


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
    require_apprise(config)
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


class _LastQueue(BaseModel):
    """A stored format: the queue that a state directory last served."""

    instance_set: str
    on_sqlite: bool
    may_have_instances: bool


def claim_directory(config: Config, name: str, set_id: str, *, just_restored: bool) -> None:
    """Call before anything is bought. `name` is the database's."""
    path, on_sqlite = _path(config), config.dispatch.queue == SQLITE
    last = _read(path)
    if last and last.instance_set != set_id and last.may_have_instances:
        raise InvalidInput(
            f"Dispatch.Queue: {name} is not the queue that {path.parent} last served, whose "
            "instances may still run, and would bill unseen. Go back to that queue, restore a "
            "backup of it with --force, or destroy them with "
            f"`crunch-dispatch purge --instance-set {last.instance_set} --yes`"
        )
    if last and last.instance_set == set_id and last.on_sqlite != on_sqlite and not just_restored:
        raise InvalidInput(
            f"Dispatch.Queue: {name} is an old copy, and would repeat work: the queue has moved "
            f"to {'SQLite' if last.on_sqlite else 'PostgreSQL'}. Go back to that, or move it here "
            f"with backup and restore. If this is the newest copy after all, delete {path}"
        )
    claim = _LastQueue(instance_set=set_id, on_sqlite=on_sqlite, may_have_instances=True)
    if claim != last:
        _write(path, claim)


def note_no_instances(config: Config, set_id: str) -> None:
    """Frees the directory for another queue. A failure here errs on the safe side."""
    with suppress(StorageError):
        if (last := _read(_path(config))) and last.instance_set == set_id:
            _write(_path(config), last.model_copy(update={"may_have_instances": False}))


async def claim_key(config: Config, database: Database) -> None:
    """A leader that cannot log in to the VMs would take them for dead, and destroy them."""
    ours = _public_key(config)
    if await _compare_key(config, database, ours) != ours:
        await database.transact(lambda c: rows.put_setting(c, _PUBLIC_KEY, ours))


async def check_standbys_key(config: Config, database: Database) -> None:
    """So that the admin hears of it now, and not when the leader dies."""
    # Until a leader has stored its key, it may be generating one in the directory that we share.
    if await database.transact(lambda c: rows.setting(c, _PUBLIC_KEY)):
        ours = _public_key(config)
        if await _compare_key(config, database, ours) != ours:
            log.warning("the leader has another SSH key, so its VMs cannot be taken over")


async def _compare_key(config: Config, database: Database, ours: str) -> str | None:
    """The stored key. Static hosts do not count: their admin decides which keys they take."""
    stored = await database.transact(lambda c: rows.setting(c, _PUBLIC_KEY))
    if stored not in (None, ours) and any(not r.owned for r in await database.transact(read_live)):
        configured = config.containers.dispatch_private_key
        place = SETTING if configured else config.dispatch.state_dir / "ssh_key"
        raise InvalidInput(
            f"{place}: is not the SSH key that the instances in {database.name} were made with, "
            "so they would be taken for dead. Use that key or, if it is lost, destroy them with "
            "`crunch-dispatch purge --yes`"
        )
    return stored


def _public_key(config: Config) -> str:
    """Without its comment."""
    return " ".join(load_or_create_key(config).export_public_key().decode().split()[:2])


def _path(config: Config) -> Path:
    return config.dispatch.state_dir / "last_queue.json"


def _read(path: Path) -> _LastQueue | None:
    try:
        return _LastQueue.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError:
        raise StorageError(f"{path} is damaged: if Dispatch.Queue is right, delete it") from None


def _write(path: Path, last: _LastQueue) -> None:
    try:
        write_durably(path, last.model_dump_json().encode())
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
