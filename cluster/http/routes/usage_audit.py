"""/v1/usage and /v1/audit: what a tenant has used, and what was changed in its name."""

from datetime import date
from typing import Any

import msgspec
from fastapi import APIRouter, Request
from pydantic import Field

from lorafleet.cluster.accounting.usage import COUNTS
from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.http.middleware.auth import caller_of, fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_query
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.storage.change_feed import audit_trail
from lorafleet.registry.storage.tenant_record import Tenant

routes = APIRouter()


class Period(Body):
    """Days in UTC. Both are included."""

    start: date = date.min
    end: date = date.max


class AuditQuery(Body):
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = Field(None, pattern=r"^[0-9]{1,18}-[0-9]{1,18}$")


@routes.get("/v1/usage")
async def usage(request: Request) -> dict[str, Any]:
    tenant_of(request, "manage")
    return await usage_of(fleet_of(request), caller_of(request).tenant, read_query(request, Period))


@routes.get("/v1/audit")
async def audit(request: Request) -> dict[str, Any]:
    tenant_of(request, "manage")
    return await trail_of(
        fleet_of(request), caller_of(request).tenant, read_query(request, AuditQuery)
    )


async def usage_of(fleet: FleetContext, tenant: Tenant, period: Period) -> dict[str, Any]:
    if period.start > period.end:
        raise ApiError(400, "invalid_request", "start is after end.", "start")
    rows = await fleet.ledger.rows(tenant.id, period.start, period.end)
    return {
        "tenant": tenant.name,
        **{count: sum(row[count] for row in rows) for count in COUNTS},
        "data": rows,
        "storage": await fleet.registry.catalogue.storage(tenant.id),
        "quota": msgspec.to_builtins(tenant.quota),
    }


async def trail_of(fleet: FleetContext, tenant: Tenant, trail: AuditQuery) -> dict[str, Any]:
    page = await audit_trail(
        fleet.registry.catalogue.redis, tenant.id, trail.after, trail.limit + 1
    )
    return {"data": page[: trail.limit], "has_more": len(page) > trail.limit}
