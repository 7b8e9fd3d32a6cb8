"""Where and when to try again: the order of zones, subnets or networks, and HTTP's Retry-After."""

import math
import time
from collections.abc import Hashable, Iterable
from email.utils import parsedate_to_datetime

COOL_OFF_S = 60.0


class Places:
    """A place may be out of one product and have others, so failures are kept by product."""

    def __init__(self) -> None:
        self._failed_at: dict[tuple[Hashable, str], float] = {}

    def failed(self, place: str, product: Hashable = None) -> None:
        self._failed_at[product, place] = time.monotonic()

    def in_order(self, places: Iterable[str], product: Hashable = None) -> list[str]:
        """As configured, but those that failed within the cool-off come last, the oldest first.

        With none configured there is one, "", which leaves the choice to the cloud.
        """
        long_ago = time.monotonic() - COOL_OFF_S

        def failed_at(place: str) -> float:
            return max(long_ago, self._failed_at.get((product, place), -math.inf))

        return sorted(dict.fromkeys(places), key=failed_at) or [""]


def retry_after_s(header: str | None) -> float | None:
    """The header holds seconds or a date. None if it is absent or unreadable."""
    text = (header or "").strip()
    if text.isdecimal():
        return float(text)
    try:
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    except ValueError:
        return None
