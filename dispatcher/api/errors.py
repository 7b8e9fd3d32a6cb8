"""Turns every failure into `{"errors": [...]}`."""

from collections.abc import Sequence

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from typing_extensions import TypedDict

from dispatcher.model.errors import (
    Conflict,
    DispatchError,
    Forbidden,
    InvalidInput,
    NotFound,
    StorageFull,
)

ERRORS_MAX = 20
ERROR_LENGTH_MAX = 1000
_STATUSES = (
    (Forbidden, 403),
    (InvalidInput, 400),
    (NotFound, 404),
    (Conflict, 409),
    (StorageFull, 507),
)

log = structlog.get_logger()


class ErrorsJson(TypedDict):
    errors: list[str]


def error_reply(status: int, *problems: str) -> web.Response:
    return web.json_response(ErrorsJson(errors=_bounded(problems)), status=status)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except DispatchError as error:
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)
        reply = error_reply(status, *error.problems)
        if request.content.exception():
            # aiohttp hangs up after a broken body, so the client must not reuse the connection.
            reply.force_close()
        return reply
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        reply = error_reply(405, f"this route takes {allowed}, not {request.method}")
        reply.headers["Allow"] = allowed
        return reply
    except web.HTTPNotFound:
        return error_reply(404, f"no such route: {request.path!r}")
    except web.HTTPError as error:
        return error_reply(error.status, error.text or error.reason)
    except Exception:
        log.exception("request failed", method=request.method, path=ascii(request.path))
        return error_reply(500, "internal error; the dispatcher's log has the details")


def _bounded(problems: Sequence[str]) -> list[str]:
    shown = [_shortened(problem) for problem in problems[:ERRORS_MAX]]
    return [*shown, "further errors are not shown"] if len(problems) > ERRORS_MAX else shown


def _shortened(problem: str) -> str:
    """Cut the middle: the place is at the start, and the cause may be at the end."""
    half = ERROR_LENGTH_MAX // 2
    return problem if len(problem) <= ERROR_LENGTH_MAX else f"{problem[:half]}...{problem[-half:]}"
