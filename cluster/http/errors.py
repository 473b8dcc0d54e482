"""Errors in OpenAI's shape."""

import json
import logging
from typing import Any

from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from lorafleet.registry.errors import Refusal
from lorafleet.registry.service import StoreDamage
from lorafleet.registry.sources import Forbidden
from lorafleet.replicas.messages import Failure

log = logging.getLogger(__name__)

_FAILURE_STATUS = {
    "context_length_exceeded": 400,
    "non_finite_logits": 422,  # it would fail again, and clients retry a 5xx
    "pipeline_down": 503,
    "adapter_unavailable": 503,
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        report: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = (
            "server_error"
            if status >= 500
            else "authentication_error"
            if status == 401
            else "invalid_request_error"
        )
        error: dict[str, Any] = {"message": message, "type": kind, "param": param, "code": code}
        self.body = {"error": error if report is None else error | {"report": report}}


def failure_error(failure: Failure) -> ApiError:
    return ApiError(_FAILURE_STATUS.get(failure.code, 500), failure.code, failure.message)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Refusal():
            return ApiError(error.status, error.code, error.message)
        case Forbidden():
            return ApiError(403, "source_forbidden", str(error), "source")
        case StoreDamage():
            return ApiError(500, "adapter_damaged", str(error))
        case RedisError():
            return ApiError(
                503, "catalogue_unavailable", "The catalogue is out of reach. Try again shortly."
            )
        case ClientDisconnect():
            return ApiError(400, "invalid_request", "The request was cut short.")
        case HTTPException():
            code = "not_found" if error.status_code == 404 else "invalid_request"
            return ApiError(error.status_code, code, f"{error.detail}.")
    log.error("A request failed", exc_info=error)
    return ApiError(500, "internal_error", "The server failed. Its log has the cause.")


async def respond_with_error(request: Request, error: Exception) -> Response:
    found = as_api_error(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(found.status)
    # Escaped to ASCII, since a message may quote text that UTF-8 cannot carry.
    return Response(json.dumps(found.body), found.status, headers, "application/json")


EXPECTED = (ApiError, Refusal, Forbidden, StoreDamage, RedisError, ClientDisconnect, HTTPException)
