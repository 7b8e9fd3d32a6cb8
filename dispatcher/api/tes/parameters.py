"""Backend parameters: the fields of a container that TES has no word for."""

from typing import NamedTuple

from dispatcher.api.intake import fields, requests
from dispatcher.api.tes.documents import Resources
from dispatcher.api.wire.errors import ERRORS_MAX
from dispatcher.config.validation import suggestion
from dispatcher.model.errors import InvalidInput

_PLACE = "resources.backend_parameters"


class Parameters(requests.Request):
    gpus: fields.Count = 0
    timeout: fields.Timeout | None = None
    ram_max: fields.RamBytes | None = None
    priority: fields.Priority = 1
    retries: fields.Count = 0
    max_attempts: fields.Ordinal | None = None
    requires: fields.RequirementsText | None = None


class Sifted(NamedTuple):
    supported: dict[str, str]
    """As they were given."""
    warnings: list[str]


def sift(resources: Resources) -> Sifted:
    """What we do not support is dropped with a warning, or refused if the task is strict."""
    supported: dict[str, str] = {}
    problems: list[str] = []
    for key, value in (resources.backend_parameters or {}).items():
        if key.lower() in map(str.lower, supported):
            raise InvalidInput(f"{_PLACE}: {key!r} is given twice, as letter case does not count")
        if key.lower() in Parameters.model_fields:
            try:
                requests.parse(Parameters, {key.lower(): value}, _PLACE)
                supported[key] = value
            except InvalidInput as error:
                problems += error.problems
        elif len(problems) < ERRORS_MAX:
            hint = suggestion(key, Parameters.model_fields)
            problems.append(f"{_PLACE}: {key[:100]!r} is not supported{hint}")
    if problems and resources.backend_parameters_strict:
        raise InvalidInput(*problems)
    return Sifted(supported, [f"ignored {problem}" for problem in problems])
