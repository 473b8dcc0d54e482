"""The HTTP application, and the routes that describe the cluster itself."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from lorafleet.cluster.common.errors import EXPECTED, ApiError, respond_with_error
from lorafleet.cluster.http.middleware.auth import (
    Authentication,
    admit_to_metrics,
    caller_of,
    fleet_of,
)
from lorafleet.cluster.http.routes import (
    adapters,
    admin,
    completions,
    console,
    usage_audit,
    verify,
    vllm_sglang,
)
from lorafleet.cluster.http.spec import openapi
from lorafleet.cluster.monitoring.exposition import exposition
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.adapter.config import CONFIG
from lorafleet.registry.adapter.tensors import WEIGHTS
from lorafleet.registry.adapter.tokenizer_files import TEXT_FILES

routes = APIRouter()


@routes.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@routes.get("/ready")
async def ready(request: Request) -> dict[str, int]:
    fleet = fleet_of(request)
    if not fleet.mirror.usable:
        await fleet.mirror.catch_up()
    if not fleet.pipelines.ready:
        raise ApiError(503, "no_pipeline", "No pipeline is running.")
    return {"pipelines": len(fleet.pipelines.ready)}


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    admit_to_metrics(request)
    return Response(await exposition(fleet_of(request)), media_type=CONTENT_TYPE_LATEST)


@routes.get("/v1/deployment")
async def describe_deployment(request: Request) -> dict[str, Any]:
    fleet, caller = fleet_of(request), caller_of(request)
    deployment, layers = fleet.deployment, fleet.deployment.spec.layers
    return {
        "model": fleet.settings.base_name,
        "family": deployment.spec.family,
        "dtype": deployment.dtype_name,
        "stages": [
            {"stage": i, "first_layer": max(own.start, 0), "last_layer": min(own.stop, layers) - 1}
            for i, own in enumerate(deployment.stage_layers)
        ],
        "pipelines": len(fleet.pipelines.ready),
        "max_model_len": fleet.pipelines.max_len,
        "max_loras": fleet.settings.max_loras,
        "max_lora_rank": deployment.max_rank,
        "saved_module_slots": deployment.saved_module_slots,
        "lora_extra_vocab_size": deployment.extra_vocab,
        "lora_strict_loading": deployment.strict,
        "lora_target_modules": deployment.targets,
        "modules": list(deployment.served),
        "adapter_files": [CONFIG, *WEIGHTS, *TEXT_FILES],
        "tenant": caller.tenant.name,
        "scope": caller.scope,
    }


def create_app(fleet: FleetContext) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.fleet = fleet
    app.add_middleware(Authentication, fleet=fleet)
    for module in (
        completions,
        verify,
        adapters,
        usage_audit,
        admin,
        vllm_sglang,
        openapi,
        console,
    ):
        app.include_router(module.routes)
    app.include_router(routes)
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, respond_with_error)
    return app
