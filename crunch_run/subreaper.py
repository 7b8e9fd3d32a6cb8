"""A subreaper inherits the orphans below it, so that none escapes to init."""

import ctypes

PR_SET_CHILD_SUBREAPER = 36


def set_subreaper(on: bool) -> None:
    arguments = map(ctypes.c_ulong, (on, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), f"cannot {'become' if on else 'cease to be'} a subreaper")
