"""The fields of a chat body that the template reads: messages, tools and its own variables."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.params.response_format import json_format
from lorafleet.cluster.text.grammars import OutputFormat
from lorafleet.cluster.text.tool_formats import CallFormat

MOST_TOOLS = 128

_ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class TextPart(Body):
    """A part of a message's content that is text."""

    type: Literal["text"]
    text: str


class ImageUrl(Body):
    """An image's address, or the image itself as a `data:` URL."""

    url: str
    detail: Literal["auto"] = "auto"


class ImagePart(Body):
    """A part of a message's content that is an image."""

    type: Literal["image_url"]
    image_url: ImageUrl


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

    def for_template(self, form: CallFormat | None) -> dict[str, Any]:
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):  # templates expect the object, as in training
            with contextlib.suppress(ValueError, RecursionError):  # a model can write bad JSON
                arguments = json.loads(arguments)
        call = {
            "type": "function",
            "function": {"name": self.function.name, "arguments": arguments},
        }
        return call | {"id": form.fitting_id(self.id) if form else self.id} if self.id else call


class Message(BaseModel):
    """One turn of a conversation. Other fields, such as `name`, go to the template as sent."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = []
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return (
            [{"type": "text", "text": content or ""}]
            if content is None or isinstance(content, str)
            else content
        )

    @property
    def image_urls(self) -> list[str]:
        return [part.image_url.url for part in self.content if isinstance(part, ImagePart)]

    def for_template(self, as_parts: bool, form: CallFormat | None = None) -> dict[str, Any]:
        """Returns the message as a chat template reads it.

        A vision-language model's template takes a list of parts, and any other takes a string.
        """
        parts = [
            p.model_dump() if isinstance(p, TextPart) else {"type": "image"} for p in self.content
        ]
        message = self.model_dump(exclude_none=True, exclude={"tool_calls", "content"})
        message["content"] = parts if as_parts else "\n".join(part["text"] for part in parts)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template(form) for call in self.tool_calls]
        if self.tool_call_id and form:
            message["tool_call_id"] = form.fitting_id(self.tool_call_id)
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        return message


class Function(Body):
    """A function that the model may call. `parameters` is a JSON Schema of its arguments."""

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

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type, "function": self.function.model_dump(exclude_unset=True)}


class ChosenName(Body):
    """The name of the function that the model must call."""

    name: _ToolName


class ChosenTool(Body):
    """A `tool_choice` that makes the model call one named tool."""

    type: Literal["function"] = "function"
    function: ChosenName


class Conversation(Body):
    """The messages, and all else that the chat template turns into a prompt."""

    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    documents: list[dict[str, str]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = Field(None, max_length=32)

    @model_validator(mode="after")
    def _coherent(self) -> "Conversation":
        if "messages" in self.chat_template_kwargs:
            raise ValueError("chat_template_kwargs cannot set messages")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name")
        if self.continue_final_message:
            if "add_generation_prompt" in self.model_fields_set and self.add_generation_prompt:
                raise ValueError("continue_final_message and add_generation_prompt are both true")
            self.add_generation_prompt = False
        return self

    @property
    def image_urls(self) -> list[str]:
        return [url for message in self.messages for url in message.image_urls]
