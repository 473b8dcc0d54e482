"""The bodies of the calls that turn each text into one vector: /classify and /v1/embeddings."""

from typing import Literal, Self

from pydantic import AliasChoices, Field, model_validator

from lorafleet.cluster.params.conversation import Conversation, Message
from lorafleet.cluster.params.fields import CallBody, Token
from lorafleet.cluster.params.generation import Salt

MOST_INPUTS = 2048

Input = str | list[int]
_Tokens = list[Token]


class PoolingBody(Conversation, CallBody):
    """An `input` of one or more texts or lists of token ids, or one conversation in `messages`."""

    model: str
    input: str | _Tokens | list[str] | list[_Tokens] | None = None
    messages: list[Message] = Field([], min_length=1)
    add_generation_prompt: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    cache_salt: Salt = ""
    truncation_side: Literal["right"] = "right"

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        self.require_either("input", self.input is not None)
        if self.input == []:
            raise ValueError("input is empty")
        if len(self.inputs) > MOST_INPUTS:
            raise ValueError(f"a call may have {MOST_INPUTS} inputs, not {len(self.inputs)}")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens of 0 would leave no token")
        return self

    @property
    def inputs(self) -> list[Input]:
        given = self.input
        if given is None or isinstance(given, str):
            return [] if given is None else [given]
        return [given] if isinstance(given[0], int) else [*given]


class ClassifyBody(PoolingBody):
    """What to classify. Without `use_activation`, `probs` are the logits."""

    use_activation: bool = Field(
        True, validation_alias=AliasChoices("use_activation", "activation")
    )


class EmbeddingBody(PoolingBody):
    """What to embed. `prompt_name` names one of the prompts that sentence-transformers saved."""

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
