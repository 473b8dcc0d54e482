"""This module turns every failure into an HTTP error with OpenAI's body, which clients can read."""

import json
import logging
import re
from typing import Any

from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from lorafleet.cluster.common.logs import note
from lorafleet.registry.errors import Denied, Refusal, StoreAway, StoreDamage
from lorafleet.registry.storage.store import is_full
from lorafleet.registry.uploads.sources import Forbidden
from lorafleet.replicas.messages import Failure

log = logging.getLogger(__name__)

_FAILURE_STATUS = {
    "context_length_exceeded": 400,
    "too_large": 409,
    "non_finite_logits": 422,  # it would fail again, and clients retry a 5xx
    "image_failed": 422,
    "pipeline_down": 503,
    "adapter_unavailable": 503,
    "grammar_failed": 400,
    "client_too_slow": 408,
    "queue_full": 429,
    "overloaded": 503,
    "queue_timeout": 503,
}
# Redis's words for a full memory or disk. From within a script they come under no class of error.
_REDIS_IS_FULL = re.compile("used memory > 'maxmemory'|No space left on device|Disk quota exceeded")
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """An API error is an HTTP status and a body. A 429 or 503 also sends `retry_after` seconds."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        report: dict[str, Any] | None = None,
        retry_after: int = 1,
    ) -> None:
        message = message.encode(errors="backslashreplace").decode()  # it may quote a surrogate
        super().__init__(message)
        self.status, self.code, self.retry_after = status, code, retry_after
        kind = "server_error" if status >= 500 else _KINDS.get(status, "invalid_request_error")
        error: dict[str, Any] = {"message": message, "type": kind, "param": param, "code": code}
        self.body = {"error": error if report is None else error | {"report": report}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        """The same error with Anthropic's types. It keeps our `code` and `param`."""
        kind = _ANTHROPIC_KINDS.get(self.status, self.body["error"]["type"])
        return {"type": "error", "error": self.body["error"] | {"type": kind}}


def failure_error(failure: Failure) -> ApiError:
    """Returns the error for a request that a pipeline has failed."""
    return ApiError(_FAILURE_STATUS.get(failure.code, 500), failure.code, failure.message)


def as_api_error(error: Exception, logged: bool = True) -> ApiError:
    """Returns the error that a caller is shown. An unexpected one is a plain 500.

    Unless `logged` is False, the request's log line gets its cause, and a failure of the server's
    own gets a line too. A 400's message is left out, since it may quote a prompt.
    """
    found = _translate(error, logged)
    if logged:
        reason = None if found.status == 400 else str(found)[:300]
        note(error=found.code, param=found.body["error"]["param"], reason=reason)
    return found


def _translate(error: Exception, logged: bool) -> ApiError:
    match error:
        case ApiError():
            return error
        case Refusal() | Denied():
            return ApiError(error.status, error.code, error.message)
        case Forbidden():
            return ApiError(403, "source_forbidden", str(error), "source")
        case StoreDamage():
            return ApiError(500, "adapter_damaged", str(error))
        case StoreAway():
            if logged:
                log.error("The store fails: %s", error)
            message = "The store could not read or write this adapter's files. Try again shortly."
            return ApiError(503, "store_unavailable", message)
        case OSError() if is_full(error):
            return ApiError(507, "no_space", "The server's disk is full. Try again later.")
        case RedisError() if _REDIS_IS_FULL.search(str(error)):
            message = "The catalogue has no room for this change. Try again later."
            return ApiError(507, "no_space", message)
        case RedisError():
            return ApiError(
                503, "catalogue_unavailable", "The catalogue is out of reach. Try again shortly."
            )
        case ClientDisconnect():
            return ApiError(400, "invalid_request", "The request was cut short.")
        case HTTPException():
            code = "not_found" if error.status_code == 404 else "invalid_request"
            return ApiError(error.status_code, code, f"{error.detail}.")
    if logged:
        log.error("A request failed", exc_info=error)
    return ApiError(500, "internal_error", "The server failed. Its log has the cause.")


async def respond_with_error(request: Request, error: Exception) -> Response:
    found = as_api_error(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if found.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif found.status in (429, 503):
        headers["Retry-After"] = str(found.retry_after)
    body = found.anthropic_body if request.scope["path"].startswith("/v1/messages") else found.body
    # Escaped to ASCII, since a report may quote text that UTF-8 cannot carry.
    return Response(json.dumps(body), found.status, headers, "application/json")


EXPECTED = (
    *(ApiError, Refusal, Denied, Forbidden, StoreDamage, OSError),
    *(RedisError, ClientDisconnect, HTTPException),
)
