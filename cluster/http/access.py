"""Who is calling, and whether they may."""

import hmac
from urllib.parse import urlsplit

from starlette.requests import Request

from lorafleet.cluster.blueprint import DEFAULT_TENANT
from lorafleet.cluster.fleet import Fleet
from lorafleet.cluster.http.errors import ApiError
from lorafleet.cluster.settings import Settings, is_loopback


def fleet_of(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


def tenant_of(request: Request) -> str:
    settings = fleet_of(request).settings
    _admit(request, settings, settings.api_key, "--api-key")
    return DEFAULT_TENANT


def admit_to_metrics(request: Request) -> None:
    settings = fleet_of(request).settings
    _admit(request, settings, settings.metrics_key, "--metrics-key")


def _admit(request: Request, settings: Settings, key: str | None, flag: str) -> None:
    if not settings.has_key:
        return _refuse_other_origins(request, settings)
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if (
        not key
        or scheme.lower() != "bearer"
        or not hmac.compare_digest(given.strip().encode(), key.encode())
    ):
        raise ApiError(
            401, "invalid_api_key", f"Send the server's {flag} as `Authorization: Bearer`."
        )


def _refuse_other_origins(request: Request, settings: Settings) -> None:
    """Without a key, any page in the operator's browser could otherwise call this server."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site") or (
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
