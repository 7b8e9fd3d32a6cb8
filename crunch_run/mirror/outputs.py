"""Finding an output in the mirror."""

from __future__ import annotations

import os
import stat

from crunch_run.staging import patterns
from crunch_run.staging.links import resolve
from crunch_run.staging.listing import Item, Listing, Unfollowed, look_at

_PLAIN_DIRECTORY = stat.S_IFDIR | 0o755


def find(root: str, path: str, prefix: str | None) -> Listing:
    """With a `prefix` the path is a pattern, and each match is named by what follows the prefix."""
    listing = Listing(lambda link: resolve(root, link, mirrored=True))
    base, glob = (path, None) if prefix is None else patterns.split_posix(path)
    try:
        top = look_at("", resolve(root, root + base, mirrored=True))
    except (FileNotFoundError, NotADirectoryError):
        return listing
    except Unfollowed as why:
        listing.skipped.append(("", f"is a symlink that {why}"))
        return listing
    if top.is_directory and top.mode & stat.S_IWOTH:
        # We opened it up for the image's user, which says nothing of the submitter's wishes.
        top = top._replace(mode=_PLAIN_DIRECTORY)
    listing.add(top, glob)
    if prefix is not None and listing.items:
        listing.items = _renamed(listing.items, base, patterns.unquoted(prefix))
    return listing


def _renamed(items: list[Item], base: str, prefix: str) -> list[Item]:
    folder = items[0]._replace(mode=_PLAIN_DIRECTORY)
    named = {"": folder}
    for item in items:
        path = os.path.join(base, item.name).rstrip("/")
        name = path[len(prefix) :].lstrip("/")
        if not name and item.is_directory:
            continue
        name = name or os.path.basename(path)
        names = name.split("/")
        for count in range(1, len(names)):
            above = "/".join(names[:count])
            named.setdefault(above, folder._replace(name=above))
        named[name] = item._replace(name=name)
    return list(named.values())
