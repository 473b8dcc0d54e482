"""vLLM's and SGLang's routes by which RL trainers generate tokens, pause, and size up a server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from fastapi import Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from lorafleet.cluster.dispatch.protocol import BEAT_SECONDS
from lorafleet.cluster.http.middleware.auth import actor_of, fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json, read_query
from lorafleet.cluster.http.middleware.cancel_on_disconnect import CancelOnDisconnect
from lorafleet.cluster.http.routes.answering import answer_prompts, is_one_prompt
from lorafleet.cluster.http.spec import other_responses as answers
from lorafleet.cluster.http.spec.error_codes import MODEL, RUNNING
from lorafleet.cluster.http.spec.openapi import own_version
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.wording.base import SSE
from lorafleet.cluster.http.wording.tokens import GenerateReply, SglangReply
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.params.tokens import GenerateBody, SglangBody
from lorafleet.cluster.serving.pauses import PAUSE_SECONDS
from lorafleet.registry.storage.change_feed import AuditedAction
from lorafleet.registry.storage.tenant_record import Pause, Tenant

routes = Routes("vLLM and SGLang")
VLLM_VERSION = "0.35.0"  # whose API these routes follow


class Pausing(Body):
    """How to pause, in the query or in the body."""

    mode: Literal["abort", "wait", "keep"] = Field(
        "abort", description="Running calls are cut short, are waited for, or answer after it."
    )
    wait_for_inflight_requests: bool = Field(False, description="The same as `mode=wait`.")
    clear_cache: bool = Field(True, description="Also reset the tenant's prefix cache.")


class Resetting(Body):
    """What vLLM's clients may add. A running call's cache is never stale, so neither matters."""

    reset_running_requests: bool = Field(False, description="It changes nothing.")
    reset_external: bool = Field(False, description="It changes nothing.")


class InfoQuery(Body):
    """The query for the server's settings."""

    config_format: Literal["json", "text"] = Field("json", description="Both give JSON.")


@routes.add(
    "POST /inference/v1/generate",
    "generate",
    {200: [answers.GeneratedTokens, SSE]},
    MODEL | RUNNING,
)
@takes(GenerateBody, example={"model": "support", "token_ids": [40, 41]})
async def generate_as_vllm(request: Request) -> Response:
    """Generate tokens, as in vLLM.

    With `logprobs` and any of `top_k`, `top_p` and `min_p`, a choice's `sampling_mask` has the
    tokens that each draw could have chosen.
    """
    fleet, _ = fleet_of(request), tenant_of(request)
    body = await read_json(request, GenerateBody)
    options = body.options(fleet.settings.base_name)
    return answer_prompts(request, body.token_ids, options, GenerateReply)


@routes.add(
    "POST /generate",
    "generate",
    {200: [answers.SglangAnswer, answers.SglangAnswers]},
    MODEL | RUNNING,
)
@takes(SglangBody, example={"lora_path": "support", "input_ids": [40, 41]})
async def generate_as_sglang(request: Request) -> Response:
    """Generate tokens, as in SGLang.

    `lora_path` is an adapter's name. Without it, the base answers.
    """
    fleet, _ = fleet_of(request), tenant_of(request)
    body = await read_json(request, SglangBody)
    given = body.input_ids if body.text is None else body.text
    wording = partial(SglangReply, body, not is_one_prompt(given))
    return answer_prompts(request, given, body.options(fleet.settings.base_name), wording)


@routes.add("POST /pause", "manage", {200: answers.PauseState})
@takes(Pausing, query=Pausing)
async def pause(request: Request) -> Response:
    """Pause the tenant.

    Its new calls wait until /resume, or for 10 minutes. No other tenant notices. A push needs no
    pause, since a call keeps the version that it began with.
    """
    fleet, tenant = fleet_of(request), tenant_of(request, "manage")
    asked = read_query(request, Pausing).model_dump(exclude_unset=True)
    query = (await read_json(request, Pausing)).model_copy(update=asked)
    mode = "wait" if query.wait_for_inflight_requests else query.mode

    def change(own: Tenant) -> None:
        own.pause = Pause(time.time() + PAUSE_SECONDS, keep=mode == "keep")
        own.aborts += mode == "abort"
        own.cache_epoch += query.clear_cache

    await _change(request, tenant, "pause", change)

    async def work(stack: ExitStack) -> Response:
        if mode == "wait":
            await asyncio.sleep(2 * BEAT_SECONDS)  # for news of the calls that had just begun
            while fleet.pipelines.is_busy(tenant) and fleet.pauses.seconds_left(tenant):
                await asyncio.sleep(BEAT_SECONDS)
        return JSONResponse({"status": "paused"})

    return CancelOnDisconnect(work)


@routes.add("POST /resume", "manage", {200: answers.PauseState})
async def resume(request: Request) -> dict[str, str]:
    """Resume the tenant.

    The calls that waited go on, with the versions that have traffic now.
    """
    tenant = tenant_of(request, "manage")
    await _change(request, tenant, "resume", lambda own: setattr(own, "pause", None))
    return {"status": "resumed"}


@routes.add("GET /is_paused", "generate", {200: answers.IsPaused})
async def is_paused(request: Request) -> dict[str, bool]:
    """Tell whether the tenant is paused.

    Other tenants' pauses do not show.
    """
    fleet, tenant = fleet_of(request), tenant_of(request)
    await fleet.mirror.catch_up()
    return {"is_paused": bool(fleet.pauses.seconds_left(tenant))}


@routes.add("POST /reset_prefix_cache", "manage", {200: answers.Success})
@takes(Resetting, query=Resetting)
async def reset_prefix_cache(request: Request) -> dict[str, bool]:
    """Reset the tenant's prefix cache.

    Its later calls reuse nothing from earlier ones. A push needs none: versions share no cache.
    """
    tenant = tenant_of(request, "manage")
    read_query(request, Resetting)
    await read_json(request, Resetting)

    def change(own: Tenant) -> None:
        own.cache_epoch += 1

    await _change(request, tenant, "reset_prefix_cache", change)
    return {"success": True}


async def _change(
    request: Request, tenant: str, action: str, change: Callable[[Tenant], None]
) -> None:
    fleet = fleet_of(request)
    await fleet.accounts.change_own(tenant, AuditedAction(actor_of(request), action), change)
    await fleet.mirror.catch_up()


@routes.add("GET /server_info", "generate", {200: answers.ServerInfo})
@takes(query=InfoQuery)
async def server_info(request: Request) -> dict[str, Any]:
    """Describe the server, as in vLLM.

    `data_parallel_size` is always 1, since one load reaches every pipeline.
    """
    fleet, _ = fleet_of(request), tenant_of(request)
    read_query(request, InfoQuery)
    settings, deployment = fleet.settings, fleet.deployment
    model = {
        "model": settings.base_name,
        "dtype": f"torch.{deployment.dtype_name}",
        "quantization": deployment.quantization,
        "max_model_len": fleet.pipelines.max_len,
        "logprobs_mode": settings.logprobs_mode,
        "return_sampling_mask": True,
    }
    parallel = {"data_parallel_size": 1, "pipeline_parallel_size": deployment.stages}
    return {
        "vllm_config": {
            "model_config": model,
            "lora_config": {"max_lora_rank": deployment.max_rank, "max_loras": settings.slots},
            "parallel_config": parallel | {"tensor_parallel_size": settings.tensor_parallel_size},
        }
    }


@routes.add("GET /version", "generate", {200: answers.Versions})
async def version(request: Request) -> dict[str, str]:
    """Tell the versions.

    Trainers compare `version` with vLLM's numbers, so it is that of the API which is followed.
    """
    tenant_of(request)
    return {"version": VLLM_VERSION, "lorafleet": own_version()}


@routes.add("GET /get_world_size", "generate", {200: answers.WorldSize})
async def world_size(request: Request) -> dict[str, int]:
    """Count a pipeline's processes.

    As in vLLM.
    """
    tenant_of(request)
    fleet = fleet_of(request)
    return {"world_size": fleet.deployment.stages * fleet.settings.tensor_parallel_size}
