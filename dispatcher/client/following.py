"""Reads a live log to its true end, across restarts and attempts."""

from collections.abc import Callable, Iterator

from dispatcher.client.api import ApiClient
from dispatcher.client.replies import Json, is_final


def follow_attempt(client: ApiClient, uuid: str, stream: str, attempt: int) -> Iterator[bytes]:
    """Yield the log until that attempt, or the container, is over."""
    offset = 0
    while True:
        # A server that is stopping may end a stream early. Only a read that began after the
        # attempt was over is known to be whole.
        container = client.get(uuid)
        attempts = container["attempts"][attempt - 1 :]
        if not attempts and is_final(container):
            return
        over = bool(attempts and attempts[0]["outcome"])
        for chunk in client.log(uuid, stream, attempt, offset=offset, follow=not over):
            offset += len(chunk)
            yield chunk
        if over:
            return


def follow(
    client: ApiClient,
    uuid: str,
    stream: str,
    first: int = 1,
    on_retry: Callable[[Json], None] | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yield the log of attempt `first` and of each later one, with its number."""
    attempt = first
    while True:
        for chunk in follow_attempt(client, uuid, stream, attempt):
            yield attempt, chunk
        container = client.get(uuid)
        if is_final(container) and len(container["attempts"]) <= attempt:
            return
        if on_retry:
            on_retry(container["attempts"][attempt - 1])
        attempt += 1
