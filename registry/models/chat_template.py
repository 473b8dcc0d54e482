"""Renders chat templates as transformers does. A tenant's own template runs in a Sandbox."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal, brief


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training. It renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes HTML and so would change the prompt."""
    allowed = {
        name: options[name] for name in ("indent", "separators", "sort_keys") if name in options
    }
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def check_syntax(source: str) -> None:
    """Raises if the template does not parse.

    It is not compiled, because compiling would evaluate a tenant's constant expressions.
    """
    _ENVIRONMENT.parse(source)


@lru_cache(64)
def _compile(source: str) -> Template:
    return _ENVIRONMENT.from_string(source)


def render(source: str, variables: dict[str, Any]) -> str:
    """Returns the template's text, and refuses a template that fails or writes far too much."""
    most = 4 * len(json.dumps(variables)) + limits.TEMPLATE_GROWTH
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > most:
                break
        else:
            return "".join(pieces).encode().decode()  # a lone surrogate fails here
    except MemoryError:
        raise
    except Exception as error:  # a template can provoke any error
        raise Refusal(
            "invalid_adapter", f"The chat template failed: {brief(str(error), 400)}"
        ) from error
    raise Refusal("too_large", f"The chat template wrote more than {most} characters.")
