"""Gives each request an id, and logs one line when it ends."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorafleet.cluster.accounting.refusals import Refusals
from lorafleet.cluster.common.logs import note, request_facts
from lorafleet.cluster.http.middleware.auth import Caller
from lorafleet.cluster.monitoring.traces import Traces

log = logging.getLogger(__name__)

_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[A-Za-z0-9._:/+=-]{1,128}")
_POLLED = ("/health", "/ready", "/metrics", "/admin/cluster")  # logged only if they fail oddly


class RequestLog:
    """Middleware that sets X-Request-ID, and logs each request's outcome under that id.

    It wraps the whole application, so that the reply to an unexpected error has the id too.
    """

    def __init__(
        self, app: ASGIApp, traces: Traces | None = None, refusals: Refusals | None = None
    ) -> None:
        self._app, self._traces, self._refusals = app, traces, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        request_id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex.encode()
        status, began = 499, time.monotonic()  # 499: the caller left before there was a reply
        scope["arrived"] = began

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id)]
            return send(message)

        token = request_facts.set(facts := {"request_id": request_id.decode()})
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if status not in (200, 503) or scope["path"] not in _POLLED:
                seconds = round(time.monotonic() - began, 4)
                note(method=scope["method"], path=scope["path"][:256], status=status)
                note(seconds=seconds)
                name = f"{scope['method']} {getattr(scope.get('route'), 'path_format', '')}"
                caller = scope.get("caller")
                if self._refusals and "route" in scope and isinstance(caller, Caller):
                    adapter = scope["path_params"].get("name")
                    self._refusals.record(caller.tenant.id, name, adapter, facts)
                if self._traces:
                    headers, start = Headers(scope=scope), time.time() - seconds
                    note(trace_id=self._traces.add(name.strip(), headers, start, facts))
                log.info("Answered.")
            request_facts.reset(token)
