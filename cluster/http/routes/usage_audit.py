"""The routes /v1/usage and /v1/audit: what a tenant has used, and what changed in its name."""

from datetime import date
from typing import Any, Literal

import msgspec
from fastapi import Request
from pydantic import Field
from starlette.responses import Response

from lorafleet.cluster.accounting.usage import COUNTS
from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import in_thread
from lorafleet.cluster.http.middleware.auth import caller_of, fleet_of, tenant_of
from lorafleet.cluster.http.middleware.body_reader import read_query
from lorafleet.cluster.http.middleware.json_reply import json_reply
from lorafleet.cluster.http.spec.operation import Routes, takes
from lorafleet.cluster.http.spec.responses import Change, Page, Usage
from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.storage.change_feed import audit_trail
from lorafleet.registry.storage.tenant_record import Tenant

routes = Routes("Account")


class Period(Body):
    """The query for a range of days in UTC, with both ends included."""

    start: date = Field(date.min, description="The first day, in UTC.")
    end: date = Field(date.max, description="The last day, in UTC.")


class AuditQuery(Body):
    """The query for a page of the audit trail."""

    limit: int = Field(100, ge=1, le=1000, description="The most entries in a page.")
    after: str | None = Field(
        None, pattern=r"^[0-9]{1,18}-[0-9]{1,18}$", description="The last id of the page before."
    )
    order: Literal["asc", "desc"] = Field("asc", description="`desc` gives the newest first.")


@routes.add("GET /v1/usage", "manage", {200: Usage})
@takes(query=Period)
async def usage(request: Request) -> Response:
    """Show usage.

    Requests and tokens by day and version.
    """
    tenant_of(request, "manage")
    tenant, period = caller_of(request).tenant, read_query(request, Period)
    return await json_reply(await usage_of(fleet_of(request), tenant, period))


@routes.add("GET /v1/audit", "manage", {200: Page[Change]})
@takes(query=AuditQuery)
async def audit(request: Request) -> dict[str, Any]:
    """List changes.

    Who changed what, oldest first unless `order` says.
    """
    tenant_of(request, "manage")
    return await trail_of(
        fleet_of(request), caller_of(request).tenant, read_query(request, AuditQuery)
    )


async def usage_of(fleet: FleetContext, tenant: Tenant, period: Period) -> dict[str, Any]:
    """Returns the answer about a tenant's usage, for the tenant's own route and the admin's."""
    if period.start > period.end:
        raise ApiError(400, "invalid_request", "start is after end.", "start")
    rows = await fleet.ledger.rows(tenant.id, period.start, period.end)
    return {
        "tenant": tenant.name,
        **await in_thread(_totals, rows, quick=len(rows) < 1000),
        "data": rows,
        "storage": await fleet.registry.catalogue.storage(tenant.id),
        "quota": msgspec.to_builtins(tenant.quota),
    }


def _totals(rows: list[dict[str, Any]]) -> dict[str, int]:
    return {count: sum(row[count] for row in rows) for count in COUNTS}


async def trail_of(fleet: FleetContext, tenant: Tenant, trail: AuditQuery) -> dict[str, Any]:
    """Returns a page of a tenant's audit trail, for the tenant's own route and the admin's."""
    redis, newest_first = fleet.registry.catalogue.redis, trail.order == "desc"
    page = await audit_trail(redis, tenant.id, trail.after, trail.limit + 1, newest_first)
    return {"data": page[: trail.limit], "has_more": len(page) > trail.limit}
