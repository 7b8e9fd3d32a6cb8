"""`Dispatch.Queue`: `sqlite`, `arvados`, or the URL of a PostgreSQL database, with its password."""

import re
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

SQLITE = "sqlite"
ARVADOS = "arvados"

# Stricter than libpq, which would take part of an unescaped password for a host, and quote it.
_PLAIN = r"(?:[^\s\x00-\x1f\ud800-\udfff%@/?]|%(?!00)[0-9a-fA-F]{2})"
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::[0-9]{1,5})?"
_PARAMETER = rf"[a-z_]+=(?:(?![&=]){_PLAIN}|/)*"
_URL = re.compile(
    rf"(?i:postgres(?:ql)?)://(?:(?P<login>{_PLAIN}*)@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/{_PLAIN}*)?)"
    rf"(?:\?(?P<query>{_PARAMETER}(?:&{_PARAMETER})*))?"
)


def public_url(url: str) -> str:
    """Without its password, and without its parameters, where one may also be."""
    parts = _URL.fullmatch(url)
    assert parts, "only a checked URL gets here"
    user = (parts["login"] or "").partition(":")[0]
    return f"postgresql://{user}{'@' if user else ''}{parts['place']}"


def _checked(value: object) -> str:
    text = str(value).strip()
    if text.lower() in (SQLITE, ARVADOS):
        return text.lower()
    if not _URL.fullmatch(text):
        raise ValueError(
            "must be sqlite, arvados, or like postgresql://USER:PASSWORD@HOST:5432/DATABASE; "
            "in a password, write @ as %40, / as %2F, ? as %3F, % as %25 and a space as %20"
        )
    return f"postgresql://{text.partition('://')[2]}"


def _masked(queue: str) -> str:
    if queue in (SQLITE, ARVADOS) or (public := public_url(queue)) == queue:
        return queue
    return f"{public} (the rest is not shown)"


QueuePlace = Annotated[str, PlainValidator(_checked), PlainSerializer(_masked, when_used="json")]
