"""The base class and the field types that the bodies of all calls share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

Token = Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]


class Body(BaseModel):
    """A JSON object in a request. An unknown field is refused, and null counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )
