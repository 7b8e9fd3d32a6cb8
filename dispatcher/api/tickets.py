"""What a browser holds in place of a token. It is signed with the token, so nothing is stored."""

import hmac
import re
import time
import zlib
from collections.abc import Iterable

from aiohttp import web

LIFE_S = 7 * 86400
# A cookie also reaches other ports of its host, so it must not be able to submit, exec or copy.
_GOOD_FOR = re.compile(
    r"GET /dashboard/\w+"
    r"|GET /api/v1/(status|limits|cost|containers(/[^/]+(/logs/\w+)?)?)"
    r"|POST /api/v1/containers/[^/]+/cancel"
    r"|POST /arvados/v1/dispatch/instances/\w+"
)


def cookie_name(request: web.Request) -> str:
    """One for each port, so that two dispatchers on a host do not log each other out."""
    return f"crunch_dispatch_{zlib.crc32(request.host.encode(errors='replace')):08x}"


def issue(token_digest: bytes) -> str:
    return _signed(token_digest, int(time.time()) + LIFE_S)


def signer(request: web.Request, token_digests: Iterable[bytes]) -> bytes | None:
    """The digest behind the request's ticket, if it has one that is good for this route."""
    ticket = request.cookies.get(cookie_name(request), "")
    parts = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", ticket)
    if not (parts and _GOOD_FOR.fullmatch(f"{request.method} {request.path}")):
        return None
    if (ends_at := int(parts[1])) < time.time():
        return None
    return next(
        (d for d in token_digests if hmac.compare_digest(_signed(d, ends_at), ticket)), None
    )


def _signed(token_digest: bytes, ends_at: int) -> str:
    return f"{ends_at}.{hmac.digest(token_digest, b'dashboard %d' % ends_at, 'sha256').hex()}"
