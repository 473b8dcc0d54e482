"""OpenAI's routes: /v1/completions, /v1/chat/completions and /v1/models."""

from contextlib import suppress
from typing import Any

from fastapi import Request
from redis import RedisError
from starlette.responses import Response

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import pause
from lorafleet.cluster.http.middleware.auth import fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.routes.answering import answer_chat, answer_prompts
from lorafleet.cluster.http.spec import openai_responses as openai
from lorafleet.cluster.http.spec.error_codes import MODEL, NO_MODEL, RUNNING
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.wording.base import SSE
from lorafleet.cluster.http.wording.completions import ChatReply, CompletionReply
from lorafleet.cluster.params.generation import ChatBody, CompletionBody
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.management.barred import served_names, standings

routes = Routes("Generating")


@routes.add("POST /v1/completions", "generate", {200: [openai.Completion, SSE]}, MODEL | RUNNING)
@takes(CompletionBody, example={"model": "support", "prompt": "Once upon a time", "max_tokens": 16})
async def complete(request: Request) -> Response:
    """Continue a text.

    Takes text or token ids. `echo` with `logprobs` scores the prompt. Streams and the answer's
    headers are as for a chat.
    """
    tenant_of(request)
    body = await read_json(request, CompletionBody)
    return answer_prompts(request, body.prompt, body, CompletionReply, body.add_special_tokens)


@routes.add(
    "POST /v1/chat/completions", "generate", {200: [openai.ChatCompletion, SSE]}, MODEL | RUNNING
)
@takes(ChatBody, example={"model": "support", "messages": [{"role": "user", "content": "Hello!"}]})
async def chat(request: Request) -> Response:
    """Answer a chat.

    As OpenAI's, with vLLM's further parameters. With `stream`, the answer is server-sent events
    that end with `[DONE]`; a failure after the first token is an event that holds `error`. An
    adapter's answer has the header `X-Lorafleet-Adapter: NAME@VERSION`, and a partial one's
    `X-Lorafleet-Coverage: partial`.
    """
    tenant_of(request)
    return answer_chat(request, await read_json(request, ChatBody), ChatReply)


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
