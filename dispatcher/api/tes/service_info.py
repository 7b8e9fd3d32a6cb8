"""What the service says of itself."""

from functools import cache
from importlib import metadata
from pathlib import Path

from aiohttp import web

from dispatcher.api.auth import caller
from dispatcher.api.parts import PARTS
from dispatcher.api.tes.parameters import Parameters
from dispatcher.storage.roots import roots_for

_NAME = "crunch-dispatch"
_DESCRIPTION = "Runs batch containers on cloud VMs that it buys and gives back"


async def show(request: web.Request) -> web.Response:
    config = request.app[PARTS].config()
    return web.json_response(
        {
            "id": f"{_NAME}.{config.cluster_id}",
            "name": _NAME,
            "description": _DESCRIPTION,
            "version": _version(),
            "type": {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"},
            "organization": {
                "name": config.cluster_id,
                "url": f"{request.scheme}://{request.host}",
            },
            "storage": _storage(request),
            "tesResources_backend_parameters": list(Parameters.model_fields),
        }
    )


async def show_as_before_1_0(request: web.Request) -> web.Response:
    """The drafts of TES had it at another path, with these fields and no others."""
    return web.json_response({"name": _NAME, "doc": _DESCRIPTION, "storage": _storage(request)})


def _storage(request: web.Request) -> list[str]:
    config, user = request.app[PARTS].config(), caller(request)
    urls = (root.url for root in roots_for(config, user) if root.is_open_to(user))
    return [Path(url).as_uri() if url.startswith("/") else url for url in urls]


@cache
def _version() -> str:
    return metadata.version(_NAME)
