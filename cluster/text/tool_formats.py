"""The ways in which models mark their reasoning and tool calls, and which way a model uses."""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace
from typing import Literal

THINK, THOUGHT = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"

Thinking = Literal["may", "begun"]


@dataclass(frozen=True)
class CallFormat:
    """One family of models' way of writing tool calls, shared by the parser and the grammar."""

    opener: str
    closer: str = ""
    key: str = "arguments"
    bare: bool = False  # a call needs no opener, and then stands at the start of the answer
    listed: bool = False  # one opener, then a JSON list of calls
    name_first: bool = False  # NAME[ARGS]{…} in place of one JSON object
    short_ids: bool = False  # the template insists on nine letters and digits

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"

    def fitting_id(self, given: str) -> str:
        """Returns a call's id in a form that the template takes. Equal ids stay equal."""
        if not self.short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]


HERMES = CallFormat("<tool_call>", "</tool_call>")
LLAMA3 = CallFormat("<|python_tag|>", key="parameters", bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True, short_ids=True)
MISTRAL_NAMED = replace(MISTRAL, listed=False, name_first=True)
PLAIN = replace(LLAMA3, key="arguments")  # for calls that are forced on a model with no format

_XML_CALLS, _LLAMA3_WORDS = ("<function=", "<arg_key>"), ("ipython", "parameters")
# All that `call_format` and `thinking` look for in what a template writes.
SIGNS = (THOUGHT, ARGS, HERMES.opener, MISTRAL.opener, *_XML_CALLS, *_LLAMA3_WORDS)

_BY_FLAG = {
    "hermes": HERMES,
    "qwen": HERMES,
    "qwen25": HERMES,
    "llama3_json": LLAMA3,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
}


def call_format(template: str, flag: str, own: bool) -> CallFormat | None:
    """Returns the format that --tool-call-parser names or the template shows, if there is one.

    `template` is text that the template writes. The flag describes the operator's template, so an
    adapter's `own` template overrules it.
    """
    if flag == "none":
        return None
    shown = _shown_format(template)
    chosen = (shown if own or flag == "auto" else None) or _BY_FLAG.get(flag)
    return MISTRAL_NAMED if chosen is MISTRAL and ARGS in template else chosen


def _shown_format(template: str) -> CallFormat | None:
    if HERMES.opener in template:  # some models write XML between the same tags
        return None if any(sign in template for sign in _XML_CALLS) else HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA3 if all(word in template for word in _LLAMA3_WORDS) else None


def thinking(template: str, flag: str, prompt: str) -> Thinking | None:
    """Says whether the answer may begin with reasoning, or the prompt has begun it already.

    `template` is text that the template writes. None means that there is no reasoning to split out.
    """
    end = prompt[-64:].rstrip()
    if flag == "none" or end.endswith(THOUGHT):
        return None
    if end.endswith(THINK) or flag.startswith("deepseek"):
        return "begun"
    return "may" if flag != "auto" or THOUGHT in template else None
