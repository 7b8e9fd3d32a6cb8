"""Calls to Arvados's API, each with a deadline, and no more at once than it can bear."""

import asyncio
import json
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

from dispatcher.model.errors import StorageError
from dispatcher.queue.arvados.limiter import Limiter
from dispatcher.queue.arvados.transport import Send

Json = dict[str, Any]

BASE = "/arvados/v1/"
DEADLINE_S = 60.0
LONGEST_QUERY = 1000
LONGEST_CAUSE = 300
REFUSALS = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY)


class ApiError(StorageError):
    """No good answer came. A write may have been carried out, or may yet be."""


class Refused(ApiError):
    """The server understood, and did nothing."""


class Client:
    def __init__(self, send: Send, token: str, most_at_once: int = 0) -> None:
        self._send = send
        self._token = token
        self._limiter = Limiter(most_at_once)
        self.last_503_at: float | None = None

    async def call(self, method: str, path: str, **params: object) -> Json:
        what = f"Arvados, {method} {path}"
        async with self._limiter.turn():
            try:
                async with asyncio.timeout(DEADLINE_S):
                    status, body = await self._send(*self._request(method, path, params))
            except TimeoutError:
                raise ApiError(f"{what}: no answer within {DEADLINE_S:g} s") from None
            except OSError as error:
                raise ApiError(f"{what}: {error}") from error
            if status == HTTPStatus.OK:
                self._limiter.succeeded()
            elif status == HTTPStatus.SERVICE_UNAVAILABLE:
                self._limiter.overloaded()
                self.last_503_at = asyncio.get_running_loop().time()
        reply = _object_in(body)
        if status == HTTPStatus.OK and reply is not None:
            return reply
        cause = str(reply.get("errors")) if reply else "the reply is not a JSON object"
        cause = cause.replace(self._token, "...")[:LONGEST_CAUSE]
        if status == HTTPStatus.UNAUTHORIZED:
            cause += "; check SystemRootToken"
        raise (Refused if status in REFUSALS else ApiError)(f"{what}: HTTP {status}: {cause}")

    def _request(
        self, method: str, path: str, params: Json
    ) -> tuple[str, str, dict[str, str], bytes]:
        form = urlencode({k: v if isinstance(v, str) else json.dumps(v) for k, v in params.items()})
        headers = {"Authorization": f"Bearer {self._token}"}
        if method == "GET":
            if len(form) < LONGEST_QUERY:
                return method, f"{BASE}{path}?{form}".removesuffix("?"), headers, b""
            method, headers["X-Http-Method-Override"] = "POST", "GET"
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        return method, BASE + path, headers, form.encode()


def _object_in(body: bytes) -> Json | None:
    try:
        value = json.loads(body)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
