"""Pages, as blocks of Markdown."""

import re
from collections.abc import Iterable, Sequence

NOTICE = "<!-- `make docs` writes this page from the code. Change the descriptions there. -->"


class Undescribed(Exception):
    pass


def described(what: str, text: str | None) -> str:
    if not text or not text.strip():
        raise Undescribed(f"{what} has no description")
    return text


def page(blocks: Iterable[str]) -> str:
    text = "\n\n".join(block for block in (NOTICE, *blocks) if block)
    return re.sub(r"\]\((?!#|https?:)", "](../", text).replace("](../reference/", "](") + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    ]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if lines else ""


def code(*texts: object) -> str:
    return ", ".join(f"`{text}`" for text in texts)


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(heading: str, text: str = "") -> str:
    return f"[{text or code(heading)}](#{anchor(heading)})"
