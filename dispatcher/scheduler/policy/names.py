"""Guesses a container's family from its name, by leaving out whatever names a sample."""

import re
from functools import lru_cache

_ASIDE = re.compile(r"\(.*\)|\[.*\]|[(\[].*|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_SIZE = r"(?:\d{1,2}x)?\d{1,3}(?:\.\d)?(?:[bx]|[kmgt](?:i?b)?)(?![^\W_])"
"""Such as 7b, 1.5B, 8x7b, 350m, 30x or 4GiB: how much work there is, and not whose."""
_WORD = re.compile(rf"([\W_]*)(?:({_SIZE})|([^\W_]+)|$)", re.IGNORECASE)
_NUMBERED = (
    "batch|case|cell|chr|chunk|day|donor|fold|job|lane|part|patient|plate|rep|run|sample|seed"
    "|shard|step|subject|task|trial|well"
)
_LEADING_SAMPLE = re.compile(rf"(?:[a-z]?|{_NUMBERED})\d|[a-z]{{2,3}}\d\d|.*\d{{4}}", re.IGNORECASE)
"""A name often starts with a program's, and many of those have a digit: bowtie2, md5, resnet50."""
_DIGIT = re.compile(r"\d")


@lru_cache(4096)
def guess_family(name: str) -> str:
    """`align-S17`, `S17-align` and `align (liver)` all give `align`."""
    words = [found for found in _WORD.findall(_ASIDE.sub(" ", name)) if any(found[1:])]
    kept = ""
    for gap, size, word in words:
        if not (_DIGIT.search(word) if kept else _LEADING_SAMPLE.match(word)):
            kept += (gap[-1:] if kept else "") + size + word
    if words and not kept:
        return re.split(r"\d", words[0][2], maxsplit=1)[0]  # As in `job17`.
    return kept
