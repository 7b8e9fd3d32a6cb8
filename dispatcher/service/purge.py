"""Finds, and on request destroys, all that carries our tag."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

from dispatcher.config.schema import Config
from dispatcher.config.sections.cloud import LOOPBACK, STATIC
from dispatcher.config.sections.queue import ARVADOS, SQLITE
from dispatcher.drivers.protocol import Stocked, location_of
from dispatcher.model.errors import Conflict, DispatchError, InvalidInput, Occupied
from dispatcher.model.instance import InstanceRecord
from dispatcher.service import instance_set, state_dir, succession
from dispatcher.service.clearance import Clearance, Item
from dispatcher.service.cloud_access import chosen_clouds, open_cloud
from dispatcher.service.leadership import lead_arvados
from dispatcher.service.queue_database import open_database
from dispatcher.worker.tags import TagScheme


@dataclass(slots=True)
class Findings:
    instance_set: str
    clouds: dict[str, str]
    """Those that were searched, each with its driver."""
    owned: set[str] = field(default_factory=set)
    """Clouds whose machines are only released."""
    items: list[tuple[str, Item]] = field(default_factory=list)
    """Each with the name of its cloud."""
    problems: list[str] = field(default_factory=list)


async def purge(
    config: Config,
    *,
    cloud: str | None,
    set_id: str | None,
    destroy: bool,
    timeout_s: float,
    began: Callable[[], None] = lambda: None,
) -> Findings:
    """`began` is called once nothing is left to refuse."""
    names = chosen_clouds(config, cloud)
    if set_id is None and config.dispatch.queue == ARVADOS and not config.system_root_token:
        cause = "is unset, and the tag of a cluster's VMs follows from it; or give --instance-set"
        raise InvalidInput(config.locate(f"SystemRootToken: {cause}"))
    if set_id is None and not instance_set.has_database(config):
        [tag] = TagScheme(config.clouds[names[0]].tag_key_prefix, "").ownership
        raise InvalidInput(
            f"{config.dispatch.state_dir} has no instance set: give the dispatcher's --config or, "
            f"if its directory is lost, --instance-set with the value of a VM's tag {tag}"
        )
    async with AsyncExitStack() as stack:
        await _lead(stack, config)
        apart = stack.enter_context(instance_set.trial_config(config))
        set_id, known, used = await _recall(config, set_id)
        if cloud is None:
            _require_clouds(config, used)
        findings = Findings(set_id, {name: config.clouds[name].driver for name in names})
        began()

        async def visit(where: Config, name: str, tag_value: str) -> None:
            tags = TagScheme(config.clouds[name].tag_key_prefix, tag_value).ownership
            here = [record for record in known if record.cloud == name and where is config]
            try:
                async with open_cloud(where, name) as opened:
                    _require_same_place(
                        here, opened.settings.driver, await location_of(opened.driver)
                    )
                    if isinstance(opened.driver, Stocked):
                        findings.owned.add(name)
                    clearance = Clearance(
                        opened, tags, [r.instance_id for r in here if r.instance_id]
                    )
                    await (clearance.clear(timeout_s) if destroy else clearance.survey())
                findings.items += [(name, item) for item in clearance.items]
                problems = clearance.problems if destroy else clearance.listing_errors
            except DispatchError as error:
                problems = list(error.problems)
            findings.problems += [f"cloud {name}: {problem}" for problem in problems]

        sets = ((config, set_id), (apart, instance_set.trial_id(set_id)))
        await asyncio.gather(*(visit(where, name, tag) for name in names for where, tag in sets))
        await _record_gone(config, known, findings)
        all_gone = all(item.gone for _, item in findings.items)
        if destroy and cloud is None and all_gone and not findings.problems:
            succession.note_no_instances(config, set_id)
    findings.items.sort(key=lambda found: (found[0], found[1].kind, found[1].id))
    findings.problems = sorted(set(findings.problems))
    return findings


async def _recall(
    config: Config, set_id: str | None
) -> tuple[str, Sequence[InstanceRecord], set[tuple[str, str]]]:
    """The set's id, its live records, and the name and driver of each cloud to search."""
    try:
        if instance_set.has_database(config):
            async with instance_set.open_records(config) as records:
                if set_id in (None, records.instance_set_id):
                    live, used = await records.live(), await records.clouds_used()
                    paid = {pair for pair in used if pair[1] not in (LOOPBACK, STATIC)}
                    return records.instance_set_id, live, paid | {(r.cloud, r.driver) for r in live}
    except DispatchError:
        if set_id is None:  # A given id is the way round a damaged database.
            raise
    assert set_id is not None
    return set_id, (), set()


def _require_clouds(config: Config, used: set[tuple[str, str]]) -> None:
    lacking = [
        f"{config.dispatch.state_dir} has used the cloud {name!r}"
        f"{f' with the driver {driver}' if driver else ''}, which this config lacks: give the "
        "--config that has it, or --cloud NAME to search one cloud only"
        for name, driver in sorted(used)
        if name not in config.clouds or driver not in ("", config.clouds[name].driver)
    ]
    if lacking:
        raise InvalidInput(*lacking)


def _require_same_place(
    records: Sequence[InstanceRecord], driver: str, location: dict[str, str]
) -> None:
    for record in records:
        moves = record.moves_to(location)
        if record.driver not in ("", driver):
            moves = [f"Driver was {record.driver!r} and is now {driver!r}"]
        if moves:
            raise InvalidInput(
                f"our instances cannot be seen, as {', and '.join(moves)}: put it back"
            )


async def _record_gone(config: Config, known: Sequence[InstanceRecord], findings: Findings) -> None:
    """Or the next dispatcher would refuse a config that has moved on."""
    gone = {(name, item.id) for name, item in findings.items if item.gone}
    if ended := [r for r in known if (r.cloud, r.instance_id) in gone and not r.owned]:
        async with instance_set.open_records(config) as records:
            for record in ended:
                await records.save(replace(record, gone_at=time.time()))


async def _lead(stack: AsyncExitStack, config: Config) -> None:
    directory = config.dispatch.state_dir
    try:
        stack.enter_context(state_dir.lead(directory))
        if config.dispatch.queue == ARVADOS:
            await stack.enter_async_context(lead_arvados(config))
        elif config.dispatch.queue != SQLITE:
            database = await stack.enter_async_context(open_database(config))
            await database.lead(config.dispatch.lease_s)
    except Occupied as error:
        raise Conflict(
            f"{error}, and would replace what is destroyed: stop it, and any standby, first"
        ) from None
    except Conflict:
        raise Conflict(
            f"a dispatcher is using {directory}, and would replace what is destroyed: stop it first"
        ) from None
