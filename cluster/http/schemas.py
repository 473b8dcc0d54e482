"""The bodies of generating calls. A parameter is honoured or refused, never ignored."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lorafleet.cluster.dialects import Dialect
from lorafleet.cluster.http.errors import ApiError
from lorafleet.replicas.messages import Sampling

MOST_CHOICES = 1024

_Token = Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class PlainText(Body):
    type: Literal["text"]


class Options(Body):
    model: str
    max_tokens: _Token | None = None
    min_tokens: _Token = 0
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = []
    stop_token_ids: list[_Token] = Field([], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: PlainText | None = None
    # These say who is calling, and cannot change the answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def wanted_tokens(self) -> int | None:
        """None for as many as there is room for."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return None

    @property
    def echoes(self) -> bool:
        return False

    def sampling(self, dialect: Dialect, room: int, copy: int) -> Sampling:
        """The request's values, then the adapter's generation_config.json, then the base's."""
        for name, tokens in (
            ("logit_bias", self.logit_bias),
            ("stop_token_ids", self.stop_token_ids),
        ):
            if tokens and max(tokens) >= dialect.vocab:
                message = f"{name} holds token {max(tokens)}, and this model has {dialect.vocab}."
                raise ApiError(400, "invalid_request", message, name)
        most = room if self.wanted_tokens is None else self.wanted_tokens
        if self.min_tokens > most:
            raise ApiError(400, "invalid_request", f"min_tokens is over {most}.", "min_tokens")
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
        chosen: dict[str, Any] = (
            {"temperature": 1.0}
            | dialect.defaults
            | self.model_dump(include=names, exclude_none=True)
        )
        chosen["top_k"] = max(chosen.get("top_k", 0), 0)
        stop_ids = {*self.stop_token_ids, *(() if self.ignore_eos else dialect.stop_ids)}
        return Sampling(
            max_tokens=most,
            min_tokens=self.min_tokens,
            seed=(secrets.randbits(63) if self.seed is None else self.seed + copy) % (1 << 63),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop_ids=tuple(token for token in stop_ids if token < dialect.vocab),
            logprobs=self.alternatives,
            prompt_logprobs=self.alternatives if self.echoes else None,
            **chosen,
        )


class CompletionBody(Options):
    prompt: str | list[_Token] | list[str] | list[list[_Token]]
    max_tokens: _Token | None = 16
    echo: bool = False
    logprobs: _Alternatives | None = None
    add_special_tokens: bool = True
    best_of: Literal[1] | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto"] = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(BaseModel):
    """Other fields, such as `name`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = []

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

    def for_template(self, as_parts: bool) -> dict[str, Any]:
        """A vision-language model's template takes a list of parts, and any other a string."""
        parts = [
            p.model_dump() if isinstance(p, TextPart) else {"type": "image"} for p in self.content
        ]
        content = parts if as_parts else "\n".join(part["text"] for part in parts)
        return self.model_dump(exclude_none=True) | {"content": content}


class ChatBody(Options):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: _Token | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tool_choice: Literal["none"] | None = None
    store: Literal[False] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        if "messages" in self.chat_template_kwargs:
            raise ValueError("chat_template_kwargs cannot set messages")
        return self

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens if self.max_tokens is None else self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
