"""Checks data against a pydantic model, and words what is wrong for the person who wrote it."""

import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, PlainSerializer, ValidationError
from pydantic_core import ErrorDetails

from dispatcher.model.errors import InvalidInput
from dispatcher.model.units import format_duration, format_size, parse_duration, parse_size

Size = Annotated[
    int,
    BeforeValidator(parse_size),
    PlainSerializer(lambda size: format_size(size, exact=True), when_used="json"),
]
Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    PlainSerializer(lambda seconds: format_duration(seconds, exact=True), when_used="json"),
]

PROBLEMS_MAX = 100

Model = TypeVar("Model", bound=BaseModel)
KeyPath = tuple[str | int, ...]

_KEY_SHOWN_MAX = 64
_CAUSES = {
    "missing": "is required",
    "model_type": "must be a mapping of keys to values",
    "dict_type": "must be a mapping of keys to values",
    "list_type": "must be a list",
    "tuple_type": "must be a list",
    "string_type": "must be text",
    "int_type": "must be a whole number",
    "int_parsing": "must be a whole number",
    "int_from_float": "must be a whole number",
    "float_type": "must be a number",
    "float_parsing": "must be a number, such as 2 or 0.5",
    "bool_type": "must be true or false",
    "bool_parsing": "must be true or false",
}


class FieldProblem(NamedTuple):
    path: KeyPath
    cause: str
    unknown_key: bool = False

    def text(self, place: str = "") -> str:
        place = self.place(place)
        return f"{place}: {self.cause}" if place else self.cause

    def place(self, place: str = "") -> str:
        for index, step in enumerate(self.path, 1):
            if isinstance(step, int):
                place += f"[{step}]"
            else:
                key = _shown(step, self.unknown_key and index == len(self.path))
                place += f".{key}" if place else key
        return place


def validate(model: type[Model], data: object, place: str = "", base_dir: Path = Path()) -> Model:
    """Raises InvalidInput, with a `place.field[3]: cause` for each problem."""
    try:
        return model.model_validate(data, context={"base_dir": base_dir})
    except ValidationError as error:
        problems = problems_in(error, model, PROBLEMS_MAX)
        texts = [problem.text(place) for problem in problems]
        if more := error.error_count() - len(problems):
            texts.append(f"and {more} more problems")
        raise InvalidInput(*texts) from None


def problems_in(
    error: ValidationError, model: type[BaseModel], limit: int | None = None
) -> list[FieldProblem]:
    details = error.errors(include_url=False, include_input=False)
    return [_problem(detail, model) for detail in details[:limit]]


def suggestion(word: str, choices: Iterable[str]) -> str:
    """`; did you mean X?`, or nothing."""
    by_folded = {_folded(choice): choice for choice in choices}
    folded = _folded(word[:_KEY_SHOWN_MAX])
    close = difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.7)
    close = close or [choice for choice in by_folded if len(folded) > 2 and folded in choice]
    return f"; did you mean {by_folded[close[0]]}?" if close else ""


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    """The keys as users write them, each with its type."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _problem(detail: ErrorDetails, model: type[BaseModel]) -> FieldProblem:
    path = detail["loc"]
    if detail["type"] == "extra_forbidden":
        return FieldProblem(path, "unknown key" + _hint(model, path), unknown_key=True)
    cause = _CAUSES.get(detail["type"]) or detail["msg"].removeprefix("Value error, ")
    cause = re.sub(r"^(Input|String|List|Tuple|Dictionary|Value) should", "must", cause)
    cause = cause.replace(" after validation", "")
    if path[-1:] == ("[key]",):
        return FieldProblem(path[:-1], f"the key {cause}")
    return FieldProblem(path, cause)


def _hint(model: type[BaseModel], path: KeyPath) -> str:
    key = str(path[-1])
    if re.match(r"\w+[:=]", key):
        return "; write a colon and a space after a key"
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", key):
        return "; write a number with no comma"
    here: Any = model
    for step in path[:-1]:
        here = _type_below(here, step)
    keys = keys_of(here) if _is_model(here) else {}
    # A right key at the wrong depth is wrongly indented, so suggest its place and not a spelling.
    places = [place for place in _key_paths(model) if place[-1] == key]
    if places and _folded(key) not in map(_folded, keys):
        return f"; did you mean {'.'.join(places[0])}?"
    for name, annotation in keys.items():
        entry: Any = _type_below(annotation, "") if get_origin(annotation) is dict else None
        if _is_model(entry) and key in keys_of(entry):
            return f"; did you mean {FieldProblem((*path[:-1], name, 'NAME', key), '').place()}?"
    return suggestion(key, keys)


def _type_below(annotation: Any, step: str | int) -> Any:
    if _is_model(annotation):
        return _without_none(keys_of(annotation).get(str(step)))
    arguments = get_args(annotation) or (None,)
    return _without_none(arguments[-1 if get_origin(annotation) in (dict, Mapping) else 0])


def _without_none(annotation: Any) -> Any:
    return get_args(annotation)[0] if type(None) in get_args(annotation) else annotation


def _key_paths(model: type[BaseModel]) -> Iterable[tuple[str, ...]]:
    for key, annotation in keys_of(model).items():
        yield (key,)
        if _is_model(annotation):
            yield from ((key, *below) for below in _key_paths(annotation))


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type(BaseModel))


def _folded(key: str) -> str:
    return re.sub(r"[-_ ]", "", key).casefold()


def _shown(key: str, unknown: bool) -> str:
    # `Token:abc` and `Token=abc` are read as one key, which would give away the value.
    shown = re.split(r"(?<=[:=])", key, maxsplit=1)[0] if unknown else key
    shown = shown[:_KEY_SHOWN_MAX]
    shown += "..." if shown != key else ""
    return shown if shown and shown.isprintable() else ascii(shown)
