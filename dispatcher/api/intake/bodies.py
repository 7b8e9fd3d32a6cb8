"""Reads request bodies, within limits."""

import asyncio
import json
import re
from collections import Counter
from itertools import accumulate

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dispatcher.model.errors import InvalidInput

BODY_BYTES_MAX = 64 * 2**20
FORM_BYTES_MAX = 64 * 2**10
NESTING_MAX = 32
VALUES_MAX = 5_000_000
_INLINE_BYTES_MAX = 64 * 2**10

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_STRING = re.compile(rb'"[^"]*"?')


async def read_json(request: web.Request) -> object:
    raw = await _read(request, BODY_BYTES_MAX)
    if len(raw) <= _INLINE_BYTES_MAX:
        return _parse(raw)
    return await asyncio.to_thread(_parse, raw)


async def read_form(request: web.Request) -> dict[str, str]:
    """The query's parameters, and over them those of a form in the body."""
    try:
        form = await request.clone(client_max_size=FORM_BYTES_MAX).post()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large(FORM_BYTES_MAX) from None
    except Exception as error:  # aiohttp's form parsers raise many kinds, AssertionError too.
        raise InvalidInput("body: not a valid form") from error
    return {**request.query, **{key: text for key, text in form.items() if isinstance(text, str)}}


async def _read(request: web.Request, limit_bytes: int) -> bytes:
    if (request.content_length or 0) > limit_bytes:
        raise _too_large(limit_bytes)
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large(limit_bytes) from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise InvalidInput("body: cut short, or not encoded as its headers say") from None


def _too_large(limit_bytes: int) -> web.HTTPError:
    text = f"body: larger than the limit of {limit_bytes:,} bytes"
    return web.HTTPRequestEntityTooLarge(limit_bytes, limit_bytes + 1, text=text)


def _parse(raw: bytes) -> object:
    _check_shape(raw)
    try:
        return json.loads(raw.decode("utf-8-sig"), object_pairs_hook=_unique_keys)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"body: not UTF-8 at byte {error.start}") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"body: not valid JSON: {error}") from None
    except ValueError:
        raise InvalidInput("body: a number has too many digits") from None


def _check_shape(raw: bytes) -> None:
    """Refuse, by its punctuation alone, a body that would exhaust the stack or the memory."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = _STRING.sub(b"", unescaped.translate(None, _NOT_PUNCTUATION).replace(b'""', b""))
    if sum(map(punctuation.count, (b",", b"[", b"{"))) > VALUES_MAX:
        raise InvalidInput(f"body: more than the limit of {VALUES_MAX:,} JSON values")
    steps = (1 if bracket in b"[{" else -1 for bracket in punctuation.replace(b",", b""))
    if any(depth > NESTING_MAX for depth in accumulate(steps)):
        raise InvalidInput(f"body: nested deeper than the limit of {NESTING_MAX} levels")


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    # As Python code, this also lets the event loop take the GIL during a long parse.
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidInput(f"body: the key {key!r} appears twice in one object")
    return result
