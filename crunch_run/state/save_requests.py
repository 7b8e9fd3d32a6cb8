"""How `--save` has an attempt's supervisor run the hooks `before_checkpoint`."""

from __future__ import annotations

import os
from contextlib import suppress

from crunch_run.state.directory import read_file

FOLDER = "checkpoint"


def ask(attempt_path: str) -> str:
    token = os.urandom(8).hex()
    _write(f"{attempt_path}/{FOLDER}/asked", token)
    return token


def asked(attempt_path: str) -> str:
    """The token of the last request, if there was one."""
    return (read_file(f"{attempt_path}/{FOLDER}/asked") or b"").decode()


def answer(attempt_path: str, token: str, failure: str) -> None:
    with suppress(OSError):
        _write(f"{attempt_path}/{FOLDER}/answered", f"{token} {failure}")


def answer_to(attempt_path: str, token: str) -> str | None:
    """None until there is one. Then it says why a mandatory hook failed, if one did."""
    text = (read_file(f"{attempt_path}/{FOLDER}/answered") or b"").decode()
    answered, _, failure = text.partition(" ")
    return failure if answered == token else None


def note_hooks(attempt_path: str, whole: bool) -> None:
    """The files are not whole from the hooks' start until they have all run to their end."""
    with suppress(OSError):
        if whole:
            os.unlink(f"{attempt_path}/{FOLDER}/unfinished")
        else:
            os.makedirs(f"{attempt_path}/{FOLDER}", 0o700, exist_ok=True)
            _write(f"{attempt_path}/{FOLDER}/unfinished", "")


def hooks_are_unfinished(attempt_path: str) -> bool:
    return os.path.exists(f"{attempt_path}/{FOLDER}/unfinished")


def _write(path: str, text: str) -> None:
    with open(f"{path}.draft", "wb") as file:
        file.write(text.encode(errors="replace"))
    os.rename(f"{path}.draft", path)
