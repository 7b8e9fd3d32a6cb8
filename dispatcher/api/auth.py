"""Who gets in."""

import base64
import hashlib
import hmac
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from dispatcher.api.errors import error_reply
from dispatcher.api.tes.paths import is_tes
from dispatcher.model.container import ADMIN

HEALTH_PATH = "/_health/ping"
_MANAGEMENT_PREFIXES = ("/arvados/", "//arvados/", "/metrics")


def require_token(token: Callable[[], str]) -> Middleware:
    """`token` is asked on each request, so a reload takes effect at once."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        expected = token()
        if not expected:
            status = 404 if request.path == HEALTH_PATH else 403
            return error_reply(status, "ManagementToken is not set, so no one may use this API")
        offered = _offered_tokens(request)
        if not offered:
            reply = error_reply(401, "no token: send the header `Authorization: Bearer TOKEN`")
            reply.headers["WWW-Authenticate"] = "Bearer"
            if is_tes(request.path):
                reply.headers.add("WWW-Authenticate", 'Basic realm="crunch-dispatch"')
            return reply
        if not any(_same(candidate, _encode(expected)) for candidate in offered):
            return error_reply(403, "wrong token")
        return await handler(request)

    return check


def caller(request: web.Request) -> str:
    """Whose token let it in. There is one token, and Basic's user name proves nothing."""
    return ADMIN


def _offered_tokens(request: web.Request) -> list[bytes]:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    scheme, credentials = scheme.lower(), credentials.strip()
    offered = [_encode(credentials)] if scheme == "bearer" else []
    if request.path.startswith(_MANAGEMENT_PREFIXES):
        offered += map(_encode, request.query.getall("api_token", ()))
        if scheme == "oauth2":
            offered.append(_encode(credentials))
        if not _may_be_forged(request):
            offered.append(_from_base64(request.cookies.get("arvados_api_token", "")))
    if scheme == "basic" and _takes_basic(request.path) and not _may_be_forged(request):
        offered.append(_from_base64(credentials).partition(b":")[2])
    return [candidate for candidate in offered if candidate]


def _takes_basic(path: str) -> bool:
    return path.startswith(_MANAGEMENT_PREFIXES) or is_tes(path)


def _may_be_forged(request: web.Request) -> bool:
    """A browser adds cookies and Basic by itself, whichever site asks it to send the request."""
    return request.method not in ("GET", "HEAD") and _from_another_origin(request)


def _from_another_origin(request: web.Request) -> bool:
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    origin = request.headers.get("Origin")
    return origin is not None and origin != f"{request.scheme}://{request.host}"


def _from_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        return b""


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _same(offered: bytes, expected: bytes) -> bool:
    # Comparing digests hides the token's length too.
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(expected).digest())
