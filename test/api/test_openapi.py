import json
import re
from pathlib import Path
from unittest.mock import MagicMock

from dispatcher.api.app import make_app
from dispatcher.api.auth import is_tes

DOCUMENT = "/api/v1/openapi.json"


async def test_the_document_describes_every_route(api):
    await api.errors(401, "GET", DOCUMENT, token=None)
    document = await api.json(DOCUMENT)
    described = {
        (method.upper(), path): operation
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
    assert [route for route, operation in described.items() if not operation["summary"]] == []
    parts = {name: MagicMock() for name in ("config", "queue", "scheduling", "pool", "logs")}
    routes = [r for r in make_app(**parts, token=str).router.routes() if r.method != "HEAD"]
    routes = [r for r in routes if not is_tes(r.resource.canonical)]  # TES has a specification.
    routes = [r for r in routes if not r.resource.canonical.startswith("/dashboard/")]
    assert set(described) == {(r.method, r.resource.canonical.replace("//", "/")) for r in routes}
    for (_, path), operation in described.items():
        in_path = [p["name"] for p in operation["parameters"] if p["in"] == "path"]
        assert in_path == re.findall(r"\{(\w+)\}", path)

    models = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) <= set(models)
    assert models["_NewHook"]["required"] == ["command"]
    for name, model in models.items():
        for field, schema in model.get("properties", {}).items():
            assert schema.keys() & {"type", "anyOf", "$ref"}, f"{name}.{field} has no type"
            assert "default" not in schema


async def test_operation_ids_stay_since_generated_clients_call_them(api):
    """They follow module and handler names. After a rename, set the old `operation_id`."""
    found = {
        f"{method.upper()} {path}": operation["operationId"]
        for path, operations in (await api.json(DOCUMENT))["paths"].items()
        for method, operation in operations.items()
    }
    assert found == json.loads(Path(__file__).with_name("operation_ids.json").read_text())
    assert len(set(found.values())) == len(found)


async def test_schema_names_stay_since_generated_clients_name_classes_after_them(api):
    released = Path(__file__).with_name("schema_names.txt").read_text().split()
    assert set(released) - (await api.json(DOCUMENT))["components"]["schemas"].keys() == set()
