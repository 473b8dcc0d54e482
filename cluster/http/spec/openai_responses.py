"""The shapes of the answers that OpenAI's and vLLM's clients read, for the OpenAPI document."""

from typing import Literal

from lorafleet.cluster.http.spec.responses import Answer


class TokenCounts(Answer):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    """`cached_tokens` came from the prefix cache."""


class Choice(Answer):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None
    """The stop string or token that ended it."""
    token_ids: list[int] | None = None
    """With `return_token_ids`."""


class TextLogprobs(Answer):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None
    prompt_token_ids: list[int] | None = None


class Candidate(Answer):
    token: str
    logprob: float
    bytes: list[int]


class Chosen(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(Answer):
    content: list[Chosen]


class Called(Answer):
    name: str
    arguments: str
    """JSON, as text."""


class CallMade(Answer):
    id: str
    type: Literal["function"]
    function: Called


class Reply(Answer):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The same, by its older name."""
    tool_calls: list[CallMade] | None = None


class ChatChoice(Choice):
    message: Reply
    logprobs: ChatLogprobs | None


class Generated(Answer):
    id: str
    created: int
    model: str
    usage: TokenCounts


class Completion(Generated):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | None = None


class ModelCard(Answer):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    """The base, for an adapter."""
    max_model_len: int | None


class Models(Answer):
    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(Answer):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None = None


class Detokenized(Answer):
    prompt: str
