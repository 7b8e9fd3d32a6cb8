"""What the shapes of replies share."""

from pydantic import BaseModel, ConfigDict


class Shape(BaseModel):
    # Nothing is built until the document is asked for, so a start pays little for these.
    model_config = ConfigDict(defer_build=True)


class Errors(Shape):
    errors: list[str]


class Nothing(Shape):
    pass
