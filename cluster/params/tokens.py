"""The bodies of vLLM's and SGLang's routes that take tokens and give tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.params.fields import CallBody, Token
from lorafleet.cluster.params.generation import Alternatives, Options, Salt, StreamOptions

# SGLang's names for sampling parameters, where they differ.
_SGLANG = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}

_RequestId = Annotated[str, Field(max_length=256)]  # every chunk of a stream repeats it


class SamplingParams(Options):
    """vLLM's sampling parameters. Without `max_tokens`, the answer may fill the context."""

    logprobs: Alternatives | None = None
    return_sampling_mask: bool = True
    output_kind: Literal[0, 1, 2] = 2  # `stream` decides
    detokenize: bool = True
    request_id: _RequestId | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def shows_support(self) -> bool:
        return self.return_sampling_mask and self.logprobs is not None


class GenerateBody(CallBody):
    """A request to continue token ids. Without `model`, the base answers."""

    model: str | None = None
    token_ids: list[Token]
    sampling_params: SamplingParams = Field(
        default_factory=lambda: SamplingParams.model_validate({})
    )
    cache_salt: Salt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: _RequestId | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "GenerateBody":
        if name := _set_among(self.sampling_params, "model", "lora_path", "stream"):
            raise ValueError(f"{name} does not belong in sampling_params")
        if self.stream and self.sampling_params.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    def options(self, base: str) -> SamplingParams:
        update = _outer(self, "stream", "stream_options", "request_id")
        model = base if self.model is None else self.model
        return self.sampling_params.model_copy(update=update | {"model": model})


class SglangParams(SamplingParams):
    """SGLang's sampling parameters, with `max_new_tokens`, `min_new_tokens` and `sampling_seed`."""

    max_tokens: Token | None = 128
    return_sampling_mask: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for theirs, ours in _SGLANG.items():
            if given.get(theirs) is not None and given.get(ours) is not None:
                raise ValueError(f"give {theirs} or {ours}, and not both")
        return {_SGLANG.get(k, k): value for k, value in given.items() if value is not None}


class SglangBody(CallBody):
    """A request to continue `text` or `input_ids`, or a list of either."""

    text: str | list[str] | None = None
    input_ids: list[Token] | list[list[Token]] | None = None
    sampling_params: SglangParams = Field(default_factory=lambda: SglangParams.model_validate({}))
    lora_path: str | None = Field(None, min_length=1)
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1)
    top_logprobs_num: Alternatives = 0
    return_text_in_logprobs: bool = False
    cache_salt: Salt | None = None
    # Clients send these at their defaults, and no other value is served.
    stream: Literal[False] = False
    return_routed_experts: Literal[False] = False
    return_hidden_states: Literal[False] = False
    image_data: Annotated[list[Any], Field(max_length=0)] = Field([])

    @model_validator(mode="after")
    def _consistent(self) -> "SglangBody":
        if (self.text is None) == (self.input_ids is None):
            raise ValueError("give either text or input_ids")
        outer = "model", "lora_path", "stream", "logprobs", "prompt_logprobs"
        if name := _set_among(self.sampling_params, *outer):
            raise ValueError(f"{name} does not belong in sampling_params")
        return self

    def options(self, base: str) -> SglangParams:
        scored = self.top_logprobs_num if self.return_logprob else None
        update = {"model": base, "lora_path": self.lora_path, "logprobs": scored}
        update["prompt_logprobs"] = None if self.logprob_start_len < 0 else scored
        return self.sampling_params.model_copy(update=update | _outer(self))


def _outer(body: GenerateBody | SglangBody, *more: str) -> dict[str, Any]:
    """Returns the options that stand beside `sampling_params`. None may contradict one in there."""
    names = body.model_fields_set & {"cache_salt", "user", "prompt_cache_key", *more}
    for name in sorted(names & body.sampling_params.model_fields_set):
        if getattr(body, name) != getattr(body.sampling_params, name):
            message = f"{name} and sampling_params.{name} differ. Give one."
            raise ApiError(400, "invalid_request", message, name)
    return {name: getattr(body, name) for name in names}


def _set_among(params: SamplingParams, *names: str) -> str | None:
    return next((name for name in names if name in params.model_fields_set), None)
