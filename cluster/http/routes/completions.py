"""OpenAI's routes: /v1/completions, /v1/chat/completions and /v1/models."""

import dataclasses
import json
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from typing import Any

from fastapi import Request
from redis import RedisError
from starlette.responses import Response, StreamingResponse

from lorafleet.cluster.common.errors import ApiError, as_api_error
from lorafleet.cluster.common.turns import pause
from lorafleet.cluster.http.middleware.auth import fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.routes.replies import ChatReply, CompletionReply, Reply
from lorafleet.cluster.http.spec import openai_responses as openai
from lorafleet.cluster.http.spec.error_codes import MODEL, NO_MODEL, RUNNING
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.params.generation import MOST_CHOICES, ChatBody, CompletionBody, Options
from lorafleet.cluster.serving.chat import expectation, render
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.serving.generation import Generation, Piece, check_total
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.registry.management.barred import served_names, standings

routes = Routes("Generating")
_SSE = "text/event-stream"
_CHOICES_WITH_IMAGES = 4  # the vision tower encodes the images again for each


@routes.add("POST /v1/completions", "generate", {200: [openai.Completion, _SSE]}, MODEL | RUNNING)
@takes(CompletionBody, example={"model": "support", "prompt": "Once upon a time", "max_tokens": 16})
async def complete(request: Request) -> Response:
    """Continue a text.

    Takes text or token ids. `echo` with `logprobs` scores the prompt. Streams and the answer's
    headers are as for a chat.
    """
    fleet, tenant, arrived = fleet_of(request), tenant_of(request), time.monotonic()
    body = await read_json(request, CompletionBody)
    given: Any = body.prompt
    if isinstance(given, str) or not given or isinstance(given[0], int):
        given = [given]

    async def work(stack: ExitStack) -> Response:
        target = await _target(fleet, tenant, body, stack)
        if len(given) * body.n > MOST_CHOICES:
            message = f"n times the prompts may be at most {MOST_CHOICES}."
            raise ApiError(400, "too_many_choices", message, "n")
        prompts, total = [], 0
        for each in given:
            prompts.append(await _prompt(target, each, body))
            check_total(total := total + len(prompts[-1].tokens))
            await pause()
        return await _answer(fleet, target, prompts, body, ExpectedOutput(), arrived, stack)

    return CancelOnDisconnect(work)


@routes.add(
    "POST /v1/chat/completions", "generate", {200: [openai.ChatCompletion, _SSE]}, MODEL | RUNNING
)
@takes(ChatBody, example={"model": "support", "messages": [{"role": "user", "content": "Hello!"}]})
async def chat(request: Request) -> Response:
    """Answer a chat.

    As OpenAI's, with vLLM's further parameters. With `stream`, the answer is server-sent events
    that end with `[DONE]`; a failure after the first token is an event that holds `error`. An
    adapter's answer has the header `X-Lorafleet-Adapter: NAME@VERSION`, and a partial one's
    `X-Lorafleet-Coverage: partial`.
    """
    fleet, tenant, arrived = fleet_of(request), tenant_of(request), time.monotonic()
    body = await read_json(request, ChatBody)

    async def work(stack: ExitStack) -> Response:
        target = await _target(fleet, tenant, body, stack, bool(body.image_urls))
        if body.image_urls and body.n > _CHOICES_WITH_IMAGES:
            message = f"With images, n may be at most {_CHOICES_WITH_IMAGES}."
            raise ApiError(400, "too_many_choices", message, "n")
        rendered = await render(fleet, target, body)
        expected = expectation(body, rendered)
        return await _answer(fleet, target, [rendered.prompt], body, expected, arrived, stack)

    return CancelOnDisconnect(work)


async def _target(
    fleet: FleetContext, tenant: str, options: Options, stack: ExitStack, images: bool = False
) -> Target:
    """Returns the call's target, whose dialect tokenizes no more text than the call can use."""
    target = await fleet.target(tenant, options.chosen_model(*fleet.settings.base_names), stack)
    longest, kept = fleet.longest_request(), options.truncate_prompt_tokens
    if kept is None or kept > longest or images:
        dialect = target.dialect.within(longest)
    else:
        dialect = target.dialect.within(kept if kept > 0 else longest, truncates=True)
    return dataclasses.replace(target, dialect=dialect)


async def _prompt(target: Target, given: str | list[int], body: CompletionBody) -> Prompt:
    if not isinstance(given, str):
        return Prompt(given)
    encoded = await target.dialect.encoded(given, body.add_special_tokens, body.echo)
    return Prompt(encoded.ids, text=given if body.echo else None, starts=encoded.starts)


async def _answer(
    fleet: FleetContext,
    target: Target,
    prompts: list[Prompt],
    options: Options,
    expected: ExpectedOutput,
    arrived: float,
    stack: ExitStack,
) -> Response:
    """Runs a generation, and returns its reply: whole, or as a stream that has its first piece."""
    generation = await Generation.start(fleet, target, prompts, options, expected, arrived, stack)
    kind = ChatReply if isinstance(options, ChatBody) else CompletionReply
    reply = kind(options, target.dialect.tokenizer, expected, generation.prompts)
    if options.stream:
        pieces = generation.pieces()
        first = await anext(pieces)  # so that a failed load still gets its own status
        events = _events(generation, first, pieces, reply, options)
        headers = target.headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type=_SSE)
    return await json_reply(await reply.whole(generation), headers=target.headers)


async def _events(
    generation: Generation, first: Piece, rest: AsyncIterator[Piece], reply: Reply, options: Options
) -> AsyncIterator[bytes]:
    """Yields a generation as server-sent events, ending with `[DONE]` even after a failure."""

    def event(body: object) -> bytes:  # ASCII, since some clients also end a line at U+2028
        return f"data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()

    wanted = options.stream_options
    try:
        if isinstance(options, ChatBody) and options.n > 1:
            for index in range(options.n):  # the `openai` package needs them to begin in order
                yield event(reply.body([Piece(index)], None))
                await pause()
        piece: Piece | None = first
        while piece:
            yield event(
                reply.body([piece], generation.usage() if wanted.continuous_usage_stats else None)
            )
            piece = await anext(rest, None)
        if wanted.include_usage:
            yield event(reply.body([], generation.usage()))
    except Exception as error:  # noqa: BLE001 (the status is sent, so it becomes an event)
        yield event(as_api_error(error).body)
    yield b"data: [DONE]\n\n"


@routes.add("GET /v1/models", "generate", {200: openai.Models})
async def list_models(request: Request) -> Response:
    """List models.

    The base, and each of the tenant's adapters that has traffic and is not barred by today's flags.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    cards = [_card(fleet, name, 0) for name in fleet.settings.base_names]
    async for name, number, record in served_names(fleet.registry, tenant):
        cards.append(_card(fleet, name, record.versions[number].created))
        await pause()
    return await json_reply({"object": "list", "data": cards})


@routes.add("GET /v1/models/{model:path}", "generate", {200: openai.ModelCard}, NO_MODEL)
async def show_model(request: Request, model: str) -> dict[str, Any]:
    """Show a model.

    The card of the base or of an adapter.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    if model in fleet.settings.base_names:
        return _card(fleet, model, 0)
    reference = fleet.settings.without_base(model)
    name, record, number = await fleet.find(tenant, reference, "model_not_found")
    if not (number := number or record.current):
        raise ApiError(404, "model_not_found", f"No version of {reference} is active.")
    with suppress(RedisError):  # in an outage, the mirror's copy still gives the card
        (standing,) = await standings(fleet.registry, tenant, {name: record}, [(name, number)])
        if objection := standing.objection:
            raise ApiError(404, "model_not_found", f"{name}@{number} is not served. {objection}")
    return _card(fleet, model, record.versions[number].created)


def _card(fleet: FleetContext, name: str, created: int) -> dict[str, Any]:
    base = fleet.settings.base_name
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "lorafleet",
        "root": name,
        "parent": None if name in fleet.settings.base_names else base,
        "max_model_len": fleet.pipelines.max_len,
    }
