"""Puts the HTTP application together, and has the routes that describe the server itself."""

import functools
import json
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from redis import RedisError
from starlette.responses import Response

from lorafleet.cluster.common.errors import EXPECTED, ApiError, as_api_error, respond_with_error
from lorafleet.cluster.http.middleware.auth import (
    Authentication,
    admit_to_metrics,
    caller_of,
    fleet_of,
)
from lorafleet.cluster.http.middleware.redis_patience import RedisPatience
from lorafleet.cluster.http.middleware.take_turns import TakeTurns
from lorafleet.cluster.http.routes import (
    adapters,
    admin,
    agents,
    cluster,
    completions,
    console,
    pooling,
    tokenize,
    trainers,
    usage_audit,
    verify,
    versions,
    vllm_sglang,
)
from lorafleet.cluster.http.spec.openapi import build_document
from lorafleet.cluster.http.spec.operation import Operation, Routes
from lorafleet.cluster.http.spec.responses import Deployment, Health, Ready
from lorafleet.cluster.monitoring.cluster_view import ClusterView
from lorafleet.cluster.monitoring.exposition import exposition
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.adapter.file_names import IN_SUBFOLDERS, REPORTED, SHARD
from lorafleet.registry.uploads.adapter_files import NEEDED

routes = Routes("Operating")
# `versions` goes before `adapters`, whose names may hold anything and so would match its paths.
_MODULES = (
    *(completions, agents, pooling, versions, adapters, verify, usage_audit),
    *(vllm_sglang, trainers, tokenize, admin, cluster),
)
_GROUPS = *(module.routes for module in _MODULES), routes, console.routes


@routes.add("GET /health", "none", {200: Health})
async def health() -> dict[str, str]:
    """Tell that the router lives.

    For a liveness probe.
    """
    return {"status": "ok"}


@routes.add("GET /ready", "none", {200: Ready}, {503: "no_pipeline catalogue_unavailable"})
async def ready(request: Request) -> dict[str, int]:
    """Tell that it can serve.

    A whole pipeline answers, and the catalogue is in reach or still cached.
    """
    fleet = fleet_of(request)
    if not fleet.mirror.usable:
        await fleet.mirror.catch_up()
    if not fleet.maintainer.writes_lately:
        try:
            await fleet.maintainer.renew()
        except RedisError as error:
            message = f"The catalogue takes no writes. {as_api_error(error)}"
            raise ApiError(503, "catalogue_unavailable", message) from error
    if not fleet.pipelines.ready:
        raise ApiError(503, "no_pipeline", "No pipeline is running.")
    return {"pipelines": len(fleet.pipelines.ready)}


@routes.add("GET /metrics", "metrics", {200: "text/plain"})
async def metrics(request: Request) -> Response:
    """Give metrics to Prometheus.

    Any router speaks for the whole cluster.
    """
    admit_to_metrics(request)
    return Response(await exposition(fleet_of(request)), media_type=CONTENT_TYPE_LATEST)


@routes.add("GET /v1/deployment", "generate", {200: Deployment}, tag="Adapters")
async def describe_deployment(request: Request) -> dict[str, Any]:
    """Describe the deployment.

    The model, its stages, what an adapter may target, and whose key this is.
    """
    fleet, caller = fleet_of(request), caller_of(request)
    deployment, layers = fleet.deployment, fleet.deployment.spec.layers
    return {
        "model": fleet.settings.base_name,
        "family": deployment.spec.family,
        "dtype": deployment.dtype_name,
        "quantization": deployment.quantization,
        "kv_cache_dtype": fleet.settings.kv_cache_dtype,
        "stages": [
            {"stage": i, "first_layer": max(own.start, 0), "last_layer": min(own.stop, layers) - 1}
            for i, own in enumerate(deployment.stage_layers)
        ],
        "shards": fleet.settings.tensor_parallel_size,
        "pipelines": len(fleet.pipelines.ready),
        "max_model_len": fleet.pipelines.max_len,
        "max_loras": fleet.settings.slots,
        "lora_pool_bytes": fleet.pipelines.pools(),
        "max_lora_rank": deployment.max_rank,
        "saved_module_slots": deployment.saved_module_slots,
        "lora_extra_vocab_size": deployment.extra_vocab,
        "lora_strict_loading": deployment.strict,
        "lora_target_modules": deployment.targets,
        "modules": list(deployment.served),
        "adapter_files": NEEDED,
        "adapter_files_in_subfolders": [*IN_SUBFOLDERS],
        "adapter_file_patterns": {"shard": SHARD.pattern, "reported": REPORTED.pattern},
        "tenant": caller.tenant.name,
        "scope": caller.scope,
        "role": caller.role,
        "concurrent_requests": caller.tenant.quota.concurrent_requests,
        "has_chat_template": fleet.dialects.base.template is not None,
    }


@routes.add("GET /openapi.json", "none", {200: "application/json"}, tag="Pages")
def openapi() -> Response:  # not a coroutine, so that the slow first call runs in a thread
    """Get the OpenAPI document.

    It describes every route.
    """
    return Response(_encoded_document(), media_type="application/json")


@functools.cache
def _encoded_document() -> str:
    return json.dumps(document())


def document() -> dict[str, Any]:
    """Returns the OpenAPI document of the application."""
    return build_document(operations())


def operations() -> list[Operation]:
    """Returns the description of every route that the application serves."""
    return [operation for group in _GROUPS for operation in group.operations]


def create_app(fleet: FleetContext) -> FastAPI:
    """Returns the application that one router serves, with `fleet` in reach of every route."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.fleet, app.state.cluster_view = fleet, ClusterView(fleet)
    app.add_middleware(TakeTurns)
    app.add_middleware(Authentication, fleet=fleet)
    app.add_middleware(RedisPatience, mirror=fleet.mirror)
    for group in _GROUPS:
        app.include_router(group)
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, respond_with_error)
    return app
