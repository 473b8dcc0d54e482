"""Writes a conversation out as transformers would, or says what its template cannot take.

All here is a function of plain data, so that it can run in a sandbox with a tenant's template.
"""

import contextlib
import json
from typing import Any

import msgspec
import transformers.utils.chat_template_utils  # noqa: F401 (a sandbox does not time imports)

from lorafleet.cluster.text import tool_formats
from lorafleet.cluster.text.prompt_trace import Item, first_left_out
from lorafleet.cluster.text.template_traits import ContentForms, Json, ReasoningForms, Traits, learn
from lorafleet.cluster.text.tool_formats import CallFormat
from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.models.chat_template import render

# Clients add these for their own ends. A template that prints whole objects would show them.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
_CLIENTS_NOTES = ("index", "parsed", "parsed_arguments", *_CACHE_HINTS)
_REASONING_KEYS = ("reasoning_content", "reasoning")


class Chat(msgspec.Struct, frozen=True):
    """What a valid request gives its template. Messages and tools are the JSON that was sent."""

    messages: list[Json]
    tools: list[Json] = []
    documents: list[Json] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    keywords: Json = {}  # the request's `chat_template_kwargs`


class Template(msgspec.Struct, frozen=True):
    """A chat template, with its tokenizer's named tokens and what decides its format of calls."""

    source: str
    special: dict[str, str] = {}
    tool_call_parser: str = "auto"
    own: bool = False  # an adapter's, and not the operator's


class Written(msgspec.Struct, frozen=True, tag=True):
    """A conversation's prompt, and what the template has shown of the model's ways."""

    text: str
    calls: CallFormat | None
    shows_tools: bool  # false if tools were given, and the template has no place for any
    signs: str  # as in Traits


class Unfit(msgspec.Struct, frozen=True, tag=True):
    """The reason why a template cannot take a conversation, as the fields of a 400."""

    message: str
    param: str = "messages"
    code: str = "chat_template_failed"


def write_prompt(template: Template, chat: Chat) -> Written | Unfit:
    """Gives the template each thing in the form that it reads, and checks that nothing is lost."""
    traits = learn(template.source, tuple(template.special.items()))
    form = tool_formats.call_format(traits.signs, template.tool_call_parser, template.own)
    if (reasoning := _reasoning_variables(chat.reasoning_effort, traits)) is None:
        cause = "This model's chat template does not read reasoning_effort."
        return Unfit(cause, "reasoning_effort", "unsupported_parameter")
    messages = [_message(message, traits, form) for message in chat.messages]
    for i, message in enumerate(messages):
        if (
            isinstance(message.get("content"), list)
            and not traits.content(message["role"]).one_part
        ):
            return Unfit(f"The chat template takes only text in messages[{i}], which has an image.")
    given = {
        "messages": messages,
        "tools": [_tool(tool, traits) for tool in chat.tools] or None,
        "documents": chat.documents or None,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
    }
    variables = template.special | given | reasoning
    try:
        text = render(template.source, variables | chat.keywords)
    except Refusal as refusal:
        return Unfit(refusal.message)
    lost = first_left_out(template.source, variables, chat.keywords, text, traits.calls.written)
    # A template that has no place for tools can still serve a call that a grammar forces.
    shows_tools = traits.shows_tools or not lost.pop("tools", None)
    if lost:
        return _left_out(lost.get("messages") or lost.popitem()[1], messages, traits)
    return Written(text, form, shows_tools, traits.signs)


def _reasoning_variables(effort: str | None, traits: Traits) -> Json | None:
    """Returns the variables that ask for this effort, or None if the template has none."""
    if not effort:
        return {}
    if effort == "none" and effort not in traits.efforts and traits.thinking_switch:
        return {traits.thinking_switch: False}
    if effort == "auto":  # it is to reason, as hard as it does by default
        if traits.thinking_switch:
            return {traits.thinking_switch: True}
        return {} if tool_formats.reasoning_format(traits.signs) else None
    if traits.efforts:
        return {"reasoning_effort": effort}
    return {} if effort == "none" and not tool_formats.reasoning_format(traits.signs) else None


def _tool(sent: Json, traits: Traits) -> Json:
    tool = _without(sent, _CACHE_HINTS)
    if traits.needs_descriptions and tool["function"].get("description") is None:
        tool["function"] = tool["function"] | {"description": ""}
    return tool


def _message(sent: Json, traits: Traits, form: CallFormat | None) -> Json:
    """Returns a message with its keys in the caller's order. transformers drops nulls too."""
    message = {k: v for k, v in _without(sent, _CLIENTS_NOTES).items() if v is not None}
    if message["role"] == "developer" and "developer" not in traits.roles:
        message["role"] = "system"
    if form and "tool_call_id" in message:
        message["tool_call_id"] = form.fitting_id(message["tool_call_id"])
    content = message.get("content") or ""
    if refusal := message.get("refusal"):  # it is what the assistant said
        content = [*_parts(content), *_parts(refusal)] if content else refusal
    shaped = {"content": _content(content, traits.content(message["role"]))}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(call, traits.calls.string_arguments, form) for call in calls]
        if not content and not ("content" in message and shaped in traits.calls.no_text):
            message.pop("content", None)
            shaped = traits.calls.no_text[0]
    else:
        message.pop("tool_calls", None)  # templates take even an empty list for a call
    return _with_reasoning(message | shaped, traits.reasoning)


def _with_reasoning(message: Json, forms: ReasoningForms) -> Json:
    """Gives the reasoning of a reply that was sent back to the template, in a way that it takes."""
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    if message["role"] != "assistant" or not isinstance(reasoning, str):
        return message
    content = message.get("content")
    if "tool_calls" in message and content and isinstance(content, str) and not forms.beside_text:
        # gpt-oss's template writes either of them as reasoning, and fails if it is given both.
        return _without(message, _REASONING_KEYS) | {"content": f"{reasoning}\n{content}"}
    return message if forms.place in _REASONING_KEYS else forms.placed(message, reasoning)


def _content(content: str | list[Json], forms: ContentForms) -> str | list[Json]:
    """Returns content in the form in which it was sent, if the template reads that."""
    if isinstance(content, str):
        return forms.of_text(content)
    parts = _parts(content)
    if forms.many_parts or (forms.one_part and len(parts) == 1):
        return parts
    if any("text" not in part for part in parts):
        return parts
    return forms.of_text("\n".join(part["text"] for part in parts))


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image"}
        if part["type"] == "image_url"
        else {"type": "text", "text": part["refusal" if part["type"] == "refusal" else "text"]}
        for part in content
    ]


def _call(sent: Json, string_arguments: bool, form: CallFormat | None) -> Json:
    call, function = _without(sent, _CLIENTS_NOTES), _without(sent["function"], _CLIENTS_NOTES)
    arguments: Any = function.get("arguments") or {}
    if string_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif not string_arguments and isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a model can write bad JSON
            arguments = json.loads(arguments)
    call["function"] = function | {"arguments": arguments}
    call["type"] = call.get("type") or "function"
    if form and call.get("id"):
        call["id"] = form.fitting_id(call["id"])
    return call


def _without(given: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in given.items() if key not in keys}


def _left_out(item: Item, messages: list[Json], traits: Traits) -> Unfit:
    if item.field == "tools":
        return Unfit(f"The chat template leaves out {item}.", "tools")
    if item.field == "documents":
        cause = f"This model's chat template does not read documents: {item} is left out."
        return Unfit(cause, "documents", "unsupported_parameter")
    role = messages[item.index]["role"]
    cause = f"The chat template leaves out {item}, whose role is {brief(role)}."
    if traits.roles and role not in traits.roles:
        cause += f" It takes the roles {', '.join(traits.roles)}."
    return Unfit(cause)
