"""Turns a task into a container."""

import math
from typing import Any

from dispatcher.api.intake import requests
from dispatcher.api.tes import documents
from dispatcher.api.tes.documents import GB, NewTask, normal
from dispatcher.api.tes.parameters import Parameters, sift
from dispatcher.config.sections.tes import TesSettings
from dispatcher.model.container import Spec, Step
from dispatcher.model.files import Input, Output
from dispatcher.model.resources import CENTI, Resources
from dispatcher.model.tes import Task

_RAM_BYTES_LEAST = 64 * 2**20
"""With much less, an engine could not start the command."""


def spec_of(task: NewTask, user: str, settings: TesSettings) -> Spec:
    asked = task.resources
    supported, warnings = sift(asked)
    if asked.zones:
        warnings.append("ignored resources.zones: the dispatcher chooses where a task runs")
    supplied = settings.supplied(user, task.name, task.tags)
    preemptible = bool(supplied.pop("preemptible", False))
    chosen = requests.parse(Parameters, supplied | {k.lower(): v for k, v in supported.items()})
    return Spec(
        steps=tuple(map(_step, task.executors)),
        resources=Resources(
            centi_cpus=(asked.cpu_cores or 1) * CENTI,
            ram_bytes=max(math.ceil((asked.ram_gb or 1) * GB), _RAM_BYTES_LEAST),
            scratch_bytes=math.ceil((asked.disk_gb or 0) * GB),
            gpus=chosen.gpus,
        ),
        name=task.name,
        labels=task.tags,
        requires=tuple(sorted((chosen.requires or {}).items())),
        preemptible=preemptible if asked.preemptible is None else asked.preemptible,
        priority=chosen.priority,
        timeout_s=chosen.timeout,
        ram_max_bytes=chosen.ram_max,
        retries=chosen.retries,
        max_attempts=chosen.max_attempts,
        inputs=tuple(map(_input, task.inputs)),
        outputs=tuple(map(_output, task.outputs)),
        volumes=tuple(dict.fromkeys(map(normal, task.volumes))),
        tes=Task(_document(task, supported), tuple(warnings)),
    )


def _step(executor: documents.Executor) -> Step:
    return Step(
        executor.command,
        executor.env or {},
        executor.image,
        workdir=normal(executor.workdir) if executor.workdir else "",
        stdin=executor.stdin and normal(executor.stdin),
        stdout=executor.stdout and normal(executor.stdout),
        stderr=executor.stderr and normal(executor.stderr),
        ignore_error=bool(executor.ignore_error),
    )


def _input(entry: documents.Input) -> Input:
    if entry.is_inline:
        return Input(normal(entry.path), content=entry.content)
    return Input(normal(entry.path), entry.url)


def _output(entry: documents.Output) -> Output:
    """All are optional, since clients list outputs that a command need not make."""
    path, url = normal(entry.path), entry.url.rstrip("/")
    if entry.has_wildcards:
        return Output(path, f"{url}/", optional=True, path_prefix=entry.prefix)
    return Output(path, url or "/", optional=True, directory=entry.type == "DIRECTORY")


def _document(task: NewTask, parameters: dict[str, str]) -> dict[str, Any]:
    document = task.model_dump(
        exclude_unset=True, exclude={"inputs": {"__all__": {"content"}}}, warnings=False
    )
    if task.resources.backend_parameters:
        document["resources"]["backend_parameters"] = parameters
    return document
