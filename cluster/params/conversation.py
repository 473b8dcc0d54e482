"""The fields of a chat body that the template reads: messages, tools and its own variables."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.params.response_format import json_format
from lorafleet.cluster.text.grammars import OutputFormat
from lorafleet.cluster.text.prompt_writer import Chat

MOST_MESSAGES = 8192
MOST_PARTS = 16_384  # of all messages, and past calls count too
MOST_TOOLS = 128
MOST_DOCUMENTS = 1024

_AUDIO_PARTS = ("input_audio", "audio_url", "audio")
_ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
# transformers takes these as orders to itself, and never passes them to a template.
_NO_VARIABLES = (
    *("messages", "conversations", "chat_template", "continue_final_message"),
    *("return_assistant_tokens_mask", "sanitize_control_tokens"),
)


class _Part(Body):
    """These fields label a part, or hint at caching it. They cannot change the answer."""

    id: str | None = None
    uuid: str | None = None
    index: int | str | None = None
    annotations: list[Any] = Field([])
    cache_control: dict[str, Any] | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None


class TextPart(_Part):
    """A part of a message's content that is text."""

    type: Literal["text", "input_text", "output_text"]
    text: str


class RefusalPart(_Part):
    """The words with which the assistant refused. The template is given them as text."""

    type: Literal["refusal"]
    refusal: str


class ImageUrl(Body):
    """An image's address, or the image itself as a `data:` URL.

    The model's own image processor decides its size, whatever `detail` says.
    """

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(_Part):
    """A part of a message's content that is an image."""

    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before", json_schema_input_type=ImageUrl | str)
    @classmethod
    def _as_object(cls, given: object) -> object:
        return {"url": given} if isinstance(given, str) else given


_Parts = list[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]]


class Called(BaseModel):
    """The function and arguments of a past tool call.

    Other fields are allowed, since clients add their own to the replies that they send back.
    """

    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(BaseModel):
    """A tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    function: Called


class Message(BaseModel):
    """One turn of a conversation. Other fields, such as `name`, go to the template as sent."""

    model_config = ConfigDict(extra="allow")

    role: str = Field(max_length=256)
    content: _Parts = []
    refusal: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _all_served(self) -> Self:
        for name, advice in (("function_call", "tool_calls"), ("audio", "its transcript as text")):
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} is not supported; send {advice}")
        return self

    @field_validator("content", mode="before", json_schema_input_type=str | _Parts | None)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (kind := part.get("type")) in _AUDIO_PARTS:
                raise ValueError(f"audio ({kind}) is not supported; send its transcript as text")
        return (
            [{"type": "text", "text": content or ""}]
            if content is None or isinstance(content, str)
            else content
        )

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url.url for part in self.content if isinstance(part, ImagePart)]


class Function(Body):
    """A function that the model may call. `parameters` is a JSON Schema of its arguments.

    The chat template is given it as it was sent, with any other fields, such as `return`.
    """

    model_config = ConfigDict(extra="allow")

    name: _ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def arguments_format(self) -> OutputFormat:
        """Returns the format that a call's arguments must have.

        Unless the function is strict, a keyword that cannot be enforced does not refuse the tool.
        """
        schema = {"type": "object"} | (self.parameters or {"additionalProperties": False})
        return json_format(schema, lenient=not self.strict, coerce_one_of=not self.strict)


class Tool(Body):
    """A tool that is offered to the model. Only functions are served."""

    model_config = ConfigDict(extra="allow")

    type: Literal["function"] = "function"
    function: Function


class ChosenName(Body):
    """The name of the function that the model must call."""

    name: _ToolName


class ChosenTool(Body):
    """A `tool_choice` that makes the model call one named tool."""

    type: Literal["function"] = "function"
    function: ChosenName


class Conversation(Body):
    """The messages, and all else that the chat template turns into a prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    documents: list[dict[str, Any]] | None = Field(None, max_length=MOST_DOCUMENTS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = Field(None, max_length=32)

    _sent: dict[str, list[dict[str, Any]]]
    _image_urls: list[str]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_what_was_sent(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A model forgets the order of its keys and their nulls, and a template may print both."""
        if not isinstance(given, dict):
            return validate(given)
        _refuse_too_many(given.get("messages"))
        valid = validate(given)
        valid._sent = {name: _as_json(given.get(name) or []) for name in ("messages", "tools")}
        valid._image_urls = [url for message in valid.messages for url in message.image_urls]
        return valid

    @model_validator(mode="after")
    def _coherent(self) -> "Conversation":
        if name := next((n for n in _NO_VARIABLES if n in self.chat_template_kwargs), None):
            raise ValueError(f"chat_template_kwargs cannot set {name}")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name")
        if self.continue_final_message:
            if "add_generation_prompt" in self.model_fields_set and self.add_generation_prompt:
                raise ValueError("continue_final_message and add_generation_prompt are both true")
            self.add_generation_prompt = False
        return self

    def require_either(self, name: str, given: bool) -> None:
        """Checks a body that may have plain text in the field `name`, in place of messages."""
        if given == bool(self.messages):
            raise ValueError(f"give either {name} or messages")
        if given:
            for other in sorted(self.model_fields_set & Conversation.model_fields.keys()):
                if other != "add_special_tokens" and getattr(self, other) != []:
                    raise ValueError(f"{other} goes with messages, not with {name}")
            if "add_special_tokens" not in self.model_fields_set:
                self.add_special_tokens = True

    @property
    def image_urls(self) -> list[str]:
        return self._image_urls

    def chat(self) -> Chat:
        """Returns the plain data from which the prompt is written."""
        return Chat(
            self._sent["messages"],
            self._sent["tools"],
            self.documents or [],
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
            self.chat_template_kwargs,
        )


def _refuse_too_many(messages: object) -> None:
    """Counts before validating, which costs far more for each part."""
    if not isinstance(messages, list):
        return
    if len(messages) > MOST_MESSAGES:
        raise ValueError(f"a conversation may have {MOST_MESSAGES} messages, not {len(messages)}")
    held = (
        m.get(key) for m in messages if isinstance(m, dict) for key in ("content", "tool_calls")
    )
    if (count := sum(len(each) for each in held if isinstance(each, list))) > MOST_PARTS:
        raise ValueError(f"messages may have {MOST_PARTS} parts and tool calls in all, not {count}")


def _as_json(items: list[Any]) -> list[dict[str, Any]]:
    """A program may build a conversation from models, where a request has plain JSON."""
    return [
        item.model_dump(exclude_unset=True) if isinstance(item, BaseModel) else item
        for item in items
    ]
