"""A container's `hooks`, in requests and replies."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from dispatcher.api.intake import fields
from dispatcher.model.hooks import HOOK_TIMEOUT_S, Hook, Hooks

HOOKS_MAX = 100


class _NewHook(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    command: fields.Command
    mandatory: fields.Flag = False
    timeout: fields.Timeout = HOOK_TIMEOUT_S


_NewHookList = Annotated[list[_NewHook], Field(max_length=HOOKS_MAX)]


class NewHooks(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    after_start: _NewHookList | None = None
    before_stop: _NewHookList | None = None

    def value(self) -> Hooks:
        return Hooks(_values(self.after_start or []), _values(self.before_stop or []))


def hooks_reply(hooks: Hooks | None) -> dict[str, object] | None:
    if hooks is None:
        return None
    return {"after_start": _replies(hooks.after_start), "before_stop": _replies(hooks.before_stop)}


def _values(hooks: list[_NewHook]) -> tuple[Hook, ...]:
    return tuple(Hook(hook.command, hook.mandatory, hook.timeout) for hook in hooks)


def _replies(hooks: tuple[Hook, ...]) -> list[dict[str, object]]:
    return [
        {"command": hook.command, "mandatory": hook.mandatory, "timeout": hook.timeout_s}
        for hook in hooks
    ]
