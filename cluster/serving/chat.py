"""Turns a conversation into a prompt, and works out what its answer is expected to hold."""

import secrets
from dataclasses import dataclass
from typing import Any

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.params.conversation import ChosenTool, Conversation
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.text import tool_formats
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.cluster.text.tool_formats import CallFormat, Thinking


@dataclass(frozen=True)
class Rendered:
    """A conversation's prompt, with what its template tells about reasoning and tool calls."""

    prompt: Prompt
    thinking: Thinking | None
    calls: CallFormat | None
    shows_tools: bool


async def render(fleet: FleetContext, target: Target, body: Conversation) -> Rendered:
    """Writes a conversation out with the target's chat template, and tokenizes the result."""
    dialect, settings, urls = target.dialect, fleet.settings, body.image_urls
    if urls and not fleet.images:
        raise ApiError(400, "invalid_image", "This model takes no images.", "messages")
    if (template := (dialect.tool_template if body.tools else None) or dialect.template) is None:
        message = "This model has no chat template. Use /v1/completions, or set --chat-template."
        raise ApiError(400, "no_chat_template", message)
    form = tool_formats.call_format(template, settings.tool_call_parser, not dialect.trusted)
    messages = [message.for_template(fleet.images is not None, form) for message in body.messages]
    if "developer" not in template:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    end = _mark_end(messages[-1]) if body.continue_final_message else None
    variables = {"messages": messages} | _variables(body, template) | body.chat_template_kwargs
    text = await fleet.dialects.render(target.tenant, dialect, template, variables)
    if end:
        text, found, _ = text.partition(end)
        if not found:
            message = "The chat template leaves out the final message, so it cannot be continued."
            raise ApiError(400, "chat_template_failed", message, "continue_final_message")
    prompt = Prompt(await dialect.encode(text, body.add_special_tokens))
    if urls and fleet.images:
        prompt = await fleet.images.place(prompt.tokens, urls, fleet.pipeline_for(target).max_len)
    thinking = None if end else tool_formats.thinking(template, settings.reasoning_parser, text)
    return Rendered(prompt, thinking, form, "tools" in template)


def expectation(body: ChatBody, rendered: Rendered) -> ExpectedOutput:
    """Says which reasoning and tool calls to look for in the answer.

    It refuses tools that the model would not see, or whose calls could not be recognised.
    """
    thinking = rendered.thinking
    if not body.tools or body.tool_choice == "none":
        return ExpectedOutput(thinking)
    if body.tool_choice == "auto" and not (rendered.calls and rendered.shows_tools):
        cause = (
            "The way this model writes tool calls is not known; --tool-call-parser names it"
            if rendered.shows_tools
            else "This model's chat template does not show it the tools"
        )
        message = f'{cause}. tool_choice "required", or one named tool, works with any model.'
        raise ApiError(400, "unsupported_parameter", message, "tools")
    named = isinstance(body.tool_choice, ChosenTool)
    return ExpectedOutput(
        thinking,
        rendered.calls or tool_formats.PLAIN,
        frozenset(function.name for function in body.offered),
        body.parallel_tool_calls and not named,
        named,
    )


def _variables(body: Conversation, template: str) -> dict[str, Any]:
    """Returns the template's variables, and refuses an option that the template would ignore."""
    variables: dict[str, Any] = {
        "add_generation_prompt": body.add_generation_prompt,
        "tools": [tool.for_template() for tool in body.tools] or None,
        "documents": body.documents,
    }
    if body.documents and "documents" not in template:
        raise _unread("documents")
    if effort := body.reasoning_effort:
        if "reasoning_effort" in template:
            variables["reasoning_effort"] = effort
        elif effort == "none" and "enable_thinking" in template:
            variables["enable_thinking"] = False
        elif effort != "none" or tool_formats.THOUGHT in template:
            raise _unread("reasoning_effort")
    return variables


def _unread(name: str) -> ApiError:
    message = f"This model's chat template does not read {name}."
    return ApiError(400, "unsupported_parameter", message, name)


def _mark_end(message: dict[str, Any]) -> str:
    """Appends a word by which the message's end is found in the rendered text."""
    word = secrets.token_hex(16)
    if isinstance(message["content"], str):
        message["content"] += word
    elif message["content"] and "text" in message["content"][-1]:
        message["content"][-1]["text"] += word
    return word
