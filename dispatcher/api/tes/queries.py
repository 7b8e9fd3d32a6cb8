"""The queries of the TES routes."""

import re
from itertools import zip_longest
from typing import Annotated

from aiohttp import web
from pydantic import AfterValidator, Field

from dispatcher.api.intake import fields, requests
from dispatcher.api.tes.views import View
from dispatcher.model.errors import InvalidInput
from dispatcher.model.task_state import TaskState
from dispatcher.queue.sql.task_search import Wanted

PAGE_SIZE = 256
TAGS_MAX = 32
_STATES = (*TaskState, "UNKNOWN", "PAUSED", "PREEMPTED", "CANCELING")


def _state(text: str) -> str:
    if text.upper() not in _STATES:
        raise ValueError(f"must be one of {', '.join(_STATES)}")
    return text.upper()


def _token(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("must be the next_page_token of an earlier page")
    return text


Tags = Annotated[list[fields.Text], Field(max_length=TAGS_MAX)]


class ListQuery(requests.Request):
    name_prefix: fields.Text = ""
    state: Annotated[fields.Text, AfterValidator(_state)] | None = None
    tag_key: Tags
    tag_value: Tags
    page_size: Annotated[int, Field(ge=0, lt=2048)] = 0
    page_token: Annotated[fields.Text, AfterValidator(_token)] | None = None
    view: fields.Text | None = None

    @property
    def wanted(self) -> Wanted:
        tags = zip_longest(self.tag_key, self.tag_value, fillvalue="")
        return Wanted(self.name_prefix, self.state, list(tags))


def list_query(request: web.Request) -> ListQuery:
    keys, values = request.query.getall("tag_key", []), request.query.getall("tag_value", [])
    if len(values) > len(keys):
        raise InvalidInput("tag_value: each needs a tag_key")
    given = {key: text or None for key, text in request.query.items()}
    return requests.parse(ListQuery, {**given, "tag_key": keys, "tag_value": values})


def view_of(request: web.Request) -> View:
    try:
        return View(request.query.get("view", "").upper() or View.MINIMAL)
    except ValueError:
        raise InvalidInput(f"view: must be one of {', '.join(View)}") from None
