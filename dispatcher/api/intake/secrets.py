"""What is checked of a container's `secrets` when it is submitted."""

from collections.abc import Sequence

from dispatcher.api.wire.errors import ERRORS_MAX
from dispatcher.api.wire.pacing import paced
from dispatcher.config.schema import Config
from dispatcher.model.container import ADMIN, Spec
from dispatcher.model.errors import InvalidInput


async def check_secrets(specs: Sequence[Spec], user: str, config: Config) -> None:
    known = {name for name, secret in config.dispatch.secrets.items() if secret.is_open_to(user)}
    missing = "is not in Dispatch.Secrets" + ("" if user == ADMIN else f" with {user} in its Users")
    problems: list[str] = []
    async for index, spec in paced(enumerate(specs)):
        for name in spec.secrets:
            if name not in known:
                problems.append(f"[{index}].secrets: {name!r} {missing}")
            elif any(name in step.env for step in spec.steps):
                problems.append(f"[{index}].secrets: {name!r} is in `env` too; drop one of them")
        if len(problems) > ERRORS_MAX:
            break
    if problems:
        raise InvalidInput(*problems)
