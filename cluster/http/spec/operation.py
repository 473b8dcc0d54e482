"""Lets a route describe itself: one decorator both serves it and records it for OpenAPI."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from fastapi import APIRouter
from pydantic import BaseModel

Content = type[BaseModel] | str | None  # JSON of that model, text of that media type, or nothing
Access = Literal["none", "generate", "manage", "admin", "metrics"]
_Route = TypeVar("_Route", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operation:
    """One route, as the OpenAPI document describes it.

    `key` is the API key that it needs. `errors` are the route's own codes: the document adds those
    that follow from its key, query and body.
    """

    route: str
    key: Access
    summary: str
    description: str
    answers: Mapping[int, Content | list[Content]]
    errors: dict[int, str] = field(default_factory=dict)
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    example: dict[str, Any] | None = None
    takes_files: bool = False
    tag: str = ""


class Routes(APIRouter):
    """A group of routes that keeps an `Operation` for each, listed in the document under `tag`."""

    def __init__(self, tag: str, **options: Any) -> None:
        super().__init__(**options)
        self.tag = tag
        self.operations: list[Operation] = []

    def add(
        self,
        route: str,
        key: Access,
        answers: Mapping[int, Content | list[Content]],
        errors: dict[int, str] | None = None,
        tag: str | None = None,
    ) -> Callable[[_Route], _Route]:
        """Returns a decorator that serves a function at `route`, such as "GET /health".

        The function's docstring is for the API's users: its first paragraph is the summary, and
        the rest the description. The first of `answers` is the default status. The function checks
        the API key itself, and reads the body and query that `takes` names.
        """

        def serve(function: _Route) -> _Route:
            summary, _, description = (inspect.getdoc(function) or "").partition(".\n\n")
            head = route.replace(":path}", "}"), key, summary, description, answers, errors or {}
            self.operations.append(Operation(*head, **vars(function), tag=tag or self.tag))
            method, path = route.split()
            return self.api_route(path, methods=[method], status_code=next(iter(answers)))(function)

        return serve


def takes(body: type[BaseModel] | None = None, **more: Any) -> Callable[[_Route], _Route]:
    """Returns a decorator, to go under `Routes.add`, that says what a route reads.

    Beside its JSON `body`, that may be `Operation`'s `query`, `example` and `takes_files`.
    """

    def mark(function: _Route) -> _Route:
        vars(function).update(body=body, **more)
        return function

    return mark
