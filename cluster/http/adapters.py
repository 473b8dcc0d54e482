"""/v1/adapters: register, list, show and delete."""

import errno
import json
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from lorafleet.cluster.fleet import Fleet
from lorafleet.cluster.http.access import fleet_of, tenant_of
from lorafleet.cluster.http.bodies import read_json, read_query, receive_parts
from lorafleet.cluster.http.errors import ApiError
from lorafleet.cluster.http.schemas import Body
from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.intake import refused_plan
from lorafleet.registry.record import NAME_RULE, Record, is_name
from lorafleet.registry.report import report
from lorafleet.registry.scratch import Scratch
from lorafleet.registry.sources import Parts, Source, resolve
from lorafleet.registry.store import adapter_key

routes = APIRouter()
NOT_FOUND = "adapter_not_found"


class Registration(Body):
    dry_run: bool = False
    strict: bool = False
    activate: bool | None = None


class SourceBody(Body):
    source: str


class Paging(Body):
    limit: int = Field(100, ge=1, le=1000)
    after: str = ""


@routes.put("/v1/adapters/{name:path}")
async def register(request: Request, name: str) -> Response:
    fleet, tenant = fleet_of(request), tenant_of(request)
    if not is_name(name):
        raise ApiError(
            400, "invalid_name", f"{brief(name)} is no adapter name. {NAME_RULE}", "name"
        )
    if name == fleet.settings.base_name:
        raise ApiError(400, "invalid_name", f"{name} is the base model's name.", "name")
    query, registry = read_query(request, Registration), fleet.registry
    async with registry.workspace() as space:
        try:
            source = await _receive(request, fleet, tenant, space)
            plan = await registry.inspect(source, space, pack=not query.dry_run)
        except Refusal as refusal:
            plan = refused_plan(refusal)
        outcome = await registry.register(
            tenant, name, plan, space, query.strict, query.activate, query.dry_run
        )
    body = report(outcome.plan, fleet.deployment, name, outcome.version, outcome.active)
    if verdict := outcome.refusal:
        raise ApiError(verdict.status, verdict.code, verdict.message, report=body)
    return Response(
        json.dumps(body), 201 if outcome.created else 200, media_type="application/json"
    )


async def _receive(request: Request, fleet: Fleet, tenant: str, space: Scratch) -> Source | Parts:
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        try:
            return await receive_parts(request, space)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Refusal("no_space", "The server's disk is full. Try again later.") from error
            raise
    settings, source = fleet.settings, (await read_json(request, SourceBody)).source
    roots = [root.replace("{tenant}", tenant) for root in settings.adapter_root]
    return resolve(source, roots if settings.has_key else None)


@routes.get("/v1/adapters")
async def list_adapters(request: Request) -> dict[str, Any]:
    fleet, tenant = fleet_of(request), tenant_of(request)
    paging = read_query(request, Paging)
    page = await fleet.registry.catalogue.page(tenant, paging.after, paging.limit + 1)
    data = [
        _entry(name, record)
        for name, record in list(page.items())[: paging.limit]
        if record.versions
    ]
    return {"data": data, "has_more": len(page) > paging.limit}


def _entry(name: str, record: Record) -> dict[str, Any]:
    number = record.current or max(record.versions)
    return {
        "name": name,
        "version": number,
        "digest": record.versions[number].digest,
        "active": record.current is not None,
        "versions": [
            {"version": n, "digest": v.digest, "created": v.created, "bytes": v.upload_bytes}
            for n, v in record.versions.items()
        ],
        "traffic": record.traffic,
        "pinned": False,
    }


@routes.get("/v1/adapters/{reference:path}")
async def show(request: Request, reference: str) -> Response:
    fleet, tenant = fleet_of(request), tenant_of(request)
    name, record, number = await fleet.find(tenant, reference, NOT_FOUND)
    number = number or record.current or max(record.versions)
    key = adapter_key(tenant, record.versions[number].digest)
    plan, _ = await fleet.registry.plan(key)
    objection = fleet.registry.objection(plan, record.versions[number])
    body = _entry(name, record) | report(
        plan, fleet.deployment, name, number, number in record.traffic and not objection
    )
    body["refused"] = objection and {"code": objection.code, "message": objection.message}
    body["resident"] = [
        {"pipeline": pipeline.id, "where": "slot" if key in pipeline.residency.slots else "host"}
        for pipeline in fleet.pipelines.ready
        if key in pipeline.residency.slots or key in pipeline.residency.host
    ]
    return Response(json.dumps(body), media_type="application/json")


@routes.delete("/v1/adapters/{reference:path}")
async def delete(request: Request, reference: str) -> Response:
    fleet, tenant = fleet_of(request), tenant_of(request)
    read_query(request, Body)  # `?version=2` must not delete every version
    name, _, number = await fleet.find(tenant, reference, NOT_FOUND)

    async def remove(record: Record) -> None:
        if number in record.traffic:
            message = f"{name}@{number} has traffic. Activate another version, or delete {name}."
            raise ApiError(409, "version_in_use", message)
        for doomed in [n for n in record.versions if number in (None, n)]:
            record.remove(doomed)

    await fleet.registry.catalogue.update(tenant, name, remove)
    return Response(status_code=204)
