"""The OpenAPI document, drawn from the routes and the types of their requests and replies."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from aiohttp import web
from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from typing_extensions import TypedDict

from dispatcher.api.auth import is_tes
from dispatcher.api.errors import ErrorsJson
from dispatcher.api.routing import BYTES, EVENTS, JSON, ROUTES, Route, any_user

Json = dict[str, Any]
_SCHEMAS = "#/components/schemas/"


@with_config(ConfigDict(extra="allow"))
class DocumentJson(TypedDict):
    """An OpenAPI 3.1 document."""


@Route("GET", "/api/v1/openapi.json", access=any_user, reply=DocumentJson, allow_head=True)
async def show(request: web.Request) -> Json:
    """This document."""
    return document(request.app)


def documented_routes(app: web.Application) -> Iterator[tuple[web.AbstractResource, Route]]:
    """TES has a specification of its own, and the dashboard's routes are no part of the API."""
    for added in app.router.routes():
        assert added.resource is not None
        path = added.resource.canonical
        if not (added.method == "HEAD" or path.startswith(("//", "/dashboard/")) or is_tes(path)):
            yield added.resource, app[ROUTES][added.handler]


def document(app: web.Application) -> Json:
    paths: dict[str, Json] = {}
    used: list[Any] = [ErrorsJson]
    for resource, route in documented_routes(app):
        described = _described(route, _path_parameters(resource))
        paths.setdefault(resource.canonical, {})[route.method.lower()] = described
        replies = route.reply.values() if isinstance(route.reply, dict) else [route.reply]
        used += (t for t in (route.query, route.body, *replies) if t and not isinstance(t, str))
    return {
        "openapi": "3.1.0",
        "info": {"title": "crunch-dispatch", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": _schemas(frozenset(used)),
        },
    }


class _SchemaGenerator(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Json")

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Defaults are left out: they are in our units, such as hundredths of a CPU."""
        return self.generate_inner(schema["schema"])


@cache
def _schemas(types: frozenset[Any]) -> Json:
    _, found = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template=_SCHEMAS + "{model}",
        schema_generator=_SchemaGenerator,
    )
    return {name: schema | {"title": name} for name, schema in found["$defs"].items()}


def _described(route: Route, parameters: list[Json]) -> Json:
    parameters += (
        _parameter(name, "query", {"type": "string"}, True) for name in route.required_query
    )
    if route.query:
        schema = route.query.model_json_schema(
            ref_template=_SCHEMAS + "{model}", schema_generator=_SchemaGenerator
        )
        parameters += (_parameter(name, "query", s) for name, s in schema["properties"].items())
    if route.idempotent:
        key = {"type": "string", "minLength": 1, "maxLength": 255}
        parameters.append(_parameter("Idempotency-Key", "header", key))
    refusal = {"description": "Refused", "content": {JSON: {"schema": _reference(ErrorsJson)}}}
    described = {
        "summary": route.summary,
        "operationId": route.operation_id,
        "parameters": parameters,
        "responses": {str(route.status): _success(route), "default": refusal},
    }
    if body := _body(route):
        described["requestBody"] = {"required": route.body_required, "content": body}
    return described


def _success(route: Route) -> Json:
    success: Json = {"description": "Done"}
    if isinstance(route.reply, dict):
        # OpenAPI 3.1 has no words of its own for the items of a stream.
        data = {name: _reference(kind) for name, kind in route.reply.items()}
        success["content"] = {EVENTS: {"x-events": data}}
    elif isinstance(route.reply, str):
        success["content"] = {route.reply: {}}
    elif route.reply:
        success["content"] = {JSON: {"schema": _reference(route.reply)}}
    if route.reply_headers:
        success["headers"] = {name: {"schema": {"type": "string"}} for name in route.reply_headers}
    return success


def _body(route: Route) -> Json | None:
    if route.takes_bytes:
        return {BYTES: {"schema": {"type": "string", "format": "binary"}}}
    if route.body is None:
        return None
    schema = _reference(route.body)
    if route.takes_list:
        schema = {"oneOf": [schema, {"type": "array", "items": schema, "minItems": 1}]}
    return {JSON: {"schema": schema}}


def _path_parameters(resource: web.AbstractResource) -> list[Json]:
    pattern = resource.get_info().get("pattern")
    groups = re.findall(r"\(\?P<(\w+)>([^()]*)\)", pattern.pattern) if pattern else []
    return [_parameter(name, "path", _matching(rule), True) for name, rule in groups]


def _matching(rule: str) -> Json:
    if re.fullmatch(r"[a-z|]+", rule):
        return {"type": "string", "enum": rule.split("|")}
    return {"type": "string", "pattern": f"^{rule}$"}


def _parameter(name: str, place: str, schema: Json, required: bool = False) -> Json:
    return {"name": name, "in": place, "required": required, "schema": schema}


def _reference(kind: Any) -> Json:
    return {"$ref": _SCHEMAS + kind.__name__.removesuffix("Json")}
