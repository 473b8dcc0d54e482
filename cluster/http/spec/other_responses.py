"""The schemas of the answers that agent SDKs and trainers read, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, RootModel

from lorafleet.cluster.http.spec.openai_responses import FromAdapter, PromptLogprobs, TokenCounts
from lorafleet.cluster.http.spec.responses import Answer

_Json = dict[str, Any]


class Response(FromAdapter):
    """A response that is not streamed. As at OpenAI, it also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str | None] | None
    output: list[_Json]
    """Items of the types `reasoning`, `message` and `function_call`."""
    usage: _Json


class AnthropicMessage(FromAdapter):
    """A message that is not streamed."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[_Json]
    """Blocks of the types `thinking`, `text` and `tool_use`."""
    stop_reason: Literal[
        "end_turn",
        "max_tokens",
        "stop_sequence",
        "tool_use",
        "pause_turn",
        "model_context_window_exceeded",
    ]
    stop_sequence: str | None
    usage: dict[str, int]


class InputTokens(Answer):
    """The length of a prompt."""

    input_tokens: int


class TokenChoice(Answer):
    """One choice, as token ids."""

    index: int
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "abort"] | None
    stop_reason: str | int | None
    logprobs: dict[Literal["content"], list[_Json]] | None
    """For each token: `token_id`, `logprob` and `top_logprobs`."""
    sampling_mask: list[list[int]] | None
    """For each token, those that could have been drawn in its place."""


class GeneratedTokens(FromAdapter):
    """Generated tokens that are not streamed."""

    id: str
    request_id: str
    object: Literal["generation"]
    created: int
    model: str
    choices: list[TokenChoice]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    usage: TokenCounts


class SglangAnswer(FromAdapter):
    """One answer, in SGLang's format."""

    text: str
    output_ids: list[int]
    meta_info: _Json
    """`finish_reason`, counts of tokens, and with `return_logprob` lists of [logprob, id, text]."""


class SglangAnswers(RootModel[list[SglangAnswer]]):
    """The answers to a list of prompts, or with `n` above 1."""


class PauseState(Answer):
    """Whether the tenant's calls now wait."""

    status: Literal["paused", "resumed"]


class IsPaused(Answer):
    """Whether the tenant's calls wait."""

    is_paused: bool


class Success(Answer):
    """The answer of a call that can only succeed."""

    success: Literal[True]


class VllmConfig(Answer):
    """The settings that trainers look for."""

    model: _Json = Field(alias="model_config")
    lora_config: dict[str, int]
    parallel_config: dict[str, int]


class ServerInfo(Answer):
    """The server's settings, under vLLM's names."""

    vllm_config: VllmConfig


class Versions(Answer):
    """The version of vLLM whose API is followed, and lorafleet's own."""

    version: str
    lorafleet: str


class WorldSize(Answer):
    """The number of a pipeline's processes."""

    world_size: int
