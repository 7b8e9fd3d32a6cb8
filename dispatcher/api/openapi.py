"""The OpenAPI document, built from the router and the models of requests and replies."""

import re
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ConfigDict
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from dispatcher.api.auth import is_tes
from dispatcher.api.operations import BYTES, EVENTS, JSON, OPERATIONS, Model, Operation
from dispatcher.api.shapes import base, fleet
from dispatcher.api.shapes import containers as work

Json = dict[str, Any]
_MODELS = "#/components/schemas/"
_EVENTS: dict[str, Model] = {"container": work.Container, "instance": fleet.InstanceEvent}

routes = web.RouteTableDef()


@routes.get("/api/v1/openapi.json")
async def show(request: web.Request) -> web.Response:
    return web.json_response(document(request.app))


class Document(base.Shape):
    """An OpenAPI 3.1 document."""

    model_config = ConfigDict(extra="allow")


class _Schemas(GenerateJsonSchema):
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Defaults are left out: they are in our units, such as hundredths of a CPU."""
        return self.generate_inner(schema["schema"])


def document(app: web.Application) -> Json:
    operations = {**OPERATIONS, show: Operation("This document", reply=Document)}
    paths: dict[str, Json] = {}
    for route in app.router.routes():
        assert route.resource is not None
        path = route.resource.canonical
        if (
            route.method != "HEAD"
            and not path.startswith(("//", "/dashboard/"))
            and not is_tes(path)
        ):
            operation = operations.get(route.handler, Operation(""))
            described = _described(operation, _path_parameters(route.resource))
            described["operationId"] = _name(route.handler)
            paths.setdefault(path, {})[route.method.lower()] = described
    used = (m for o in operations.values() for m in (o.query, o.body, o.reply))
    models: list[Model] = [m for m in used if m and not isinstance(m, str)]
    models += [*_EVENTS.values(), base.Errors]
    _, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=_MODELS + "{model}",
        schema_generator=_Schemas,
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "crunch-dispatch", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas["$defs"],
        },
    }


def _described(operation: Operation, parameters: list[Json]) -> Json:
    parameters += (_parameter(name, "query", {"type": "string"}, True) for name in operation.needs)
    if operation.query:
        schema = operation.query.model_json_schema(
            ref_template=_MODELS + "{model}", schema_generator=_Schemas
        )
        parameters += (_parameter(name, "query", s) for name, s in schema["properties"].items())
    if operation.idempotent:
        key = {"type": "string", "minLength": 1, "maxLength": 255}
        parameters.append(_parameter("Idempotency-Key", "header", key))
    refusal = {"description": "Refused", "content": {JSON: {"schema": _reference(base.Errors)}}}
    described = {
        "summary": operation.summary,
        "parameters": parameters,
        "responses": {str(operation.status): _success(operation), "default": refusal},
    }
    if body := _body(operation):
        described["requestBody"] = {"required": operation.body_required, "content": body}
    return described


def _name(handler: Handler) -> str:
    return f"{handler.__module__.rpartition('.')[2]}_{handler.__name__}"


def _success(operation: Operation) -> Json:
    success: Json = {"description": "Done"}
    if operation.reply == EVENTS:
        # OpenAPI 3.1 has no words of its own for the items of a stream.
        data = {name: _reference(shape) for name, shape in _EVENTS.items()}
        success["content"] = {EVENTS: {"x-events": data}}
    elif isinstance(operation.reply, str):
        success["content"] = {operation.reply: {}}
    elif operation.reply:
        success["content"] = {JSON: {"schema": _reference(operation.reply)}}
    if operation.reply_headers:
        success["headers"] = {
            name: {"schema": {"type": "string"}} for name in operation.reply_headers
        }
    return success


def _body(operation: Operation) -> Json | None:
    if operation.takes_bytes:
        return {BYTES: {"schema": {"type": "string", "format": "binary"}}}
    if operation.body is None:
        return None
    schema = _reference(operation.body)
    if operation.takes_list:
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


def _reference(model: Model) -> Json:
    return {"$ref": _MODELS + model.__name__}
