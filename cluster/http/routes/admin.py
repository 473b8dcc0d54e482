"""The routes under /admin/tenants, by which the operator manages tenants and their API keys."""

from typing import Annotated, Any

import msgspec
from fastapi import Depends, Path, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from lorafleet.cluster.http.middleware.auth import admit_admin, fleet_of
from lorafleet.cluster.http.middleware.body_reader import read_json, read_query
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.routes.adapters import Paging
from lorafleet.cluster.http.routes.usage_audit import AuditQuery, Period, trail_of, usage_of
from lorafleet.cluster.http.spec import responses
from lorafleet.cluster.http.spec.error_codes import NO_KEY, NO_TENANT
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.spec.responses import Change, Key, KeyWithSecret, Listing, Page, Usage
from lorafleet.cluster.params.fields import Body
from lorafleet.registry.management.tenant_admin import TenantAdmin, no_tenant
from lorafleet.registry.storage.tenant_record import TENANT_NAME, ApiKey, Quota, Scope, Tenant

_Name = Annotated[str, Path(alias="tenant")]
_Id = Annotated[str, Path(alias="key")]
_Generation = Annotated[
    int | None, Field(ge=1, description="Which tenant to have had this name; by default the last.")
]
_Stock = Annotated[int, Field(ge=0, lt=1 << 53, strict=True)]
_Rate = Annotated[int, Field(ge=1, lt=1 << 40, strict=True)]
_Weight = Annotated[float, Field(ge=0.001, le=1_000_000, strict=True)]


class QuotaBody(BaseModel):
    """A tenant's limits. Null means no limit."""

    model_config = ConfigDict(extra="forbid")

    adapters: _Stock | None = None
    bytes: _Stock | None = None
    concurrent_requests: _Rate | None = None
    tokens_per_minute: _Rate | None = None
    pinned: _Stock | None = None


class NewTenant(Body):
    """A tenant to make. `weight` sets how much it is served beside others when they compete."""

    name: str = Field(pattern=f"^{TENANT_NAME}$")
    weight: _Weight = 1.0
    quota: QuotaBody = QuotaBody()


class TenantPatch(BaseModel):
    """Changes to a tenant. Limits that `quota` does not name stay, and null lifts them all."""

    model_config = ConfigDict(extra="forbid")

    weight: _Weight | None = None
    quota: QuotaBody | None = QuotaBody()


class NewKey(Body):
    """An API key to make. `label` is a note of your own."""

    scope: Scope = "generate"
    label: str = Field("", max_length=200)


class PastPeriod(Period):
    """The query for the usage of a tenant, which may have been deleted."""

    generation: _Generation = None


class PastTrail(AuditQuery):
    """The query for the audit trail of a tenant, which may have been deleted."""

    generation: _Generation = None


async def _admitted(request: Request) -> None:
    admit_admin(request)
    await fleet_of(request).mirror.catch_up()  # a quick 503, while Redis is frozen


routes = Routes("Tenants", dependencies=[Depends(_admitted)])


@routes.add(
    "POST /admin/tenants", "admin", {201: responses.TenantWithSecret}, {409: "tenant_exists"}
)
@takes(NewTenant, example={"name": "acme"})
async def create_tenant(request: Request, response: Response) -> dict[str, Any]:
    """Make a tenant.

    Its first key has the scope `manage`.
    """
    tenants, body = _tenants(request), await read_json(request, NewTenant)
    tenant, secret = await tenants.create(body.name, body.weight, Quota(**body.quota.model_dump()))
    return await _shown(request, tenant) | _secret(response, secret)


@routes.add("GET /admin/tenants", "admin", {200: Page[responses.Tenant]})
@takes(query=Paging)
async def list_tenants(request: Request) -> dict[str, Any]:
    """List tenants.

    By name.
    """
    paging = read_query(request, Paging)
    page = await fleet_of(request).accounts.page(paging.after, paging.limit + 1)
    data = [await _shown(request, tenant) for tenant in page[: paging.limit]]
    return {"data": data, "has_more": len(page) > paging.limit}


@routes.add("GET /admin/tenants/{tenant}", "admin", {200: responses.Tenant}, NO_TENANT)
async def show_tenant(request: Request, name: _Name) -> dict[str, Any]:
    """Show a tenant.

    Its weight, quota, storage and keys.
    """
    return await _shown(request, await _tenants(request).get(name))


@routes.add("PATCH /admin/tenants/{tenant}", "admin", {200: responses.Tenant}, NO_TENANT)
@takes(TenantPatch, example={"quota": {"adapters": 100}})
async def change_tenant(request: Request, name: _Name) -> dict[str, Any]:
    """Change a tenant.

    Limits that `quota` does not name stay, and null lifts one.
    """
    tenants, body = _tenants(request), await read_json(request, TenantPatch)
    quota = body.quota.model_dump(exclude_unset=True) if body.quota else QuotaBody().model_dump()
    return await _shown(request, await tenants.amend(name, body.weight, quota))


@routes.add(
    "DELETE /admin/tenants/{tenant}", "admin", {204: None}, NO_TENANT | {409: "tenant_in_use"}
)
async def delete_tenant(request: Request, name: _Name) -> Response:
    """Delete a tenant.

    Its keys and adapters go too. The tenant `default` cannot be deleted.
    """
    await _tenants(request).delete(name)
    return Response(status_code=204)


@routes.add("GET /admin/tenants/{tenant}/keys", "admin", {200: Listing[Key]}, NO_TENANT)
async def list_keys(request: Request, name: _Name) -> dict[str, Any]:
    """List keys.

    Their ids and scopes. The keys themselves are not stored.
    """
    return {"data": [_shown_key(key) for key in (await _tenants(request).get(name)).keys]}


@routes.add(
    "POST /admin/tenants/{tenant}/keys",
    "admin",
    {201: KeyWithSecret},
    NO_TENANT | {409: "too_many_keys"},
)
@takes(NewKey)
async def add_key(request: Request, response: Response, name: _Name) -> dict[str, Any]:
    """Add a key.

    A `generate` key may generate, list, show and verify. A `manage` key may do all.
    """
    tenants, body = _tenants(request), await read_json(request, NewKey)
    key, secret = await tenants.add_key(name, body.scope, body.label)
    return _shown_key(key) | _secret(response, secret)


@routes.add("POST /admin/tenants/{tenant}/keys/{key}:rotate", "admin", {201: KeyWithSecret}, NO_KEY)
async def rotate_key(request: Request, response: Response, name: _Name, id: _Id) -> dict[str, Any]:
    """Rotate a key.

    Revokes it, and makes another of the same scope.
    """
    tenants, _ = _tenants(request), await read_json(request, Body)
    key, secret = await tenants.rotate_key(name, id)
    return _shown_key(key) | _secret(response, secret)


@routes.add("DELETE /admin/tenants/{tenant}/keys/{key}", "admin", {204: None}, NO_KEY)
async def revoke_key(request: Request, name: _Name, id: _Id) -> Response:
    """Revoke a key.

    New requests with it get 401.
    """
    await _tenants(request).revoke_key(name, id)
    return Response(status_code=204)


@routes.add("GET /admin/tenants/{tenant}/usage", "admin", {200: Usage}, NO_TENANT)
@takes(query=PastPeriod)
async def tenant_usage(request: Request, name: _Name) -> Response:
    """Show a tenant's usage.

    Of a deleted tenant too.
    """
    query = read_query(request, PastPeriod)
    tenant = await _past(request, name, query.generation)
    return await json_reply(await usage_of(fleet_of(request), tenant, query))


@routes.add("GET /admin/tenants/{tenant}/audit", "admin", {200: Page[Change]}, NO_TENANT)
@takes(query=PastTrail)
async def tenant_audit(request: Request, name: _Name) -> dict[str, Any]:
    """List a tenant's changes.

    Of a deleted tenant too.
    """
    query = read_query(request, PastTrail)
    return await trail_of(fleet_of(request), await _past(request, name, query.generation), query)


def _tenants(request: Request) -> TenantAdmin:
    """Returns the tenants' administration to a route that takes no query, and refuses a query."""
    read_query(request, Body)
    return fleet_of(request).accounts


async def _past(request: Request, name: str, generation: int | None) -> Tenant:
    """Returns the tenant of that name and generation, even a deleted one, which is still billed."""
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
    """Returns the field that shows a new API key, and forbids caches to keep the response."""
    response.headers["Cache-Control"] = "no-store"
    return {"api_key": secret}
