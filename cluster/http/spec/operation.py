"""One route, as the OpenAPI document describes it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

Shape = type[BaseModel] | str | None  # JSON of that model, text of that media type, or no content


@dataclass(frozen=True)
class Operation:
    """`errors` are the route's own; those that follow from its key, query and body are added."""

    route: str
    key: Literal["none", "generate", "manage", "admin", "metrics"]
    summary: str
    description: str
    answers: dict[int, Shape | list[Shape]]
    errors: dict[int, str] = field(default_factory=dict)
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    example: dict[str, Any] | None = None
    takes_files: bool = False
