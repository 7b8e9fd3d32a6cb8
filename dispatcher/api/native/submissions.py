"""The native routes for submissions."""

from aiohttp import web
from pydantic import Field

from dispatcher.api.auth import caller, known_owner
from dispatcher.api.core import PARTS
from dispatcher.api.intake import fields, requests
from dispatcher.api.intake.bodies import read_json
from dispatcher.api.intake.rights import require_images
from dispatcher.api.replies import Json, container_reply, timestamp
from dispatcher.api.streams import send_items
from dispatcher.model.submission import SubmissionLimits, SubmissionProgress
from dispatcher.queue.rerun import Amendment

CANCELLED_BY_REQUEST = "its submission was cancelled by request"

routes = web.RouteTableDef()


class LimitsQuery(requests.Request):
    max_running: fields.Ordinal | None = Field(
        default=None, description="At most this many of them run at once."
    )
    max_failures: fields.Ordinal | None = Field(
        default=None, description="Start no more once this many have failed."
    )


class PageQuery(requests.Request):
    user: fields.Text | None = Field(default=None, description="For the admin: only this user's.")
    limit: fields.PageSize = Field(default=100, description="100 by default, and at most 1,000.")
    cursor: fields.Text | None = Field(default=None, description="The `next` of the page before.")


class Rerun(requests.Change, LimitsQuery):
    timeout: fields.Timeout | None = None


@routes.get("/api/v1/submissions", allow_head=False)
async def search(request: web.Request) -> web.StreamResponse:
    query = requests.parse_query(PageQuery, request)
    owner = known_owner(request, query.user)
    page = await request.app[PARTS].queue.reader.submissions(query.limit, query.cursor, owner)
    return await send_items(request, map(_reply, page.items), {"next": page.next})


@routes.get("/api/v1/submissions/{id}")
async def show(request: web.Request) -> web.Response:
    standing = await request.app[PARTS].queue.reader.submission(request.match_info["id"])
    return web.json_response(_reply(standing))


@routes.post("/api/v1/submissions/{id}/cancel")
async def cancel(request: web.Request) -> web.Response:
    body = await read_json(request) if request.body_exists else dict(request.query)
    reason = requests.parse(requests.Cancellation, body).reason or CANCELLED_BY_REQUEST
    standing = await request.app[PARTS].queue.cancel_submission(request.match_info["id"], reason)
    return web.json_response(_reply(standing))


@routes.post("/api/v1/submissions/{id}/rerun")
async def rerun(request: web.Request) -> web.StreamResponse:
    parts = request.app[PARTS]
    asked = requests.parse(Rerun, await read_json(request) if request.body_exists else {})
    copies = await parts.queue.rerun(
        request.match_info["id"],
        amendment=Amendment(asked.amounts(), asked.timeout, asked.priority),
        limits=SubmissionLimits(asked.max_running, asked.max_failures),
        idempotency_key=requests.idempotency_key(request),
        vet=lambda specs: require_images(specs, caller(request), parts.config()),
    )
    return await send_items(request, (container_reply(c, parts.scheduler) for c in copies))


def _reply(standing: SubmissionProgress) -> Json:
    submission = standing.submission
    return {
        "id": submission.id,
        "user": submission.owner,
        "name": submission.name,
        "created_at": timestamp(submission.created_at),
        "max_running": submission.limits.max_running,
        "max_failures": submission.limits.max_failures,
        "rerun_of": submission.rerun_of,
        "rerun_as": standing.rerun_as,
        "total": submission.size,
        "queued": standing.queued,
        "running": standing.running,
        "succeeded": standing.succeeded,
        "failed": standing.failed,
        "cancelled": standing.cancelled,
    }
