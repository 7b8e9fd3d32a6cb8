"""`--dry-run`: checks a job as far as that needs no server, and prints its containers."""

import json
import sys

import yaml

from dispatcher.api.errors import ERRORS_MAX
from dispatcher.api.intake.requests import parse
from dispatcher.api.intake.specs import NewContainer
from dispatcher.api.native.placement import SubmitQuery, check_plannable
from dispatcher.cli import describe
from dispatcher.cli.submitting.jobs import JobRequest
from dispatcher.cli.terminal import print_json, print_lines, tell
from dispatcher.model.container import Spec
from dispatcher.model.errors import InvalidInput
from dispatcher.queue import dependencies, sources


def show(job: JobRequest, as_json: bool) -> None:
    try:
        query, specs = parse(SubmitQuery, job.limits), _specs(job)
        if ask := query.ask(len(specs)):
            check_plannable(specs, ask, query.limits)
        uuids = list(map(str, range(len(specs))))
        specs = dependencies.resolve(specs, uuids, lambda ref: "-dz642-" in ref)
        sources.check(specs, dict(zip(uuids, specs, strict=True)))
    except InvalidInput as error:
        raise job.located(error) from None
    entries = job.with_parents(job.parents)
    if as_json:
        print_json({"items": entries})
        return
    # JSON leaves no shared or subclassed value, which YAML would mark.
    plain = json.loads(json.dumps(entries))
    text = yaml.safe_dump(
        plain, sort_keys=False, default_flow_style=None, allow_unicode=True, width=sys.maxsize
    )
    print_lines(text.splitlines())
    plan = f", to be placed by the {ask.strategy} strategy with N = {ask.copies}" if ask else ""
    tell(f"{describe.count(len(entries))}{plan}; nothing was submitted")


def _specs(job: JobRequest) -> list[Spec]:
    specs: list[Spec] = []
    problems: list[str] = []
    for index, entry in enumerate(job.entries):
        try:
            specs.append(parse(NewContainer, entry, f"[{index}]").spec())
        except InvalidInput as error:
            problems += error.problems
        if len(problems) >= ERRORS_MAX:
            break
    if problems:
        raise InvalidInput(*problems)
    return specs
