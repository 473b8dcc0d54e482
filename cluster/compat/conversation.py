"""The released methods that gave a template one message, call or tool.

They assume one form for all templates, where `text/prompt_writer` asks each which it reads.
"""

import contextlib
import json
from typing import Any

from lorafleet.cluster.params.conversation import Message, PastCall, TextPart, Tool
from lorafleet.cluster.text.tool_formats import CallFormat


def call_for_template(self: PastCall, form: CallFormat | None) -> dict[str, Any]:
    arguments = self.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a model can write bad JSON
            arguments = json.loads(arguments)
    call = {"type": "function", "function": {"name": self.function.name, "arguments": arguments}}
    return call | {"id": form.fitting_id(self.id) if form else self.id} if self.id else call


def message_for_template(
    self: Message, as_parts: bool, form: CallFormat | None = None
) -> dict[str, Any]:
    parts = [
        {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": "image"}
        for part in self.content
    ]
    message = self.model_dump(exclude_none=True, exclude={"tool_calls", "content"})
    message["content"] = parts if as_parts else "\n".join(part["text"] for part in parts)
    if self.tool_calls:
        message["tool_calls"] = [call_for_template(call, form) for call in self.tool_calls]
    if self.tool_call_id and form:
        message["tool_call_id"] = form.fitting_id(self.tool_call_id)
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    return message


def tool_for_template(self: Tool) -> dict[str, Any]:
    return {"type": self.type, "function": self.function.model_dump(exclude_unset=True)}
