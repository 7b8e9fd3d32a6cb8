"""Following an attempt's symlinks as its container did, without ever leaving its files."""

from __future__ import annotations

import os

from crunch_run.staging.listing import Unfollowed

WORK_IN_AN_IMAGE = "/work"
LINKS_MAX = 40


def resolve(work: str, path: str, mirrored: bool = False) -> str:
    """The real place of a path below `work`. If that is `mirrored`, it stands for `/`."""
    reached: list[str] = []
    ahead = path[len(work) :].split("/")[::-1]
    links = 0
    while ahead:
        name = ahead.pop()
        if name == "..":
            if not reached and not mirrored:
                raise Unfollowed("leads outside the work directory")
            del reached[-1:]
        elif name not in ("", "."):
            here = "/".join([work, *reached, name])
            if not os.path.islink(here):
                reached.append(name)
                continue
            links += 1
            if links > LINKS_MAX:
                raise Unfollowed("leads in a circle")
            target = os.readlink(here)
            if target.startswith("/"):
                reached, target = [], target if mirrored else _below_work(work, target)
            ahead += target.split("/")[::-1]
    return "/".join([work, *reached])


def _below_work(work: str, target: str) -> str:
    for top in (work, WORK_IN_AN_IMAGE):
        if f"{target}/".startswith(f"{top}/"):
            return target[len(top) :]
    raise Unfollowed("leads outside the work directory")
