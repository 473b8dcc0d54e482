"""Renders chat templates with transformers' own code, so that no filter or global can differ.

A tenant's own template runs in a Sandbox. transformers is imported on first use, since that takes
a second, and most programs that import this module render nothing.
"""

import json
from typing import Any

from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal, brief


def check_syntax(source: str) -> None:
    """Raises if the template does not parse.

    It is not compiled, because compiling would evaluate a tenant's constant expressions.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template

    _compile_jinja_template("").environment.parse(source)


def render(source: str, variables: dict[str, Any]) -> str:
    """Returns the template's text, and refuses a template that fails or writes far too much.

    `variables` are `messages` and the keyword arguments of `apply_chat_template`.
    """
    from transformers.utils.chat_template_utils import render_jinja_template

    keywords = dict(variables)
    try:
        (text,), _ = render_jinja_template(
            [keywords.pop("messages", [])], chat_template=source, **keywords
        )
        text.encode()  # a lone surrogate fails here
    except MemoryError:
        raise
    except Exception as error:  # a template can provoke any error
        raise Refusal(
            "invalid_adapter", f"The chat template failed: {brief(str(error), 400)}"
        ) from error
    growth = limits.TEMPLATE_GROWTH
    if len(text) > growth and len(text) > (most := 4 * len(json.dumps(variables)) + growth):
        raise Refusal("too_large", f"The chat template wrote more than {most} characters.")
    return str(text)
