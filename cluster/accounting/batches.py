"""Adds a router's counts to totals in Redis, so that each counts once though a reply is lost."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from lorafleet.registry.storage import redis_client

_ONCE = """
if tonumber(redis.call('get', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return end
for _, row in ipairs(cjson.decode(ARGV[3])) do %s end
redis.call('set', KEYS[1], ARGV[1], 'ex', ARGV[2])
"""


class BatchWriter:
    """Sends rows in numbered batches, and sends a batch again until Redis confirms it.

    Redis keeps the last number that it applied for `expiry` seconds, under `prefix` and this
    writer's id, and ignores a repeat. `add_row` is Lua that applies one `row`.
    """

    def __init__(self, redis: Any, prefix: str, expiry: int, add_row: str) -> None:
        self._redis, self._script, self._expiry = redis, _ONCE % add_row, expiry
        self._last_applied, self._number = prefix + uuid.uuid4().hex, 0
        self.unconfirmed, self._flushing = b"", asyncio.Lock()

    async def flush(self, take: Callable[[], list[Any]], *keys: str) -> None:
        """Sends the unconfirmed batch, then the rows from `take`. Lua has `keys` from KEYS[2]."""
        async with redis_client.deadline():  # another flush may be waiting for a frozen Redis
            await self._flushing.acquire()
        try:
            await self._send(self._last_applied, *keys)
            if rows := take():
                self._number, self.unconfirmed = self._number + 1, msgspec.json.encode(rows)
                await self._send(self._last_applied, *keys)
        finally:
            self._flushing.release()

    async def _send(self, *keys: str) -> None:
        if self.unconfirmed:
            arguments = self._number, self._expiry, self.unconfirmed
            await self._redis.eval(self._script, len(keys), *keys, *arguments)
            self.unconfirmed = b""
