"""Says where the outputs of a `run` are now: on this machine, on the server, or on neither."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cache

from dispatcher.client.api import TRANSFERS, ApiClient
from dispatcher.client.replies import Json
from dispatcher.model.errors import NotFound
from dispatcher.model.files import aside_urls, split_transfer

Places = Mapping[tuple[str, int], tuple[str, bool]]
"""By uuid and index in `collected`: where an output was downloaded, and whether that is aside."""


def with_whereabouts(
    client: ApiClient, containers: Sequence[Json], places: Places | None = None
) -> list[Json]:
    """Add `downloaded_to`, or else `on_server` and `kept_until`, to each such item of `collected`.

    Without `places`, this machine's records say what it has downloaded.
    """
    concerned = {
        c["uuid"] for c in containers if any(split_transfer(o["url"]) for o in c["collected"])
    }
    if not concerned:
        return list(containers)
    known = _recorded(concerned) if places is None else places

    @cache
    def on_server(area: str, user: str | None) -> Json:
        with suppress(NotFound):
            reply = client.call("GET", f"{TRANSFERS}/{area}", {"user": user})
            return {"on_server": True, "kept_until": reply["kept_until"]}
        return {"on_server": False}

    def located(container: Json, number: int, stored: Json) -> Json:
        if not (found := split_transfer(stored["url"])):
            return stored
        place, aside = known.get((container["uuid"], number), ("", False))
        if not os.path.exists(place):
            return stored | on_server(found[0], container.get("user"))
        if aside and not stored.get("instead_of"):
            url = aside_urls(stored["url"], container["uuid"])[0]
            stored = stored | {"url": url, "instead_of": stored["url"]}
        return stored | {"downloaded_to": place}

    return [
        c | {"collected": [located(c, *pair) for pair in enumerate(c["collected"])]}
        if c["uuid"] in concerned
        else c
        for c in containers
    ]


def _recorded(uuids: set[str]) -> Places:
    from dispatcher.client.own_files.records import Records

    with closing(Records()) as records:
        return {
            (uuid, number): place
            for uuid in uuids
            for number, place in records.outputs_of(uuid).items()
        }
