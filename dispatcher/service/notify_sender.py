"""Sends one message with Apprise, in a process of its own.

Apprise is slow to import, logs addresses, and leaves behind a thread that a target keeps waiting.
A process keeps all that out of the dispatcher. It reads JSON from stdin, since the URL is a
secret, and prints why it failed in words of our own.
"""

import json
import logging
import re
import signal
import sys

DEADLINE_S = 30
UNUSABLE_URL = (
    "Apprise cannot use its URL; a plain webhook is json://HOST/PATH, or jsons:// for TLS"
)


def is_usable(url: str) -> bool:
    """This opens no connection, and silences Apprise for good."""
    import apprise

    logging.getLogger("apprise").disabled = True
    return apprise.Apprise.instantiate(url) is not None


def send(url: str, title: str, body: str, kind: str) -> str | None:
    import apprise

    asset = apprise.AppriseAsset(
        app_id="crunch-dispatch", app_desc="crunch-dispatch", image_url_mask="", image_url_logo=""
    )
    if (target := apprise.Apprise.instantiate(url, asset)) is None:
        return UNUSABLE_URL
    if result := apprise.Apprise(target).notify(body, title, kind, apprise.NotifyFormat.TEXT):
        return None
    logged = " ".join(entry.message for entry in result.logs())
    if status := re.search(r"\berror=([1-5]\d\d)\b", logged):
        return f"it answered with status {status[1]}"
    return "it cannot be reached, or refused the message"


def main() -> None:
    # This also ends a sender whose dispatcher was killed.
    signal.alarm(DEADLINE_S)
    if failure := send(**json.load(sys.stdin)):
        print(failure)
        sys.exit(1)


if __name__ == "__main__":
    main()
