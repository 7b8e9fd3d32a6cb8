"""The `user` filter of the listings and the cost report."""

from aiohttp import web

from dispatcher.api.auth import whose
from dispatcher.api.parts import PARTS
from dispatcher.model.container import ADMIN
from dispatcher.model.errors import InvalidInput


def known_owner(request: web.Request, asked: str | None) -> str | None:
    """As `whose`, but a misspelt name is refused. One who was removed may still have work here."""
    owner, parts = whose(request, asked), request.app[PARTS]
    known = (None, ADMIN, *parts.config().dispatch.users)
    if owner in known or (owner and parts.queue.has_work_of(owner)):
        return owner
    raise InvalidInput(f"user: {owner!r} is not in Dispatch.Users, and has no containers")
