"""Works out from its API key who is calling, and whether they may."""

import hmac
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from redis import RedisError
from starlette import types
from starlette.datastructures import Headers
from starlette.requests import Request

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.logs import note
from lorafleet.cluster.config.settings import Settings, is_loopback
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.errors import Denied
from lorafleet.registry.management.tenant_admin import ADMIN, no_tenant
from lorafleet.registry.storage.tenant_record import (
    DEFAULT_TENANT,
    SECRET_PREFIX,
    Scope,
    Tenant,
    hash_secret,
)

TENANT_HEADER = "X-Lorafleet-Tenant"
_ANONYMOUS = "anonymous"
_WITHOUT_TENANT = ("/health", "/ready", "/metrics", "/admin/", "/ui", "/docs", "/openapi.json")


@dataclass(frozen=True)
class Caller:
    """The tenant that a request acts for, and what its API key allows."""

    tenant: Tenant
    scope: Scope
    actor: str  # for the audit trail

    @property
    def role(self) -> str:
        """Tells the admin, and anyone on a server without API keys, from a tenant."""
        return self.actor if self.actor in (ADMIN, _ANONYMOUS) else "tenant"


class Authentication:
    """Middleware that finds the caller's tenant before the route runs.

    A failure is kept, and raised only when the route asks for the caller, so that it passes through
    the application's error handlers and an unknown path is still a 404.
    """

    def __init__(self, app: types.ASGIApp, fleet: FleetContext) -> None:
        self._app, self._fleet = app, fleet

    async def __call__(self, scope: types.Scope, receive: types.Receive, send: types.Send) -> None:
        if not scope["path"].startswith(_WITHOUT_TENANT):
            try:
                scope["caller"] = caller = await self._identify(Headers(scope=scope))
                note(tenant=caller.tenant.name, actor=caller.actor)
            except (ApiError, Denied, RedisError) as error:
                scope["caller"] = error
        await self._app(scope, receive, send)

    async def _identify(self, headers: Headers) -> Caller:
        settings, mirror, secret = self._fleet.settings, self._fleet.mirror, _bearer(headers)
        named = headers.getlist(TENANT_HEADER)
        if _is(secret, settings.admin_key):
            name = ", ".join(named) if named else DEFAULT_TENANT
            if (tenant := await mirror.tenant(name)) is None:
                raise no_tenant(name)
            return Caller(tenant, "manage", ADMIN)
        if not settings.has_key:
            _refuse_other_origins(headers, settings)
            caller = Caller(await mirror.default_tenant(), "manage", _ANONYMOUS)
        elif _is(secret, settings.api_key):
            caller = Caller(await mirror.default_tenant(), "manage", "api-key")
        elif secret.startswith(SECRET_PREFIX) and (found := await mirror.key(hash_secret(secret))):
            caller = Caller(found[0], found[1].scope, found[1].id)
        else:
            raise _wrong_key("a tenant's key")
        if any(name != caller.tenant.name for name in named):
            message = f"Only the admin key may name another tenant in {TENANT_HEADER}."
            raise ApiError(403, "insufficient_scope", message)
        return caller


def fleet_of(request: Request) -> FleetContext:
    fleet: FleetContext = request.app.state.fleet
    return fleet


def caller_of(request: Request) -> Caller:
    """Returns the request's caller, or raises the error that authentication met."""
    caller: Caller | Exception = request.scope["caller"]
    if isinstance(caller, Exception):
        raise caller
    return caller


def tenant_of(request: Request, scope: Scope = "generate") -> str:
    """Returns the id of the caller's tenant, or refuses an API key that lacks `scope`."""
    caller = caller_of(request)
    if scope == "manage" and caller.scope != "manage":
        message = "This key may only generate. Use one with the scope `manage`."
        raise ApiError(403, "insufficient_scope", message)
    return caller.tenant.id


def session_of(request: Request, named: str | None = None) -> str | None:
    """Returns what keeps a caller on one version of a canary: its header, or else `named`."""
    return request.headers.get("x-session-id") or named


def actor_of(request: Request) -> str:
    """Returns the caller's name for the audit trail."""
    return caller_of(request).actor


def admit_to_metrics(request: Request) -> None:
    """Refuses a request that has neither the metrics key nor the admin key, if any key is set."""
    _admit_operator(request, "metrics")


def admit_operator(request: Request) -> None:
    """Refuses a request without the admin key, if any key is set."""
    _admit_operator(request, "admin")


def admit_admin(request: Request) -> None:
    """Refuses a request without the admin key, and every request if the server has none."""
    admit_operator(request)
    if not fleet_of(request).settings.admin_key:
        raise ApiError(403, "admin_disabled", "Tenants need a server started with --admin-key.")


def _admit_operator(request: Request, role: Literal["admin", "metrics"]) -> None:
    settings, secret = fleet_of(request).settings, _bearer(request.headers)
    keys = [settings.admin_key, settings.metrics_key if role == "metrics" else None]
    if not settings.has_key:
        _refuse_other_origins(request.headers, settings)
    elif not any(_is(secret, key) for key in keys):
        raise _wrong_key(f"the server's --{role}-key")


def _bearer(headers: Headers) -> str:
    """Returns the caller's secret, from where OpenAI's clients send it or else Anthropic's do."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "").strip()


def _is(secret: str, key: str | None) -> bool:
    """Compares a secret with a configured API key, in constant time."""
    return key is not None and hmac.compare_digest(secret.encode(), key.encode())


def _wrong_key(wanted: str) -> ApiError:
    return ApiError(401, "invalid_api_key", f"Send {wanted} as `Authorization: Bearer`.")


def _refuse_other_origins(headers: Headers, settings: Settings) -> None:
    """Refuses requests that another site's page made.

    On a server without API keys, any page in the operator's browser could otherwise call it.
    """
    host, origin = headers.get("host", ""), headers.get("origin")
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") or (
        origin is not None and origin.partition("://")[2] != host
    ):
        raise ApiError(
            403, "cross_origin", "Without --api-key, pages of other origins are refused."
        )
    # A page can also point its own name at 127.0.0.1, and so seem to be of this origin.
    try:
        local = not host or is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local and not settings.allow_anonymous:
        message = "Without --api-key or --allow-anonymous, the Host must be localhost or loopback."
        raise ApiError(403, "cross_origin", message)
