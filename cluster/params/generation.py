"""The bodies of the calls that generate. What could change the answer is honoured or refused."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.params.conversation import ChosenTool, Conversation, Function, TextPart
from lorafleet.cluster.params.fields import Body, CallBody, Token
from lorafleet.cluster.params.response_format import Formats
from lorafleet.cluster.text.tokenization import Dialect
from lorafleet.replicas.messages import COLDEST, Sampling

MOST_CHOICES = 1024

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Word = Annotated[str, Field(pattern=r"\S", max_length=64)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Salt = Annotated[str, Field(max_length=256)]


class StreamOptions(Body):
    """Says which chunks of a stream carry the count of tokens used."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which no chunk is given


class Prediction(Body):
    """Text that the answer is expected to resemble. Under --speculative-tokens it gives drafts."""

    type: Literal["content"] = "content"
    content: str | list[TextPart] = ""

    @property
    def text(self) -> str:
        given = self.content
        return given if isinstance(given, str) else "".join(part.text for part in given)


class Options(Formats, CallBody):
    """The parameters that completions and chat completions share."""

    # Whether an answer that could pass the context's end stops there, where else it is refused.
    stops_at_context_end: ClassVar[bool] = False

    model: str = ""
    lora_path: str | None = Field(None, min_length=1)  # SGLang's place for an adapter's name
    max_tokens: Token | None = None
    min_tokens: Token = 0
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    allowed_token_ids: list[Token] = Field([], max_length=1024)
    bad_words: list[_Word] = Field([], max_length=64)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = Field([])
    stop_token_ids: list[Token] = Field([], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = Field(
        False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # only slow tokenizers would add any
    prompt_logprobs: Alternatives | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    cache_salt: Salt = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Clients send these at their defaults, and no other value is served.
    best_of: Literal[1] = 1
    use_beam_search: Literal[False] = False
    length_penalty: float = Field(1, ge=1, le=1)
    prediction: Prediction | None = None

    @model_validator(mode="after")
    def _streamable(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    def chosen_model(self, base: str, *other_names: str) -> str:
        """Returns the name of the model that the call asks for.

        SGLang's clients name an adapter in `lora_path`, and put the base or "default" in `model`.
        """
        if self.lora_path is None:
            if "model" not in self.model_fields_set:
                raise ApiError(400, "invalid_request", "model: Field required.", "model")
            return self.model
        forms = [form for n in (base, *other_names) for form in (n, f"{n}:{self.lora_path}")]
        if self.model not in ("", "default", self.lora_path, *forms):
            message = f"With lora_path, model must be the base, {base}."
            raise ApiError(400, "invalid_request", message, "model")
        return f"{base}:{self.lora_path}"

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def wanted_tokens(self) -> int | None:
        """The most tokens to generate, or None for as many as the context has room for."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each place, or None for no logprobs."""
        return None

    @property
    def echoes(self) -> bool:
        return False

    @property
    def prompt_alternatives(self) -> int | None:
        """The same for the prompt, which an echo and `prompt_logprobs` may both ask about."""
        asked = self.alternatives if self.echoes else None, self.prompt_logprobs
        return max((count for count in asked if count is not None), default=None)

    @property
    def shows_support(self) -> bool:
        """Whether the reply lists the tokens that each draw could have chosen, if not all."""
        return False

    def sampling(self, dialect: Dialect, room: int, copy: int, grammar: str | None) -> Sampling:
        """Returns the sampling options of choice number `copy`, which may take `room` tokens.

        The request's values come first, then the adapter's generation_config.json, then the base's.
        """
        for name, tokens in (
            ("logit_bias", self.logit_bias),
            ("stop_token_ids", self.stop_token_ids),
            ("allowed_token_ids", self.allowed_token_ids),
        ):
            if tokens and max(tokens) >= dialect.vocab:
                message = f"{name} holds token {max(tokens)}, and this model has {dialect.vocab}."
                raise ApiError(400, "invalid_request", message, name)
        most = room if self.wanted_tokens is None else min(room, self.wanted_tokens)
        if self.min_tokens > most:
            raise ApiError(400, "invalid_request", f"min_tokens is over {most}.", "min_tokens")
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
        chosen: dict[str, Any] = (
            {"temperature": 1.0}
            | dialect.defaults
            | self.model_dump(include=names, exclude_none=True)
        )
        chosen["top_k"] = max(chosen.get("top_k", 0), 0)
        if chosen.get("top_p") == 0:  # as at OpenAI, the likeliest token is always kept
            chosen |= {"top_p": 1.0, "top_k": 1}
        cuts = chosen["top_k"] or chosen.get("top_p", 1) < 1 or chosen.get("min_p")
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
            prompt_logprobs=self.prompt_alternatives,
            grammar=grammar,
            support=self.shows_support and bool(cuts) and chosen["temperature"] >= COLDEST,
            **chosen,
        )


class CompletionBody(Options):
    """A request to continue one or more prompts, each given as text or as token ids."""

    prompt: str | list[Token] | list[str] | list[list[Token]]
    max_tokens: Token | None = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatBody(Options, Conversation):
    """A request for the assistant's next message in a conversation."""

    max_completion_tokens: Token | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: Literal[True] = True
    echo: Literal[False] = False
    modalities: list[Literal["text"]] = Field([])

    @model_validator(mode="after")
    def _consistent(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        if self.tool_choice not in ("auto", "none") and not self.offered:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self

    @property
    def offered(self) -> list[Function]:
        """The functions that the model may call: all, or the one that `tool_choice` names."""
        name = self.tool_choice.function.name if isinstance(self.tool_choice, ChosenTool) else None
        return [tool.function for tool in self.tools if name in (None, tool.function.name)]

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens if self.max_tokens is None else self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
