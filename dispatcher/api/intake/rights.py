"""What a user may ask for in a container. Every route that submits one checks it here."""

from collections.abc import Sequence

from dispatcher.api.intake.secrets import check_secrets
from dispatcher.api.intake.storage_check import check_urls
from dispatcher.config.schema import Config
from dispatcher.model.container import ADMIN, Spec
from dispatcher.model.errors import Forbidden


async def check_rights(specs: Sequence[Spec], user: str, config: Config) -> None:
    require_images(specs, user, config)
    await check_secrets(specs, user, config)
    await check_urls(specs, user, config)


def require_images(specs: Sequence[Spec], user: str, config: Config) -> None:
    settings = config.dispatch.users.get(user)
    if user == ADMIN or (settings and settings.trusted):
        return
    for index, spec in enumerate(specs):
        if not all(step.image for step in spec.steps):
            raise Forbidden(
                f"[{index}].image: is required, since {user} is not Trusted in Dispatch.Users, "
                "and a container with no image is a shell on the node"
            )
