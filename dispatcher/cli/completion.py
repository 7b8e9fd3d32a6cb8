"""Completes container names and instance ids in a shell."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import click

from dispatcher.client.api import ApiClient
from dispatcher.client.background import Background
from dispatcher.client.discovery import locator
from dispatcher.model.errors import DispatchError

PATIENCE_S = 2.0
NEWEST = 200
_PLAIN_WORD = re.compile(r"\w[\w.@+/:-]*")
"""Bash puts a completion on the line unquoted, and any user may name a container."""


def containers(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    def references(client: ApiClient) -> Iterable[str]:
        pages = (client.page(state=s, order="newest", limit=NEWEST) for s in ("Running", None))
        items = {item["uuid"]: item for page in pages for item in page["items"]}
        bearers = Counter(item["name"] for item in items.values())
        for uuid, item in items.items():
            shared = item["row"] and bearers[item["name"]] > 1
            yield item["name"] if _offers(item["name"], typed) and not shared else uuid

    return _ask(context, references, typed)


def instances(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _ask(context, lambda client: (item["id"] or "" for item in client.instances()), typed)


def _offers(word: str, typed: str) -> bool:
    return word.startswith(typed) and bool(_PLAIN_WORD.fullmatch(word))


def _ask(
    context: click.Context, words: Callable[[ApiClient], Iterable[str]], typed: str
) -> list[str]:
    """A server that is away or slow gives nothing: an error would spoil the line being typed."""
    found: list[str] = []
    config = context.params.get("config")
    with suppress(DispatchError, OSError):
        # No shell has expanded the words of a line that is still being typed.
        client = ApiClient(locator(config and config.expanduser()), 0)
        Background(lambda: found.extend(words(client))).join(PATIENCE_S)
    return [word for word in dict.fromkeys(found) if _offers(word, typed)]
