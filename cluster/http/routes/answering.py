"""The one path by which every generating route goes from its options to a reply."""

import dataclasses
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Any

from fastapi import Request
from starlette.responses import Response, StreamingResponse

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import pause
from lorafleet.cluster.http.middleware.auth import actor_of, fleet_of, session_of, tenant_of
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.wording.base import SSE, MakeWording
from lorafleet.cluster.params.generation import MOST_CHOICES, ChatBody, Options
from lorafleet.cluster.serving.chat import expectation, render
from lorafleet.cluster.serving.context import Target
from lorafleet.cluster.serving.generation import Generation, Piece, check_total
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.registry.storage.storage_quota import check_actor
from lorafleet.replicas.messages import Task

_CHOICES_WITH_IMAGES = 4  # the vision tower encodes the images again for each
_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions to generate",
    "classify": "/classify to classify",
    "embed": "/v1/embeddings to embed",
}
_STREAMING = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def is_one_prompt(given: Any) -> bool:
    """Tells a text or a list of token ids from a list of either."""
    return isinstance(given, str) or not given or isinstance(given[0], int)


def answer_prompts(
    request: Request,
    given: Any,
    options: Options,
    wording: MakeWording[Any],
    add_special_tokens: bool = True,
) -> Response:
    """Continues a text, a list of token ids, or each in a list of either."""
    texts = [given] if is_one_prompt(given) else given

    async def prompt_of(target: Target, text: str | list[int]) -> Prompt:
        if not isinstance(text, str):
            return Prompt(text)
        encoded = await target.dialect.encoded(text, add_special_tokens, options.echoes)
        return Prompt(encoded.ids, text=text if options.echoes else None, starts=encoded.starts)

    async def work(stack: ExitStack) -> Response:
        target = await _target(request, options, stack)
        if len(texts) * options.n > MOST_CHOICES:
            message = f"n times the prompts may be at most {MOST_CHOICES}."
            raise ApiError(400, "too_many_choices", message, "n")
        prompts, total = [], 0
        for text in texts:
            prompts.append(await prompt_of(target, text))
            check_total(total := total + len(prompts[-1].tokens))
            await pause()
        return await _answer(request, target, prompts, options, ExpectedOutput(), wording, stack)

    return CancelOnDisconnect(work)


def answer_chat(request: Request, body: ChatBody, wording: MakeWording[ChatBody]) -> Response:
    """Writes the assistant's next message."""

    async def work(stack: ExitStack) -> Response:
        target = await _target(request, body, stack, bool(body.image_urls))
        if body.image_urls and body.n > _CHOICES_WITH_IMAGES:
            message = f"With images, n may be at most {_CHOICES_WITH_IMAGES}."
            raise ApiError(400, "too_many_choices", message, "n")
        rendered = await render(fleet_of(request), target, body)
        expected = expectation(body, rendered)
        return await _answer(request, target, [rendered.prompt], body, expected, wording, stack)

    return CancelOnDisconnect(work)


async def target_of(
    request: Request, model: str, task: Task, session: str | None, stack: ExitStack
) -> Target:
    """Returns what serves a call, or raises a 400 if that was trained for another task.

    A pause comes first, so that a call which waits through a push gets the new version.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    if fleet.pauses.seconds_left(tenant):
        await fleet.enter(tenant)
        await fleet.pauses.wait(tenant)
        # It has not begun, and its key may have been revoked in those minutes.
        check_actor(fleet.mirror.known(tenant), tenant, actor_of(request))
    aborts = fleet.mirror.known(tenant).aborts
    target = await fleet.target(tenant, model, stack, session_of(request, session))
    if task.value not in target.tasks:
        who = f"{target.name}@{target.version}" if target.name else "The base model"
        routes = ", or ".join(_ROUTES[own] for own in target.tasks)
        raise ApiError(400, "wrong_task", f"{who} does not {task.value}. Call {routes}.", "model")
    return dataclasses.replace(target, aborts=aborts)


async def _target(
    request: Request, options: Options, stack: ExitStack, images: bool = False
) -> Target:
    """Returns a generation's target, whose dialect tokenizes no more text than the call can use."""
    fleet = fleet_of(request)
    model = options.chosen_model(*fleet.settings.base_names)
    target = await target_of(request, model, Task.GENERATE, options.session, stack)
    longest, kept = fleet.longest_request(), options.truncate_prompt_tokens
    if kept is None or kept > longest or images:
        dialect = target.dialect.within(longest)
    else:
        dialect = target.dialect.within(kept if kept > 0 else longest, truncates=True)
    return dataclasses.replace(target, dialect=dialect)


async def _answer(
    request: Request,
    target: Target,
    prompts: list[Prompt],
    options: Options,
    expected: ExpectedOutput,
    wording: MakeWording[Any],
    stack: ExitStack,
) -> Response:
    """Runs a generation, and returns its reply: whole, or as a stream that has its first piece."""
    fleet, arrived = fleet_of(request), request.scope.get("arrived") or time.monotonic()
    generation = await Generation.start(fleet, target, prompts, options, expected, arrived, stack)
    tokenizer = target.dialect.tokenizer
    reply = wording(options, tokenizer, expected, generation.prompts, target.fingerprint)
    if not options.stream:
        return await json_reply(await reply.whole(generation), headers=target.headers)
    rest = generation.pieces()
    first = await anext(rest)  # so that a failed load still gets its own status

    async def pieces() -> AsyncIterator[Piece]:
        yield first
        async for piece in rest:
            yield piece

    events = reply.events(generation, pieces())
    return StreamingResponse(events, headers=target.headers | _STREAMING, media_type=SSE)
