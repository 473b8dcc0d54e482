"""This middleware shortens every request's wait for Redis, so that a frozen one is a quick 503."""

from starlette.types import ASGIApp, Receive, Scope, Send

from lorafleet.registry.storage import redis_client
from lorafleet.registry.storage.mirror import Mirror


class RedisPatience:
    """Gives each of Redis's replies the mirror's patience, whichever route has asked for it."""

    def __init__(self, app: ASGIApp, mirror: Mirror) -> None:
        self._app, self._mirror = app, mirror

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with redis_client.waiting(self._mirror.patience_seconds):
            await self._app(scope, receive, send)
