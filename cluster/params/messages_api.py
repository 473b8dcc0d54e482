"""The body of Anthropic's Messages API, and its translation into a chat completion's."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from lorafleet.cluster.params import translated
from lorafleet.cluster.params.conversation import MOST_MESSAGES, MOST_TOOLS
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.params.translated import Json, Translated

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"enabled": "auto", "disabled": "none"}


class _Cacheable(Body):
    """Every prefix is cached, so this hint cannot change anything."""

    cache_control: Json | None = None


class TextBlock(_Cacheable):
    """A piece of text."""

    type: Literal["text"]
    text: str
    citations: Annotated[list[Any], Field(max_length=0)] = Field([])
    parsed_output: Any = None  # the `anthropic` package adds it to a reply

    def part(self) -> Json:
        return translated.text_part(self.text)


class Base64Source(Body):
    """An image's bytes."""

    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/[a-z0-9.+-]{1,32}$")
    data: str


class UrlSource(Body):
    """An image's address."""

    type: Literal["url"]
    url: str


class ImageBlock(_Cacheable):
    """An image."""

    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def part(self) -> Json:
        if isinstance(source := self.source, UrlSource):
            return translated.image_part(source.url)
        return translated.image_part(f"data:{source.media_type};base64,{source.data}")


class ToolUseBlock(_Cacheable):
    """A call that the model made earlier."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json | None = None


class ToolResultBlock(_Cacheable):
    """What a called tool returned. With `is_error`, the model reads `Error: ` before it."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""
    is_error: bool = False

    def message(self) -> Json:
        if isinstance(content := _content(self.content), str):
            content = "Error: " * self.is_error + content
        else:
            content = [translated.text_part("Error: ")] * self.is_error + content
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ThinkingBlock(Body):
    """What the model thought earlier."""

    type: Literal["thinking"]
    thinking: str
    signature: str = ""


_Block = TextBlock | ImageBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock


def _content(blocks: str | Sequence[_Block]) -> str | list[Json]:
    if isinstance(blocks, str):
        return blocks
    return translated.content_of(
        [b.part() for b in blocks if isinstance(b, TextBlock | ImageBlock)]
    )


class Turn(Body):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[_Block, Field(discriminator="type")]]

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Turn":
        others = ("tool_result",) if self.role == "assistant" else ("tool_use", "thinking")
        for block in self._blocks:
            if block.type in others:
                raise ValueError(f"a message of the {self.role} cannot hold {block.type}")
        return self

    @property
    def _blocks(self) -> list[_Block]:
        return [] if isinstance(self.content, str) else self.content

    def messages(self) -> Iterator[Json]:
        """Yields a message for each tool's result, and one for the rest."""
        blocks, message = self._blocks, {"role": self.role, "content": _content(self.content)}
        results = [b.message() for b in blocks if isinstance(b, ToolResultBlock)]
        calls = [b for b in blocks if isinstance(b, ToolUseBlock)]
        more = {
            "reasoning_content": "\n".join(
                b.thinking for b in blocks if isinstance(b, ThinkingBlock)
            ),
            "tool_calls": [translated.tool_call(call.id, call.name, call.input) for call in calls],
        }
        yield from results
        if message["content"] or not results:
            yield message | {name: value for name, value in more.items() if value}


class CustomTool(_Cacheable):
    """A tool that the caller runs. No server tool is served."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False
    eager_input_streaming: bool = True
    defer_loading: Literal[False] = False


class ToolChoice(Body):
    """Whether the model may, must or must not call a tool, or which one it must."""

    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self


class ThinkingOptions(Body):
    """Turns reasoning on or off, or leaves it to the model. Only `max_tokens` bounds its length."""

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class SchemaFormat(Body):
    """A JSON Schema that the answer must fit."""

    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    """The answer's format, and how hard to think."""

    format: SchemaFormat | None = None
    effort: str | None = None


class MessagesChat(ChatBody):
    """The chat that a request is translated into. Clients must guess a `max_tokens`."""

    stops_at_context_end = True


class CountBody(Translated):
    """A conversation, with all that goes into its prompt."""

    messages: list[Turn] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: str | list[TextBlock] = ""
    tools: list[CustomTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> Json:
        system = [{"role": "system", "content": _content(self.system)}] if self.system else []
        messages = [*system, *(message for turn in self.messages for message in turn.messages())]
        choice, last, form = self.tool_choice, messages[-1], self.output_config.format
        effort = _EFFORTS.get(self.thinking.type)
        return super().chat() | {
            "messages": messages,
            "user": self.user or (self.metadata or {}).get("user_id"),
            "continue_final_message": last["role"] == "assistant" and "tool_calls" not in last,
            "tools": [
                translated.function_tool(own.name, own.description, own.input_schema, own.strict)
                for own in self.tools
            ],
            "tool_choice": _CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": form and translated.schema_format(form.schema_),
            "reasoning_effort": effort if effort == "none" else self.output_config.effort or effort,
            "include_reasoning": self.thinking.display != "omitted",
        }


class MessagesBody(CountBody):
    """A request for the assistant's next message. If the last is its own, it goes on with that."""

    max_tokens: int = Field(ge=0, lt=1 << 31)
    stop_sequences: list[str] = Field([], max_length=32)
    thread: Json | None = None  # refused with the code at which Anthropic's clients do without

    def chat(self) -> Json:
        return super().chat() | {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
