"""The routes by which vLLM's and SGLang's clients load and unload an adapter."""

import json
from collections.abc import Awaitable, Callable

from fastapi import Request
from starlette.responses import PlainTextResponse, Response

from lorafleet.cluster.common.errors import EXPECTED, ApiError, as_api_error
from lorafleet.cluster.http.middleware.auth import actor_of, fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_json
from lorafleet.cluster.http.routes.adapters import SourceText, check_name, source_for
from lorafleet.cluster.http.spec.error_codes import LOADING, NO_ADAPTER, STORING
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.spec.responses import SglangResult
from lorafleet.cluster.params.fields import Body
from lorafleet.registry.errors import Denied, Refusal
from lorafleet.registry.management.barred import served_names
from lorafleet.registry.management.intake import refused_plan
from lorafleet.registry.planning.report import report
from lorafleet.registry.storage.record import is_name
from lorafleet.registry.storage.record_patch import RecordPatch, no_adapter

routes = Routes("vLLM and SGLang")

_UNLOAD = {"lora_name": "support"}
_LOAD = _UNLOAD | {"lora_path": "/adapters/support"}
_TEXT, _SGLANG = {200: "text/plain"}, {200: SglangResult, 400: SglangResult}


class VllmLoad(Body):
    """An adapter to load, in vLLM's words. `load_inplace` lets it replace other content."""

    lora_name: SourceText
    lora_path: SourceText
    load_inplace: bool = False


class SglangLoad(Body):
    """An adapter to load, in SGLang's words."""

    lora_name: SourceText
    lora_path: SourceText
    pinned: bool | None = None


class Unload(Body):
    """The adapter to stop serving."""

    lora_name: SourceText


class VllmUnload(Unload):
    """The adapter to stop serving. As in vLLM, `lora_int_id` is accepted and the name decides."""

    lora_int_id: int | None = None


@routes.add("POST /v1/load_lora_adapter", "manage", _TEXT, LOADING)
@takes(VllmLoad, example=_LOAD)
async def load_as_vllm(request: Request) -> Response:
    """Load, as in vLLM.

    Registers `lora_path` and gives it all traffic. Other content under a served name needs
    `load_inplace`.
    """
    tenant = tenant_of(request, "manage")
    body = await read_json(request, VllmLoad)
    name = body.lora_name
    try:
        headers = await _load(request, tenant, name, body.lora_path, body.load_inplace, None)
    except Denied as denied:
        if denied.code != "name_in_use":
            raise
        message = f"{denied} To replace that, set load_inplace."
        raise ApiError(400, denied.code, message, "lora_name") from None
    return _loaded(body, headers)


@routes.add("POST /skyrl/v1/load_lora_adapter", "manage", _TEXT, LOADING)
@takes(VllmLoad, example=_LOAD)
async def load_as_skyrl(request: Request) -> Response:
    """Load, as SkyRL does.

    Registers `lora_path` and gives it all traffic, whatever the name served before.
    """
    tenant = tenant_of(request, "manage")
    body = await read_json(request, VllmLoad)
    return _loaded(body, await _load(request, tenant, body.lora_name, body.lora_path, True, None))


def _loaded(body: VllmLoad, headers: dict[str, str]) -> Response:
    text = f"Success: LoRA adapter '{body.lora_name}' added successfully."
    return PlainTextResponse(text, headers=headers)


@routes.add("POST /v1/unload_lora_adapter", "manage", _TEXT, NO_ADAPTER)
@takes(VllmUnload, example=_UNLOAD)
async def unload_as_vllm(request: Request) -> Response:
    """Unload, as in vLLM.

    The name then has no traffic. Its versions stay stored, unless under --delete-on-unload.
    """
    tenant = tenant_of(request, "manage")
    body = await read_json(request, VllmUnload)
    await _unload(request, tenant, body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


@routes.add("POST /load_lora_adapter", "manage", _SGLANG | {403: SglangResult}, STORING)
@takes(SglangLoad, example=_LOAD)
async def load_as_sglang(request: Request) -> Response:
    """Load, as in SGLang.

    Registers `lora_path` and gives it all traffic. A refusal, or other content under a served name,
    is a 400 with `success` false.
    """
    tenant = tenant_of(request, "manage")

    async def work() -> dict[str, str]:
        body = await read_json(request, SglangLoad)
        return await _load(request, tenant, body.lora_name, body.lora_path, False, body.pinned)

    return await _as_sglang(request, tenant, work)


@routes.add("POST /unload_lora_adapter", "manage", _SGLANG)
@takes(Unload, example=_UNLOAD)
async def unload_as_sglang(request: Request) -> Response:
    """Unload, as in SGLang.

    The name then has no traffic. Its versions stay stored, unless under --delete-on-unload.
    """
    tenant = tenant_of(request, "manage")

    async def work() -> None:
        await _unload(request, tenant, (await read_json(request, Unload)).lora_name)

    return await _as_sglang(request, tenant, work)


async def _load(
    request: Request, tenant: str, name: str, source: str, replace: bool, pinned: bool | None
) -> dict[str, str]:
    """Registers a source and gives it all traffic.

    Returns headers that say what is now served, since these routes' answers have no room for it.
    """
    fleet = fleet_of(request)
    registry = fleet.registry
    check_name(fleet, name)
    await fleet.mirror.catch_up()
    async with registry.workspace(tenant) as space:
        try:
            plan = await registry.inspect(source_for(fleet, tenant, source), space, True, tenant)
        except Refusal as refusal:
            plan = refused_plan(refusal)
        outcome = await registry.register(
            *(tenant, name, plan, space),
            activate=True,
            actor=actor_of(request),
            replace=replace,
            pinned=pinned,
        )
    if verdict := outcome.refusal:
        body = report(outcome.plan, fleet.deployment, name)
        raise ApiError(400, verdict.code, verdict.message, "lora_path", body)
    coverage = {"X-Lorafleet-Coverage": "partial"} if plan.lost else {}
    return {"X-Lorafleet-Adapter": f"{name}@{outcome.version}"} | coverage


async def _unload(request: Request, tenant: str, name: str) -> None:
    if not is_name(name):
        raise no_adapter(name)
    fleet = fleet_of(request)
    await fleet.mirror.catch_up()
    if fleet.settings.delete_on_unload:
        await fleet.registry.forget(tenant, name, actor_of(request))
    else:
        await fleet.registry.amend(tenant, name, RecordPatch(traffic={}), actor_of(request))


async def _as_sglang(
    request: Request, tenant: str, work: Callable[[], Awaitable[dict[str, str] | None]]
) -> Response:
    """Runs `work`, and answers as SGLang does: success or the error, and every served adapter."""
    status, message, headers = 200, "", None
    try:
        headers = await work()
    except EXPECTED as error:
        found = as_api_error(error)
        if found.status >= 500:
            raise
        status = 403 if found.status == 403 else 400  # a forbidden source or a quota, as elsewhere
        message = f"{found.code}: {found}"
    served = served_names(fleet_of(request).registry, tenant)
    loaded = {name: f"{name}@{number}" async for name, number, _ in served}
    body = {"success": status == 200, "error_message": message, "loaded_adapters": loaded}
    return Response(json.dumps(body), status, headers, "application/json")
