"""Importing the service is most of the time that it takes to start."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """What is made within lives to the end, so the collector never walks it, even at the exit."""
    gc.disable()
    try:
        _import_structlog_without_rich()
        _import_asyncssh_without_a_compiler()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_structlog_without_rich() -> None:
    """It would load rich and pygments for coloured tracebacks, and our log has plain ones."""
    if "rich" in sys.modules:
        return
    sys.modules["rich"] = None  # type: ignore[assignment]
    try:
        import structlog  # noqa: F401
    finally:
        del sys.modules["rich"]


def _import_asyncssh_without_a_compiler() -> None:
    """For each optional library that ldconfig does not list, ctypes would run gcc and then ld."""
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.devnull
    try:
        import asyncssh  # noqa: F401
    finally:
        os.environ["PATH"] = path
