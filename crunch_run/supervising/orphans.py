"""Ending what runs for an attempt but is not below its supervisor."""

from __future__ import annotations

import time

from crunch_run import marks, processes
from crunch_run.engines import registry
from crunch_run.state import spot
from crunch_run.state.directory import Directory
from crunch_run.state.pidfile import Pidfile
from crunch_run.supervising.ending import Ending


def end(directory: Directory, attempt_path: str, held: Pidfile, grace_s: float) -> None:
    mark = held.facts()["mark"]
    ending = Ending(held, grace_s)
    engine_asked = False
    # One empty scan proves little: a process can fork and exit while /proc is being read.
    empty_scans = 0
    while empty_scans < 2:
        remaining = marks.find([mark], processes.snapshot())
        empty_scans = 0 if remaining else empty_scans + 1
        if not engine_asked and (not remaining or ending.overdue):
            # A daemon's container may be one that we may not signal, or cannot see.
            registry.remove_remains(directory, attempt_path)
            engine_asked = True
        if remaining:
            if notice := spot.notice(directory):
                ending.hurry(notice.grace_s)
            time.sleep(ending.press(remaining))
