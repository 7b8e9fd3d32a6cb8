"""Long replies and long loops, which must not stall the scheduler on the same event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from aiohttp import web

from dispatcher.model.errors import DispatchError

_SHORTEST_TURN_S = 0.005
_LONGEST_TURN_S = 0.1
_PIECE_BYTES = 256 * 2**10
_ITEMS_PER_ENCODING = 16

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Let other tasks run every few milliseconds. `items` must not change meanwhile."""
    turn_ends = perf_counter() + _SHORTEST_TURN_S
    for item in items:
        yield item
        if (paused_at := perf_counter()) > turn_ends:
            await asyncio.sleep(0)
            # With a busy fleet the other tasks take long, so a fixed turn would starve this one.
            our_share_s = (perf_counter() - paused_at) / 4
            turn_ends = perf_counter() + min(max(our_share_s, _SHORTEST_TURN_S), _LONGEST_TURN_S)


class Streams:
    """The replies that may last for ever, and so must be cut when the service stops."""

    def __init__(self) -> None:
        self._requests: dict[int, web.Request] = {}
        self._closed = False

    @asynccontextmanager
    async def open(
        self, request: web.Request, response: web.StreamResponse
    ) -> AsyncIterator[web.StreamResponse]:
        if self._closed:
            raise DispatchError("the dispatcher is stopping")
        self._requests[id(request)] = request
        try:
            async with _sending(request, response):
                yield response
        finally:
            del self._requests[id(request)]

    def close(self) -> None:
        self._closed = True
        for request in list(self._requests.values()):
            cut(request)


STREAMS = web.AppKey("streams", Streams)


def cut(request: web.Request) -> None:
    """Drop the connection, so that the client cannot take a part for the whole.

    aiohttp then cancels the handler, even one that waits for a client that does not read.
    """
    if request.transport is not None:
        request.transport.abort()


async def send_listing(request: web.Request, reply: Mapping[str, Any]) -> web.StreamResponse:
    """Sends a reply whose `items` is an iterator, holding only a piece of it in memory."""
    rest = {key: value for key, value in reply.items() if key != "items"}
    return await send_encoded_items(request, _encoded(reply["items"]), rest)


async def send_encoded_items(
    request: web.Request, texts: Iterable[str], rest: Mapping[str, object]
) -> web.StreamResponse:
    """Sends `{**rest, "items": [...]}`, where `texts` has the items as JSON."""
    pieces = _pieces(texts, rest)
    first = await anext(pieces)
    if len(first) < _PIECE_BYTES:
        return web.Response(body=first, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    async with _sending(request, response):
        await response.write(first)
        async for piece in pieces:
            await response.write(piece)
    return response


def _encoded(items: Iterator[object]) -> Iterator[str]:
    """Several at a time, as a third of the time for one goes to starting the encoder."""
    while some := list(islice(items, _ITEMS_PER_ENCODING)):
        yield json.dumps(some, check_circular=False)[1:-1]


async def _pieces(texts: Iterable[str], rest: Mapping[str, object]) -> AsyncIterator[bytes]:
    """Only the last piece is shorter than _PIECE_BYTES."""
    piece = bytearray(json.dumps({**rest, "items": []}).removesuffix("]}").encode())
    separator = b""
    async for text in paced(texts):
        piece += separator
        piece += text.encode()
        separator = b", "
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece + b"]}")


@asynccontextmanager
async def _sending(request: web.Request, response: web.StreamResponse) -> AsyncIterator[None]:
    try:
        await response.prepare(request)
        yield
    except ConnectionError:
        cut(request)
    except Exception:
        # The status has gone out, so an error reply would be read as part of the body.
        cut(request)
        raise
