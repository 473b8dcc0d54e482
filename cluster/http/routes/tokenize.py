"""vLLM's routes /tokenize and /detokenize. An adapter's own tokens and template apply."""

from collections import Counter
from contextlib import ExitStack

from fastapi import Request
from pydantic import Field, model_validator
from starlette.responses import Response
from tokenizers import Tokenizer

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import BODIES, current_call, in_thread
from lorafleet.cluster.http.middleware.auth import fleet_of, session_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.middleware.json_reply import encoded_list, json_reply
from lorafleet.cluster.http.spec.error_codes import MODEL
from lorafleet.cluster.http.spec.openai_responses import Detokenized, Tokenized
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.params.conversation import Conversation, Message
from lorafleet.cluster.params.fields import CallBody, Token
from lorafleet.cluster.serving.chat import render
from lorafleet.cluster.serving.context import Target

routes = Routes("vLLM and SGLang")
TEXT_CHARACTERS = 1 << 24  # that /detokenize writes, as the vocabulary spells its tokens
_BLOCK = 4096


class TokenizeBody(Conversation, CallBody):
    """A `prompt` or `messages` to tokenize. Without `model`, the base's tokenizer is used."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], min_length=1)
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _one_input(self) -> "TokenizeBody":
        self.require_either("prompt", self.prompt is not None)
        return self


class DetokenizeBody(CallBody):
    """Token ids to turn into text. Without `model`, the base's tokenizer is used."""

    model: str | None = None
    tokens: list[Token]
    skip_special_tokens: bool = False


@routes.add("POST /tokenize", "generate", {200: Tokenized}, MODEL)
@takes(TokenizeBody, example={"prompt": "Hello!"})
async def tokenize(request: Request) -> Response:
    """Tokenize.

    A `prompt` or `messages`, with the model's own tokens and chat template.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    body = await read_json(request, TokenizeBody)

    async def work(stack: ExitStack) -> Response:
        model = fleet.settings.base_name if body.model is None else body.model
        target = await fleet.target(tenant, model, stack, session_of(request, body.session))
        if body.prompt is None:
            tokens = (await render(fleet, target, body)).prompt.tokens
        else:
            tokens = await target.dialect.encode(body.prompt, body.add_special_tokens)
        names = encoded_list(map(target.dialect.tokenizer.id_to_token, tokens))
        return await _reply(
            target,
            count=len(tokens),
            max_model_len=fleet.pipelines.max_len,
            tokens=tokens,
            token_strs=names if body.return_token_strs else None,
        )

    return CancelOnDisconnect(work)


@routes.add("POST /detokenize", "generate", {200: Detokenized}, MODEL)
@takes(DetokenizeBody, example={"tokens": [40, 41]})
async def detokenize(request: Request) -> Response:
    """Detokenize.

    Token ids, as text.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    body = await read_json(request, DetokenizeBody)

    async def work(stack: ExitStack) -> Response:
        model = fleet.settings.base_name if body.model is None else body.model
        target = await fleet.target(tenant, model, stack, session_of(request, body.session))
        dialect, quick = target.dialect, len(body.tokens) < 256
        size = await in_thread(_measure, dialect.tokenizer, dialect.vocab, body.tokens, quick=quick)
        current_call().hold(BODIES, size)
        decode = dialect.tokenizer.decode_batch  # unlike decode, it lets go of the GIL
        (text,) = await in_thread(
            decode, [body.tokens], body.skip_special_tokens, quick=size < 4096
        )
        return await _reply(target, prompt=text)

    return CancelOnDisconnect(work)


def _measure(tokenizer: Tokenizer, vocab: int, tokens: list[int]) -> int:
    """Returns about how long the tokens' text is, or refuses them before any is written."""
    counts: Counter[int] = Counter()
    for start in range(0, len(tokens), _BLOCK):  # a single call would keep the GIL throughout
        counts.update(tokens[start : start + _BLOCK])
        if (highest := max(tokens[start : start + _BLOCK])) >= vocab:
            message = f"tokens holds {highest}, and this model has {vocab} tokens."
            raise ApiError(400, "invalid_request", message, "tokens")
    size = sum(len(tokenizer.id_to_token(token) or "") * count for token, count in counts.items())
    if size > TEXT_CHARACTERS:
        message = f"The tokens stand for over {TEXT_CHARACTERS} characters. Send fewer at once."
        raise ApiError(413, "too_large", message, "tokens")
    return size


async def _reply(target: Target, **body: object) -> Response:
    return await json_reply(body, headers=target.headers)
