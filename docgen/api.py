"""Routes and shapes, from the OpenAPI document."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from unittest.mock import MagicMock

from dispatcher.api import openapi
from dispatcher.api.app import make_app
from dispatcher.api.routing import JSON, admin_only
from docgen.markdown import code, described, link, table

Json = dict[str, Any]
_PRIVATE = "/api/v1/transfers"


def routes() -> Iterator[str]:
    parts = {name: MagicMock() for name in ("config", "queue", "scheduling", "pool", "logs")}
    app = make_app(**parts, token=str)
    document = openapi.document(app)
    declared = {(r.method.lower(), at.canonical): r for at, r in openapi.documented_routes(app)}
    operations = [
        (f"{method.upper()} {path}", operation, declared[method, path])
        for path, methods in sorted(document["paths"].items(), key=lambda item: _order(item[0]))
        for method, operation in methods.items()
        if not path.startswith(_PRIVATE)
    ]
    yield "# Routes"
    yield (
        "[The HTTP API](api.md) has what they share: tokens, errors and limits. "
        "[TES](tes.md#routes) has routes of its own."
    )
    yield table(
        ("Route", "Does", "Open to users"),
        (
            (
                link(title),
                described(f"The route {title}", operation["summary"]),
                "" if route.access is admin_only else "Yes",
            )
            for title, operation, route in operations
        ),
    )
    blocks = []
    for title, operation, route in operations:
        blocks += [
            f"## {title}",
            f"{operation['summary']}. {route.note}".strip(),
            *_route(operation),
        ]
    yield from blocks
    yield from _shapes(document["components"]["schemas"], "\n".join(blocks))


def _order(path: str) -> tuple[bool, str]:
    return not path.startswith("/api/"), path


def _route(operation: Json) -> Iterator[str]:
    sentences = []
    if body := operation.get("requestBody"):
        sentences.append(f"{'Takes' if body['required'] else 'May take'} {_content(body)}.")
    reply = next(iter(operation["responses"].values()))
    if "content" in reply:
        sentences.append(f"Replies with {_content(reply)}.")
    yield " ".join(sentences)
    shown = (p for p in operation["parameters"] if p["in"] != "path" or "enum" in p["schema"])
    yield table(("Parameter", "In", "Type", "Meaning"), map(_parameter, shown))


def _parameter(parameter: Json) -> tuple[str, ...]:
    schema = parameter["schema"]
    kind = _type(schema).removesuffix(" or null")
    return code(parameter["name"]), parameter["in"], kind, _meaning(schema, parameter["required"])


def _content(part: Json) -> str:
    [(media_type, content)] = part["content"].items()
    if events := content.get("x-events"):
        return "events of " + " and ".join(map(_type, events.values()))
    return _type(content["schema"]) if media_type == JSON else code(media_type)


def _meaning(schema: Json, required: bool = False) -> str:
    return f"{'Required. ' * required}{schema.get('description', '')}".strip()


def _shapes(schemas: Json, text: str) -> Iterator[str]:
    """Those that `text` leads to, and no others."""
    blocks: dict[str, str] = {}
    while names := set(re.findall(r"\[(\w+)\]\(#", text)) & schemas.keys() - blocks.keys():
        blocks |= {name: _shape(schemas[name]) for name in names}
        text = "\n".join(blocks.values())
    yield "## Shapes"
    for name in sorted(blocks, key=lambda name: name.lstrip("_")):
        yield from (f"### {name}", blocks[name])


def _shape(schema: Json) -> str:
    if "properties" not in schema:
        return f"{_type(schema)}."
    fields = schema["properties"].items()
    rows = [
        (code(*(name for name, _ in alike)), *cells)
        for cells, alike in groupby(fields, lambda field: (_type(field[1]), _meaning(field[1])))
    ]
    listed = table(("Field", "Type", "Meaning"), rows)
    return f"{' '.join(schema.get('description', '').split())}\n\n{listed}".strip()


def _type(schema: Json) -> str:
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        return link(name, name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(map(_type, choices)))
    if "enum" in schema or "const" in schema:
        return code(*schema.get("enum") or [schema["const"]])
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"map of {_type(values)}"
    return "time" if schema.get("format") == "date-time" else str(schema.get("type", "any"))
