"""Turns a conversation into a prompt, and works out what its answer is expected to hold."""

from dataclasses import dataclass

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.params.conversation import ChosenTool, Conversation
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.text import tool_formats
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.cluster.text.prompt_writer import Template, Unfit
from lorafleet.cluster.text.tool_formats import THINK_TAGS, CallFormat, ReasoningFormat, Thinking

_FORCING = 'tool_choice "required", or one named tool, works with any model.'


@dataclass(frozen=True)
class Rendered:
    """A conversation's prompt, with what its template tells about reasoning and tool calls."""

    prompt: Prompt
    thinking: Thinking | None
    calls: CallFormat | None
    shows_tools: bool
    reasoning: ReasoningFormat = THINK_TAGS


async def render(fleet: FleetContext, target: Target, body: Conversation) -> Rendered:
    """Writes a conversation out with the target's chat template, and tokenizes the result."""
    dialect, settings, urls = target.dialect, fleet.settings, body.image_urls
    if urls and not fleet.images:
        raise ApiError(400, "invalid_image", "This model takes no images.", "messages")
    if (source := (dialect.tool_template if body.tools else None) or dialect.template) is None:
        message = "This model has no chat template. Use /v1/completions, or set --chat-template."
        raise ApiError(400, "no_chat_template", message)
    special = {name: token for name, token in dialect.special.items() if token}  # or else unset
    template = Template(source, special, settings.tool_call_parser, not dialect.trusted)
    written = await fleet.dialects.write(target.tenant, template, body.chat())
    if isinstance(written, Unfit):
        raise ApiError(400, written.code, written.message, written.param)
    if not written.shows_tools and getattr(body, "tool_choice", "auto") == "auto":
        message = f"This model's chat template does not show it the tools. {_FORCING}"
        raise ApiError(400, "unsupported_parameter", message, "tools")
    text = fleet.images.frame(written.text) if urls and fleet.images else written.text
    prompt = Prompt(await dialect.encode(text, body.add_special_tokens))
    if urls and fleet.images:
        prompt = await fleet.images.place(prompt.tokens, urls, fleet.pipeline_for(target).max_len)
    if body.continue_final_message:
        return Rendered(prompt, None, written.calls, written.shows_tools)
    flag, own = settings.reasoning_parser, template.own
    thinking = tool_formats.thinking(written.signs, flag, written.text, own)
    reasoning = tool_formats.reasoning_format(written.signs, flag, own) or THINK_TAGS
    return Rendered(prompt, thinking, written.calls, written.shows_tools, reasoning)


def expectation(body: ChatBody, rendered: Rendered) -> ExpectedOutput:
    """Says which reasoning and tool calls to look for in the answer.

    It refuses tools whose calls could not be recognised.
    """
    thinking, reasoning = rendered.thinking, rendered.reasoning
    if not body.tools or body.tool_choice == "none":
        return ExpectedOutput(thinking, reasoning=reasoning)
    if body.tool_choice == "auto" and not rendered.calls:
        cause = "The way this model writes tool calls is not known; --tool-call-parser names it."
        message = f"{cause} {_FORCING}"
        raise ApiError(400, "unsupported_parameter", message, "tools")
    named = isinstance(body.tool_choice, ChosenTool)
    return ExpectedOutput(
        thinking,
        reasoning.frame or rendered.calls or tool_formats.PLAIN,
        frozenset(function.name for function in body.offered),
        body.parallel_tool_calls and not named,
        named,
        reasoning,
        {function.name: function.parameters for function in body.offered},
    )
