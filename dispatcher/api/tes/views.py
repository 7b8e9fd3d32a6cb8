"""A task as a client reads it."""

from enum import StrEnum
from typing import Any

from dispatcher.api.parts import Parts
from dispatcher.api.replies import Json, timestamp
from dispatcher.api.tes.task_logs import task_log
from dispatcher.model.container import Container
from dispatcher.model.task_state import task_state

_NEW_IN_1_1 = {
    "executors": {"ignore_error"},
    "inputs": {"streamable"},
    "outputs": {"path_prefix"},
    "resources": {"backend_parameters", "backend_parameters_strict"},
}


class View(StrEnum):
    MINIMAL = "MINIMAL"
    BASIC = "BASIC"
    FULL = "FULL"


async def task_reply(container: Container, view: View, parts: Parts, for_1_0: bool) -> Json:
    minimal: Json = {"id": container.uuid, "state": task_state(container)}
    if view is View.MINIMAL:
        return minimal
    assert container.spec.tes
    document = dict(container.spec.tes.document)
    if view is View.FULL and "inputs" in document:
        document["inputs"] = [
            entry if kept.content is None else entry | {"content": kept.content}
            for entry, kept in zip(document["inputs"], container.spec.inputs, strict=True)
        ]
    if "outputs" in document:
        document["outputs"] = _with_real_types(document["outputs"], container)
    if for_1_0:
        for key in _NEW_IN_1_1.keys() & document:
            document[key] = _without(_NEW_IN_1_1[key], document[key])
    log = await task_log(container, parts, full=view is View.FULL)
    return minimal | document | {"creation_time": timestamp(container.created_at), "logs": [log]}


def _with_real_types(outputs: list[Json], container: Container) -> list[Json]:
    result = container.attempts[-1].result if container.attempts else None
    types = {
        c.path: "FILE" if c.listing and not c.listing[0][0] else "DIRECTORY"
        for c in (result.collected if result else ())
    }
    return [
        entry | {"type": types[kept.path]} if kept.path in types and not kept.path_prefix else entry
        for entry, kept in zip(outputs, container.spec.outputs, strict=True)
    ]


def _without(keys: set[str], part: Any) -> object:
    if isinstance(part, list):
        return [_without(keys, item) for item in part]
    return {key: value for key, value in part.items() if key not in keys}
