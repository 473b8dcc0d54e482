"""/admin/tenants: the operator's tenants, and their keys."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from lorafleet.cluster.http.middleware.auth import admit_admin, fleet_of
from lorafleet.cluster.http.middleware.body_reader import read_json, read_query
from lorafleet.cluster.http.routes.adapters import Paging
from lorafleet.cluster.http.routes.usage_audit import AuditQuery, Period, trail_of, usage_of
from lorafleet.cluster.params.fields import Body
from lorafleet.registry.management.tenant_admin import TenantAdmin, no_tenant
from lorafleet.registry.storage.tenant_record import TENANT_NAME, ApiKey, Quota, Scope, Tenant

_Stock = Annotated[int, Field(ge=0, lt=1 << 53, strict=True)]
_Rate = Annotated[int, Field(ge=1, lt=1 << 40, strict=True)]
_Weight = Annotated[float, Field(ge=0.001, le=1_000_000, strict=True)]


class QuotaBody(BaseModel):
    """Null is no limit."""

    model_config = ConfigDict(extra="forbid")

    adapters: _Stock | None = None
    bytes: _Stock | None = None
    concurrent_requests: _Rate | None = None
    tokens_per_minute: _Rate | None = None
    pinned: _Stock | None = None


class NewTenant(Body):
    name: str = Field(pattern=f"^{TENANT_NAME}$")
    weight: _Weight = 1.0
    quota: QuotaBody = QuotaBody()


class TenantPatch(BaseModel):
    """The limits that `quota` does not name stay. Null in its place lifts them all."""

    model_config = ConfigDict(extra="forbid")

    weight: _Weight | None = None
    quota: QuotaBody | None = QuotaBody()


class NewKey(Body):
    scope: Scope = "generate"
    label: str = Field("", max_length=200)


class PastPeriod(Period):
    generation: int | None = Field(None, ge=1)


class PastTrail(AuditQuery):
    generation: int | None = Field(None, ge=1)


async def _admitted(request: Request) -> None:
    admit_admin(request)
    await fleet_of(request).mirror.catch_up()  # a quick 503, while Redis is frozen


routes = APIRouter(prefix="/admin/tenants", dependencies=[Depends(_admitted)])


@routes.post("", status_code=201)
async def create_tenant(request: Request, response: Response) -> dict[str, Any]:
    accounts, body = _accounts(request), await read_json(request, NewTenant)
    tenant, secret = await accounts.create(body.name, body.weight, Quota(**body.quota.model_dump()))
    return await _shown(request, tenant) | _secret(response, secret)


@routes.get("")
async def list_tenants(request: Request) -> dict[str, Any]:
    paging = read_query(request, Paging)
    page = await fleet_of(request).accounts.page(paging.after, paging.limit + 1)
    data = [await _shown(request, tenant) for tenant in page[: paging.limit]]
    return {"data": data, "has_more": len(page) > paging.limit}


@routes.get("/{name}")
async def show_tenant(request: Request, name: str) -> dict[str, Any]:
    return await _shown(request, await _accounts(request).get(name))


@routes.patch("/{name}")
async def change_tenant(request: Request, name: str) -> dict[str, Any]:
    accounts, body = _accounts(request), await read_json(request, TenantPatch)
    quota = body.quota.model_dump(exclude_unset=True) if body.quota else QuotaBody().model_dump()
    return await _shown(request, await accounts.amend(name, body.weight, quota))


@routes.delete("/{name}")
async def delete_tenant(request: Request, name: str) -> Response:
    await _accounts(request).delete(name)
    return Response(status_code=204)


@routes.get("/{name}/keys")
async def list_keys(request: Request, name: str) -> dict[str, Any]:
    return {"data": [_shown_key(key) for key in (await _accounts(request).get(name)).keys]}


@routes.post("/{name}/keys", status_code=201)
async def add_key(request: Request, response: Response, name: str) -> dict[str, Any]:
    accounts, body = _accounts(request), await read_json(request, NewKey)
    key, secret = await accounts.add_key(name, body.scope, body.label)
    return _shown_key(key) | _secret(response, secret)


@routes.post("/{name}/keys/{id}:rotate", status_code=201)
async def rotate_key(request: Request, response: Response, name: str, id: str) -> dict[str, Any]:
    accounts, _ = _accounts(request), await read_json(request, Body)
    key, secret = await accounts.rotate_key(name, id)
    return _shown_key(key) | _secret(response, secret)


@routes.delete("/{name}/keys/{id}")
async def revoke_key(request: Request, name: str, id: str) -> Response:
    await _accounts(request).revoke_key(name, id)
    return Response(status_code=204)


@routes.get("/{name}/usage")
async def tenant_usage(request: Request, name: str) -> dict[str, Any]:
    query = read_query(request, PastPeriod)
    return await usage_of(fleet_of(request), await _past(request, name, query.generation), query)


@routes.get("/{name}/audit")
async def tenant_audit(request: Request, name: str) -> dict[str, Any]:
    query = read_query(request, PastTrail)
    return await trail_of(fleet_of(request), await _past(request, name, query.generation), query)


def _accounts(request: Request) -> TenantAdmin:
    """For the routes that take no query."""
    read_query(request, Body)
    return fleet_of(request).accounts


async def _past(request: Request, name: str, generation: int | None) -> Tenant:
    """A deleted tenant can still be billed, even after another has taken its name."""
    tenant = await fleet_of(request).accounts.get(name, deleted_too=True)
    if generation is None or generation == tenant.generation:
        return tenant
    if generation > tenant.generation:
        raise no_tenant(f"{name} of generation {generation}")
    return Tenant(name, generation=generation)


async def _shown(request: Request, tenant: Tenant) -> dict[str, Any]:
    return {
        "name": tenant.name,
        "created": tenant.created,
        "generation": tenant.generation,
        "weight": tenant.weight,
        "quota": msgspec.to_builtins(tenant.quota),
        "keys": [_shown_key(key) for key in tenant.keys],
        "storage": await fleet_of(request).registry.catalogue.storage(tenant.id),
    }


def _shown_key(key: ApiKey) -> dict[str, Any]:
    return {"id": key.id, "scope": key.scope, "label": key.label, "created": key.created}


def _secret(response: Response, secret: str) -> dict[str, str]:
    response.headers["Cache-Control"] = "no-store"
    return {"api_key": secret}
