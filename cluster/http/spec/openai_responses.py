"""The schemas of the answers that OpenAI's and vLLM's clients read, for the OpenAPI document."""

from typing import Literal

from lorafleet.cluster.http.spec.responses import Answer


class TokenCounts(Answer):
    """The tokens that a call used."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    """`cached_tokens` came from the prefix cache."""
    completion_tokens_details: dict[str, int] | None = None
    """With a `prediction`: `accepted_prediction_tokens` and `rejected_prediction_tokens`."""


class Ranked(Answer):
    """A token at one place of a prompt. The likeliest there has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, Ranked] | None]


class FromAdapter(Answer):
    """What every generated reply has."""

    system_fingerprint: str | None = None
    """From an adapter: `NAME@VERSION+`, and the first 12 hex digits of its digest."""


class Choice(Answer):
    """What every choice has, of a completion or of a chat."""

    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    stop_reason: str | int | None
    """The stop string or token that ended it."""
    token_ids: list[int] | None = None
    """With `return_token_ids`."""


class TextLogprobs(Answer):
    """The log probabilities of a completion, with one entry for each token in each list."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    """One choice of a completion."""

    text: str
    logprobs: TextLogprobs | None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Candidate(Answer):
    """A token, with its log probability and its UTF-8 bytes."""

    token: str
    logprob: float
    bytes: list[int]


class Chosen(Candidate):
    """A token of the answer, with the likeliest tokens at its place."""

    top_logprobs: list[Candidate]


class ChatLogprobs(Answer):
    """The log probabilities of a chat's answer."""

    content: list[Chosen]


class Called(Answer):
    """The function that the model calls."""

    name: str
    arguments: str
    """JSON, as text."""


class CallMade(Answer):
    """A tool call in the model's answer."""

    id: str
    type: Literal["function"]
    function: Called


class Reply(Answer):
    """The assistant's message."""

    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The same, by its older name."""
    tool_calls: list[CallMade] | None = None


class ChatChoice(Choice):
    """One choice of a chat completion."""

    message: Reply
    logprobs: ChatLogprobs | None


class Generated(FromAdapter):
    """What every completion and chat completion has."""

    id: str
    created: int
    model: str
    usage: TokenCounts


class Completion(Generated):
    """A completion that is not streamed."""

    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(Generated):
    """A chat completion that is not streamed."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class ModelCard(Answer):
    """The base model or an adapter, as OpenAI's clients list it."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    """The base, for an adapter."""
    max_model_len: int | None


class Models(Answer):
    """The models that the tenant can call."""

    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(Answer):
    """A prompt's token ids."""

    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None = None


class Detokenized(Answer):
    """The text of the given token ids."""

    prompt: str


class Pooled(FromAdapter):
    """What the answers of a classifier and an embedder both have."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: TokenCounts


class Classes(Answer):
    """What a classifier makes of one input."""

    index: int
    label: str
    """Of the largest logit."""
    probs: list[float]
    """A softmax; a sigmoid for one label or independent ones; the logits for a regression."""
    num_classes: int
    logits: list[float]


class Classified(Pooled):
    """A classifier's answer."""

    data: list[Classes]


class Embedding(Answer):
    """The embedding of one input."""

    index: int
    object: Literal["embedding"]
    embedding: list[float] | str
    """As base64, it is little-endian float32."""


class Embeddings(Pooled):
    """An embedder's answer."""

    data: list[Embedding]
