"""Who gets in, and as whom."""

import base64
import hashlib
from collections.abc import Callable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from dispatcher.api import tickets
from dispatcher.api.tes.paths import is_tes
from dispatcher.api.wire.errors import error_reply
from dispatcher.api.wire.streams import cut
from dispatcher.config.sections.users import UserSettings
from dispatcher.model.container import ADMIN
from dispatcher.model.errors import Forbidden

HEALTH_PATH = "/_health/ping"
_MANAGEMENT_PREFIXES = ("/arvados/", "//arvados/", "/metrics")
_CALLER = web.RequestKey("caller", str)


class Gate:
    """The tokens are asked for on each request, so a reload takes effect at once."""

    def __init__(
        self, token: Callable[[], str], users: Callable[[], Mapping[str, UserSettings]]
    ) -> None:
        self._token = token
        self._users = users
        self._source: tuple[str, Mapping[str, UserSettings]] = ("", {})
        self._holders: dict[bytes, str] = {}
        self._inside: dict[int, tuple[web.Request, bytes]] = {}

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (holders := self._holders_by_digest()):
            status = 404 if request.path == HEALTH_PATH else 403
            return error_reply(status, "ManagementToken is not set, so no one may use this API")
        offered = _offered_tokens(request)
        by_ticket = not offered and _may_use_ticket(request)
        digest = tickets.signer(request, holders) if by_ticket else None
        if not (offered or digest):
            reply = error_reply(401, "no token: send the header `Authorization: Bearer TOKEN`")
            reply.headers["WWW-Authenticate"] = "Bearer"
            if is_tes(request.path):
                reply.headers.add("WWW-Authenticate", 'Basic realm="crunch-dispatch"')
            return reply
        digest = next((digest for digest in map(_digest, offered) if digest in holders), digest)
        if digest is None:
            return error_reply(403, "wrong token")
        request[_CALLER] = holders[digest]
        self._inside[id(request)] = request, digest
        try:
            return await handler(request)
        finally:
            del self._inside[id(request)]

    def trade(self, token: str) -> tuple[str, str] | None:
        """The token's holder, and a ticket that a browser may show in its place."""
        digest = _digest(_encode(token))
        user = self._holders_by_digest().get(digest)
        return None if user is None else (user, tickets.issue(digest))

    def ticket_holder(self, request: web.Request) -> str | None:
        holders = self._holders_by_digest()
        return holders.get(tickets.signer(request, holders) or b"")

    def expel_revoked(self) -> None:
        """End the streams and other requests whose tokens no longer stand for their callers."""
        holders = self._holders_by_digest()
        for request, digest in list(self._inside.values()):
            if holders.get(digest) != caller(request):
                cut(request)

    def _holders_by_digest(self) -> Mapping[bytes, str]:
        """The time that it takes to look a digest up tells nothing of a token."""
        token, users = self._token(), self._users()
        if token != self._source[0] or users is not self._source[1]:
            tokens = {user.token: name for name, user in users.items()} | {token: ADMIN}
            self._holders = {_digest(_encode(t)): name for t, name in tokens.items() if t and token}
            self._source = token, users
        return self._holders


GATE = web.AppKey("gate", Gate)


def caller(request: web.Request) -> str:
    """Whose token let it in. Basic's user name proves nothing."""
    return request[_CALLER]


def whose(request: web.Request, asked: str | None = None) -> str | None:
    """The owner whose work a reply may show, or None for everyone's."""
    user = caller(request)
    if user == ADMIN:
        return asked
    if asked not in (None, user):
        raise Forbidden(f"user: only the admin sees others' work, and you are {user}")
    return user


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
    return request.method not in ("GET", "HEAD") and from_another_origin(request)


def _may_use_ticket(request: web.Request) -> bool:
    """SameSite does not tell ports apart, so even a read must come from our page, or none."""
    by_hand = request.method == "GET" and request.headers.get("Sec-Fetch-Site") == "none"
    return by_hand or not from_another_origin(request)


def from_another_origin(request: web.Request) -> bool:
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


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()
