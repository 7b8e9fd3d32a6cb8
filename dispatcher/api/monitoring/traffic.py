"""The API's own requests, as every Arvados service measures them."""

import time
from collections import defaultdict
from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler
from typing_extensions import TypeAliasType, TypedDict

from dispatcher.model.stats import Family, Samples

_LABELS = ("code", "method")


class OpenRequestJson(TypedDict):
    RequestID: str
    Method: str
    Host: str
    URL: str
    RemoteAddr: str
    XForwardedFor: str
    Elapsed: float


OpenRequestsJson = TypeAliasType("OpenRequestsJson", list[OpenRequestJson])


class Traffic:
    """Times every request, and knows those in flight. It must be the outermost middleware."""

    def __init__(self) -> None:
        self._begun_at: dict[int, float] = {}
        self._requests: dict[int, web.Request] = {}
        self._duration_s: defaultdict[tuple[str, ...], Samples] = defaultdict(Samples)
        self._time_to_status_s: defaultdict[tuple[str, ...], Samples] = defaultdict(Samples)

    @web.middleware
    async def measure(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        begun_at = self._begun_at[id(request)] = time.monotonic()
        self._requests[id(request)] = request
        try:
            response = await handler(request)
            if not response.prepared:
                await self.note_status(request, response)
        finally:
            del self._begun_at[id(request)], self._requests[id(request)]
        self._duration_s[_labels(request, response)].observe(time.monotonic() - begun_at)
        return response

    async def note_status(self, request: web.Request, response: web.StreamResponse) -> None:
        """A streamed reply sends its status while its handler still runs."""
        if (begun_at := self._begun_at.get(id(request))) is not None:
            self._time_to_status_s[_labels(request, response)].observe(time.monotonic() - begun_at)

    def in_flight(self) -> OpenRequestsJson:
        """Newest first. A URL is given without its query, which may hold a token."""
        return [
            {
                "RequestID": request.headers.get("X-Request-Id", ""),
                "Method": request.method,
                "Host": request.headers.get("Host", ""),
                "URL": request.rel_url.raw_path,
                "RemoteAddr": request.remote or "",
                "XForwardedFor": request.headers.get("X-Forwarded-For", ""),
                "Elapsed": time.monotonic() - self._begun_at[key],
            }
            for key, request in reversed(self._requests.items())
        ]

    def families(self) -> Iterator[Family]:
        for name, text, samples in (
            ("request_duration_seconds", "Time that a request took.", self._duration_s),
            ("time_to_status_seconds", "Time until a reply began.", self._time_to_status_s),
        ):
            yield Family(name, "summary", text, _LABELS, dict(samples))
        now = time.monotonic()
        oldest_s = now - min(self._begun_at.values(), default=now)
        text = "Age of the oldest request in flight."
        yield Family("arvados_max_active_request_age_seconds", "gauge", text, (), {(): oldest_s})


def _labels(request: web.Request, response: web.StreamResponse) -> tuple[str, ...]:
    return str(response.status), request.method.lower()


TRAFFIC = web.AppKey("traffic", Traffic)
