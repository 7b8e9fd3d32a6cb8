"""`Dispatch.Notify`: the targets that may be told when a submission ends."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from dispatcher.config.fields import Mark
from dispatcher.config.sections.users import ForSomeUsers
from dispatcher.model.submission import TARGET_NAME


def _name(name: str) -> str:
    if not TARGET_NAME.fullmatch(name):
        raise ValueError("must be up to 63 letters, digits and ._-, and start with no sign")
    return name


def _url(url: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]+://.*", url.strip()):
        raise ValueError(
            "must be one Apprise URL, such as mailtos://..., slack://... or jsons://..."
        )
    return url.strip()


class NotifyTarget(ForSomeUsers):
    url: Annotated[str, AfterValidator(_url), Mark.SECRET] = Field(
        alias="URL", repr=False, description="[Where the message goes](notify.md#targets)."
    )

    @model_validator(mode="before")
    @classmethod
    def _a_url_will_do(cls, data: Any) -> Any:
        return {"URL": data} if isinstance(data, str) else data


NotifyTargets = dict[Annotated[str, AfterValidator(_name)], NotifyTarget]
