"""Finds the ids of flavors, images and networks, which a config may give by name."""

import asyncio
import re
import time
from collections.abc import Sequence

from dispatcher.config.validation import suggestion
from dispatcher.drivers.openstack.api import Api, Json, Service
from dispatcher.drivers.protocol import BadCredentials, CloudError, RateLimited, Refused

FRESH_S = 60.0
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


class Names:
    """Resolves names to ids, from listings that it keeps for `FRESH_S` or until a refusal."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lists: dict[tuple[str, ...], tuple[float, asyncio.Future[list[Json]]]] = {}

    async def flavors(self) -> list[Json]:
        return await self._list("compute", "/flavors/detail", "flavors")

    async def flavor(self, wanted: str) -> str:
        return self._pick(await self.flavors(), wanted, "flavor", "the type's ProviderType")

    async def image(self, wanted: str) -> str:
        if UUID.fullmatch(wanted):
            return wanted.lower()  # Lists omit community and hidden images, which still boot.
        images = await self._list("image", "/images", "images", name=wanted, status="active")
        return self._pick(images, wanted, "active image", "ImageID")

    async def networks(self, wanted: Sequence[str]) -> list[str]:
        key = "DriverParameters.Networks"
        networks = await self._list("network", "/networks", "networks")
        if wanted:
            return [self._pick(networks, name, "network", key) for name in wanted]
        inner = [network for network in networks if not network.get("router:external")]
        if len(usable := inner or networks) != 1:
            self.forget()
            names = ", ".join(sorted(network["name"] or network["id"] for network in usable)[:10])
            raise Refused(f"the OpenStack project has {len(usable)} networks ({names}): set {key}")
        return [usable[0]["id"]]

    async def external_network(self, wanted: str) -> str:
        networks = await self._list("network", "/networks", "networks")
        external = [network for network in networks if network.get("router:external")]
        key = "DriverParameters.FloatingIPNetwork"
        return self._pick(external, wanted, "external network", key)

    def forget(self) -> None:
        """After a refusal, so that the next create sees what the user has corrected."""
        self._lists.clear()

    def _pick(self, items: list[Json], wanted: str, kind: str, key: str) -> str:
        ids = [item["id"] for item in items if item["id"] == wanted]
        ids = ids or [item["id"] for item in items if item["name"] == wanted]
        if len(ids) == 1:
            return str(ids[0])
        self.forget()
        if ids:
            raise Refused(f"OpenStack has {len(ids)} {kind}s named {wanted!r}: put an id in {key}")
        hint = suggestion(wanted, [item["name"] for item in items if item["name"]])
        raise Refused(f"OpenStack has no {kind} {wanted!r}: check {key}{hint}")

    async def _list(self, service: Service, path: str, key: str, **query: str) -> list[Json]:
        """Creates that begin together share one request."""
        index = (path, *query.values())
        if index not in self._lists or self._lists[index][0] < time.monotonic():
            asking = asyncio.ensure_future(self._api.pages(service, path, key, **query))
            asking.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._lists[index] = time.monotonic() + FRESH_S, asking
        try:
            return await asyncio.shield(self._lists[index][1])
        except CloudError as error:
            self._lists.pop(index, None)
            if isinstance(error, BadCredentials | RateLimited):
                raise
            raise Refused(str(error)) from None  # No server has been asked for yet.
