"""Refuses a submission whose URLs are not allowed. Whether an input exists is not asked yet."""

import asyncio
from collections.abc import Sequence
from functools import cache

from crunch_run.staging import patterns
from dispatcher.api.wire.errors import ERRORS_MAX
from dispatcher.config.schema import Config
from dispatcher.model.container import Spec
from dispatcher.model.errors import InvalidInput
from dispatcher.storage.roots import Location, OutsideRoots, Roots


async def check_urls(specs: Sequence[Spec], user: str, config: Config) -> None:
    if any(spec.inputs or spec.outputs for spec in specs):
        await asyncio.to_thread(_check, specs, Roots(config, user))


def _check(specs: Sequence[Spec], roots: Roots) -> None:
    check = cache(roots.check)
    problems: list[str] = []
    outside: dict[str, OutsideRoots] = {}

    def located(url: str, writing: bool, place: str) -> Location | None:
        try:
            return check(url, writing)
        except OutsideRoots as error:
            outside[place] = error
            return None
        except InvalidInput as error:
            problems.append(f"{place}.url: {error}")
            if len(problems) > ERRORS_MAX:
                raise InvalidInput(*problems) from None
            return None

    for index, spec in enumerate(specs):
        for number, entry in enumerate(spec.inputs):
            if entry.url is not None:
                located(entry.url, False, f"[{index}].inputs[{number}]")
        taken: dict[Location, int] = {}
        for number, output in enumerate(spec.outputs):
            place = f"[{index}].outputs[{number}]"
            location = located(output.url, True, place)
            shares = output.url.endswith("/") or patterns.split(output.path)
            if location and not shares and taken.setdefault(location, number) != number:
                problems.append(f"{place}.url: collides with that of outputs[{taken[location]}]")
    if outside:
        problems.insert(0, f"{next(iter(outside))}.url: {roots.as_one([*outside.values()])}")
    if problems:
        raise InvalidInput(*problems)
