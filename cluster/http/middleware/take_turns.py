"""This middleware makes every request a call of its tenant, so that any route takes turns."""

from starlette.types import ASGIApp, Receive, Scope, Send

from lorafleet.cluster.common.turns import Turns
from lorafleet.cluster.http.middleware.auth import Caller

_PROBES = ("/health", "/ready")
_OPERATORS = ("/admin/", "/metrics")


class TakeTurns:
    """It follows authentication. The operator counts as one tenant, and all strangers as one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turns = app, Turns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PROBES:
            return await self._app(scope, receive, send)
        if isinstance(caller := scope.get("caller"), Caller):
            name = caller.tenant.id
        else:
            name = "the operator" if scope["path"].startswith(_OPERATORS) else "a stranger"
        await self._turns.serve(name, lambda: self._app(scope, receive, send))  # type: ignore[arg-type, return-value]
