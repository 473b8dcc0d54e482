"""The body of OpenAI's Responses API, and its translation into a chat completion's."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lorafleet.cluster.params import translated
from lorafleet.cluster.params.conversation import MOST_MESSAGES, MOST_TOOLS
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.params.translated import Json, Translated

_STATELESS = "is not served, since no response is stored. Send the whole conversation as input"


class InputText(Body):
    """Text that was sent, or that the model wrote earlier."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    annotations: list[Any] = Field([])
    logprobs: list[Any] = Field([])
    prompt_cache_breakpoint: Json | None = None
    parsed: Any = None  # the `openai` package adds it to a reply

    def part(self) -> Json:
        return translated.text_part(self.text)


class InputRefusal(Body):
    """The words with which the model refused earlier."""

    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return translated.text_part(self.refusal)


class InputImage(Body):
    """An image's address, or the image itself as a `data:` URL."""

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"
    prompt_cache_breakpoint: Json | None = None

    def part(self) -> Json:
        return translated.image_part(self.image_url)


_Content = str | list[Annotated[InputText | InputRefusal | InputImage, Field(discriminator="type")]]


def _parts(content: _Content) -> list[Json]:
    if isinstance(content, str):
        return [translated.text_part(content)]
    return [each.part() for each in content]


class _Item(Body):
    """These fields label an item that was a reply's, and cannot change the answer."""

    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    """One turn of the conversation."""

    type: Literal["message"] = "message"
    role: str
    content: _Content
    phase: str | None = None


class CallItem(_Item):
    """A call that the model made earlier."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class OutputItem(_Item):
    """What a called function returned."""

    type: Literal["function_call_output"]
    call_id: str
    output: _Content
    name: str | None = None  # of the function, which `call_id` tells too


class ReasoningItem(_Item):
    """What the model thought before the items that follow."""

    type: Literal["reasoning"]
    content: list[InputText] = Field([])
    summary: list[InputText] = Field([])


def _typed(item: object) -> object:
    if isinstance(item, dict) and item.get("type") == "item_reference":
        raise ValueError(f"item_reference {_STATELESS}")
    return item | {"type": "message"} if isinstance(item, dict) and not item.get("type") else item


_AnyItem = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class FunctionTool(Body):
    """A function that the model may call. No built-in tool is served."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    defer_loading: Literal[False] = Field(False, exclude=True)


class ChosenFunction(Body):
    """A `tool_choice` that makes the model call one function."""

    type: Literal["function"]
    name: str


class TextFormat(Body):
    """Plain text, any JSON object, or JSON that fits `schema`, whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> "TextFormat":
        if self.schema_ is not None and self.type != "json_schema":
            raise ValueError("schema goes with the type json_schema")
        return self


class TextOptions(Body):
    """The form of the answer's text."""

    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    """How hard to think. A reasoning item has the whole text, and never a summary."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None


class ResponsesBody(Translated):
    """A request for the model's next items, given all earlier ones."""

    input: str | Annotated[list[_AnyItem], Field(max_length=MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0, lt=1 << 31)
    stop: str | list[str] | None = None
    tools: list[FunctionTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    # Clients send these at their defaults, and no other value is served.
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False
    # These cannot change the answer.
    include: list[Literal["reasoning.encrypted_content"]] = Field([])
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field({}, max_length=16)
    stream_options: Json | None = None
    max_tool_calls: int | None = None  # it counts only built-in tools

    @model_validator(mode="before")
    @classmethod
    def _stateless(cls, given: object) -> object:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"{name} {_STATELESS}, and wait for the answer")
        return given

    def chat(self) -> Json:
        choice, form = self.tool_choice, self.text.format
        return super().chat() | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "stop": self.stop,
            "tools": [
                translated.function_tool(tool.name, tool.description, tool.parameters, tool.strict)
                for tool in self.tools
            ],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": translated.schema_format(form.schema_)
            if form.type == "json_schema"
            else {"type": form.type},
            "reasoning_effort": self.reasoning.effort,
        }

    def _messages(self) -> list[Json]:
        """Makes one message of the reasoning, text and calls that the model gave in one turn."""
        items = self.input
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        turns: list[Json] = [*messages]
        for item in [MessageItem(role="user", content=items)] if isinstance(items, str) else items:
            if isinstance(item, OutputItem):
                content = translated.content_of(_parts(item.output))
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif isinstance(item, CallItem):
                call = translated.tool_call(item.call_id, item.name, item.arguments)
                _assistants(turns).setdefault("tool_calls", []).append(call)
            elif isinstance(item, ReasoningItem):
                thought = "\n".join(part.text for part in item.content or item.summary)
                turns += [{"role": "assistant", "reasoning_content": thought}] * bool(thought)
            elif item.role == "assistant":
                content = translated.content_of(_parts(item.content))
                _assistants(turns, without="content")["content"] = content
            else:
                content = translated.content_of(_parts(item.content))
                turns.append({"role": item.role, "content": content})
        return turns


def _assistants(turns: list[Json], without: str = "") -> Json:
    """Returns the last turn if it is the assistant's and lacks that key, or else a new one."""
    if not turns or turns[-1]["role"] != "assistant" or without in turns[-1]:
        turns.append({"role": "assistant"})
    return turns[-1]
