"""Finds what a chat template has left out of a prompt.

Looking for a message's text would not do: templates trim it, escape it and cut reasoning from it,
and two messages may say the same. So the conversation is rendered again with a number of its own
written into each text, call, tool and document, and the numbers are looked for.
"""

import json
import random
import re
from dataclasses import dataclass
from typing import Any

from lorafleet.cluster.text.template_traits import CallField, Json
from lorafleet.registry.errors import Refusal
from lorafleet.registry.models.chat_template import render

_END = 1 << 16  # characters


@dataclass(frozen=True)
class Item:
    """Something that the caller sent and that the prompt must show."""

    field: str  # messages, tools or documents
    index: int
    within: str  # its place in a message that has several, such as ".content[1]"
    text: str

    def __str__(self) -> str:
        return f"{self.field}[{self.index}]{self.within}"


def first_left_out(
    template: str, variables: Json, overrides: Json, prompt: str, written: CallField
) -> dict[str, Item]:
    """Returns the first item of each field in `variables` that their `prompt` lacks."""
    tracer = _Tracer(written)
    traced = tracer.variables(variables) | overrides
    try:
        seen = set(re.findall(rf"{tracer.prefix}\d{{6}}", render(template, traced)))
        lost = [item for mark, item in tracer.items.items() if mark not in seen]
    except Refusal:  # it insists on certain words, so only the words themselves can be looked for
        lost = [item for item in tracer.items.values() if not _quoted(item.text.strip(), prompt)]
    return {item.field: item for item in reversed(lost)}


def _quoted(text: str, prompt: str) -> bool:
    return text in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt


def _ends(text: str) -> str:
    """Leaves out a huge text's middle, since every copy of it holds the interpreter's lock."""
    return text[:_END] + text[-_END:] if len(text) > 2 * _END else text


class _Tracer:
    """Copies a template's variables with a mark in each item. No filter changes a mark's digits."""

    def __init__(self, written: CallField) -> None:
        # Its only 9 is its first digit, so no text beside a mark can look like the mark's start.
        self.prefix = "9" + "".join(random.choices("012345678", k=12))
        self.items: dict[str, Item] = {}
        self._written = written

    def variables(self, variables: Json) -> Json:
        messages = variables["messages"]
        open_ended = len(messages) - 1 if variables.get("continue_final_message") else None
        traced = {
            "messages": [self._message(i, m, i == open_ended) for i, m in enumerate(messages)]
        }
        for field, trace in (("tools", self._tool), ("documents", self._document)):
            if variables.get(field):
                traced[field] = [trace(i, each) for i, each in enumerate(variables[field])]
        return variables | traced

    def _mark(self, field: str, index: int, within: str, text: str) -> str:
        mark = f"{self.prefix}{len(self.items):06}"
        self.items[mark] = Item(field, index, within, text)
        return mark

    def _message(self, index: int, message: Json, open_ended: bool) -> Json:
        def marked(text: str, within: str = "") -> str:
            if not text.strip():
                return text
            mark = self._mark("messages", index, within, text)
            # At both ends, since a template may keep either. Continued text must come out whole.
            return mark if open_ended else mark + _ends(text) + mark

        if calls := message.get("tool_calls"):
            # Llama 3's and other templates write such a turn as its calls alone, on purpose.
            return message | {"tool_calls": [self._call(index, i, c) for i, c in enumerate(calls)]}
        if isinstance(content := message["content"], str):
            return message | {"content": marked(content)}
        parts = [
            part | {"text": marked(part["text"], f".content[{i}]" if len(content) > 1 else "")}
            if "text" in part
            else part
            for i, part in enumerate(content)
        ]
        return message | {"content": parts}

    def _call(self, index: int, number: int, call: Json) -> Json:
        function = call["function"]
        mark = self._mark("messages", index, f".tool_calls[{number}]", function["name"])
        if self._written == "id":
            return call | {"id": mark}
        marked: Any = function["name"] + mark
        if self._written == "arguments":
            marked = {mark: mark} if isinstance(function["arguments"], dict) else mark
        return call | {"function": function | {self._written: marked}}

    def _tool(self, index: int, tool: Json) -> Json:
        function = tool["function"]
        mark = self._mark("tools", index, "", function["name"])
        return tool | {"function": function | {"name": function["name"] + mark}}

    def _document(self, index: int, document: Json) -> Json:
        """A document has reached the prompt if its `text` has, or else any of its strings."""
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        if not (texts := {"text": texts["text"]} if "text" in texts else texts):
            return document
        mark = self._mark("documents", index, "", max(texts.values(), key=len))
        return document | {key: mark + _ends(text) + mark for key, text in texts.items()}
