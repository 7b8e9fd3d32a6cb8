"""HTTP to an Arvados controller."""

from collections.abc import Awaitable, Callable, Mapping

import aiohttp
from yarl import URL

Send = Callable[[str, str, Mapping[str, str], bytes], Awaitable[tuple[int, bytes]]]
"""From a method, an encoded path, headers and a body, to a status and a body. Raises OSError."""


class HttpTransport:
    def __init__(self, url: str, insecure: bool) -> None:
        self._url = str(URL(url)).rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=not insecure, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, bytes]:
        url = URL(self._url + target, encoded=True)
        try:
            async with self._session.request(
                method, url, headers=headers, data=body or None, allow_redirects=False
            ) as reply:
                return reply.status, await reply.read()
        except aiohttp.ClientError as error:
            raise OSError(str(error)) from error

    async def close(self) -> None:
        await self._session.close()
