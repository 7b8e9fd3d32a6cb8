"""The shapes of TES 1.1, as an OpenAPI document.

No package holds GA4GH's own file, so this one is written from it, and is stricter: it allows no
unknown field. TES_SPECIFICATION names a copy of GA4GH's file, to test against that instead.
"""

import json
import os
import re
from functools import cache
from pathlib import Path

import yaml
from jsonschema import Draft4Validator

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
PAIRS = {"type": "object", "additionalProperties": TEXT}
TIME = TEXT | {"pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z$"}
STATES = "UNKNOWN QUEUED INITIALIZING RUNNING COMPLETE EXECUTOR_ERROR SYSTEM_ERROR CANCELED"


def one_of(words):
    return TEXT | {"enum": words.split()}


def many(item):
    return {"type": "array", "items": item}


def record(required, texts="", **others):
    properties = dict.fromkeys(texts.split(), TEXT) | others
    shape = {"type": "object", "properties": properties, "additionalProperties": False}
    return shape | ({"required": required.split()} if required else {})


FILE_TYPE = one_of("FILE DIRECTORY")
EXECUTOR = record(
    "image command",
    "image workdir stdin stdout stderr",
    command=many(TEXT),
    env=PAIRS,
    ignore_error=FLAG,
)
RESOURCES = record(
    "",
    cpu_cores=WHOLE,
    ram_gb=NUMBER,
    disk_gb=NUMBER,
    preemptible=FLAG,
    zones=many(TEXT),
    backend_parameters=PAIRS,
    backend_parameters_strict=FLAG,
)
LOG = record(
    "logs outputs",
    logs=many(
        record("exit_code", "stdout stderr", start_time=TIME, end_time=TIME, exit_code=WHOLE)
    ),
    outputs=many(record("url path size_bytes", "url path size_bytes")),
    metadata=PAIRS,
    start_time=TIME,
    end_time=TIME,
    system_logs=many(TEXT),
)
TASK = record(
    "executors",
    "id name description",
    state=one_of(STATES),
    executors=many(EXECUTOR),
    inputs=many(
        record("path", "name description url path content", type=FILE_TYPE, streamable=FLAG)
    ),
    outputs=many(record("path url", "name description url path path_prefix", type=FILE_TYPE)),
    resources=RESOURCES,
    volumes=many(TEXT),
    tags=PAIRS,
    logs=many(LOG) | {"readOnly": True},
    creation_time=TIME | {"readOnly": True},
)
SERVICE_TYPE = record("group artifact version", "group artifact version")
SERVICE = record(
    "id name type organization version",
    "id name description version",
    type=SERVICE_TYPE,
    organization=record("name url", "name url"),
    storage=many(TEXT),
    tesResources_backend_parameters=many(TEXT),
)


def operation(reply, body=None, **parameters):
    def as_json(schema):
        return {"content": {"application/json": {"schema": schema}}}

    described = {
        "parameters": [
            {"name": name, "in": "path" if name == "id" else "query", "schema": schema}
            | {"required": name == "id"}
            for name, schema in parameters.items()
        ],
        "responses": {"200": {"description": ""} | as_json(reply)},
    }
    return described | ({"requestBody": {"required": True} | as_json(body)} if body else {})


def our_own():
    task, view = {"$ref": "#/components/schemas/tesTask"}, one_of("MINIMAL BASIC FULL")
    search = operation(
        record("tasks", "next_page_token", tasks=many(task)),
        name_prefix=TEXT,
        state=one_of(f"{STATES} PAUSED PREEMPTED CANCELING"),
        tag_key=many(TEXT),
        tag_value=many(TEXT),
        page_size=WHOLE,
        page_token=TEXT,
        view=view,
    )
    return {
        "openapi": "3.0.1",
        "info": {"title": "TES", "version": "1.1.0"},
        "paths": {
            "/service-info": {"get": operation(SERVICE)},
            "/tasks": {"get": search, "post": operation(record("id", "id"), body=task)},
            "/tasks/{id}": {"get": operation(task, id=TEXT, view=view)},
            "/tasks/{id}:cancel": {"post": operation(record(""), id=TEXT)},
        },
        "components": {"schemas": {"tesTask": TASK}},
    }


def published(path):
    """Its two references to the web lead to our shapes instead."""
    text = json.dumps(yaml.safe_load(Path(path).read_text()), default=str)
    document = json.loads(re.sub(r'("\$ref": ")https:[^#]*', r"\1", text))
    document["components"]["schemas"] |= {"Service": SERVICE, "ServiceType": SERVICE_TYPE}
    return document


@cache
def specification(minimal=False):
    """It requires `executors` of every task, yet says that MINIMAL has only `id` and `state`."""
    path = os.environ.get("TES_SPECIFICATION")
    document = published(path) if path else json.loads(json.dumps(our_own()))
    if minimal:
        document["components"]["schemas"]["tesTask"] |= {
            "required": ["id", "state"],
            "maxProperties": 2,
        }
    return document


def check_reply(method, route, view, reply):
    document = specification(minimal=(view or "MINIMAL").upper() == "MINIMAL")
    content = document["paths"][route][method.lower()]["responses"]["200"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    Draft4Validator(schema).validate(reply)
