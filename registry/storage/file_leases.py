"""This part of the catalogue says when an adapter's files may be removed.

Files that may be unneeded are marked. The collector (`maintenance.collect`) removes them once no
version uses them, and no running call or backup holds a file lease on them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from lorafleet.registry.storage import redis_keys

EVERYTHING = "*"  # what a backup leases
LOCK_SECONDS = 10.0
Renewal = Callable[[], Awaitable[object]]
_UNMARK = "if redis.call('exists', KEYS[1]) == 1 then redis.call('zrem', KEYS[2], ARGV[1]) end"


class FileLeases:
    """Keeps the marks, leases and locks on stored files. Every `key` is an adapter key."""

    def __init__(self, redis: Any) -> None:
        self.redis = redis

    async def now(self) -> float:
        """Returns the time on Redis's clock, which all machines share."""
        seconds, microseconds = await self.redis.time()
        return float(seconds + microseconds / 1e6)

    async def mark(self, key: str) -> None:
        """Has the collector look at these files later. Writers mark first, in case they die."""
        await self.redis.zadd(redis_keys.GARBAGE, {key: await self.now()})

    async def marked(self, seconds_ago: float = 0) -> list[str]:
        """Returns the adapter keys that were marked at least `seconds_ago`."""
        until = await self.now() - seconds_ago
        keys: list[str] = await self.redis.zrangebyscore(redis_keys.GARBAGE, "-inf", until)
        return keys

    async def is_marked(self, key: str, seconds_ago: float) -> bool:
        since = await self.redis.zscore(redis_keys.GARBAGE, key)
        return since is not None and since <= await self.now() - seconds_ago

    async def unmark(self, key: str) -> None:
        """Takes the mark off files that a version uses. If none does any more, the mark stays."""
        await self.redis.eval(_UNMARK, 2, redis_keys.USERS + key, redis_keys.GARBAGE, key)

    async def forget(self, key: str) -> None:
        """Drops what Redis knows of an adapter whose files have been removed."""
        transaction = self.redis.pipeline()
        transaction.delete(redis_keys.SUMMARIES + key)
        transaction.zrem(redis_keys.LEASES, key).zrem(redis_keys.GARBAGE, key)
        await transaction.execute()

    async def is_used(self, key: str) -> bool:
        return bool(await self.redis.exists(redis_keys.USERS + key))

    async def unused(self, keys: Iterable[str]) -> set[str]:
        batch, asked = self.redis.pipeline(transaction=False), list(keys)
        for key in asked:
            batch.exists(redis_keys.USERS + key)
        return {key for key, used in zip(asked, await batch.execute(), strict=True) if not used}

    async def lease(self, keys: Iterable[str], seconds: float) -> None:
        """Keeps these files from the collector for `seconds`. It never shortens a lease."""
        if held := list(keys):
            now, batch = await self.now(), self.redis.pipeline()
            batch.zadd(redis_keys.LEASES, dict.fromkeys(held, now + seconds), gt=True)
            await batch.zremrangebyscore(redis_keys.LEASES, "-inf", now).execute()

    async def is_leased(self, key: str) -> bool:
        ends = await self.redis.zmscore(redis_keys.LEASES, [key, EVERYTHING])
        return bool(max(end or 0 for end in ends) > await self.now())

    async def renew_fingerprint(self, fingerprint: str) -> None:
        """Notes that a deployment has this fingerprint now, so that its packed forms are kept."""
        await self.redis.zadd(redis_keys.FINGERPRINTS, {fingerprint: await self.now()})

    async def idle_fingerprints(self, seconds: float) -> list[str]:
        """Returns the fingerprints that no deployment has had for `seconds`."""
        until = await self.now() - seconds
        idle: list[str] = await self.redis.zrangebyscore(redis_keys.FINGERPRINTS, "-inf", until)
        return idle

    async def forget_fingerprint(self, fingerprint: str) -> None:
        await self.redis.zrem(redis_keys.FINGERPRINTS, fingerprint)

    @contextlib.asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[Renewal]:
        """Locks an adapter's files against other writers and the collector, on all machines.

        It yields a function that raises if the lock has lapsed: call it before a step that counts.
        """
        lock = self.redis.lock(redis_keys.LOCK + key, LOCK_SECONDS, 0.02, thread_local=False)
        async with lock, renewing(lock.reacquire, LOCK_SECONDS / 4):
            yield lock.reacquire


@contextlib.asynccontextmanager
async def renewing(renew: Renewal, seconds: float) -> AsyncIterator[asyncio.Task[None]]:
    """Calls `renew` every `seconds` while the block runs. The task ends only if a call fails."""

    async def loop() -> None:
        while True:
            await asyncio.sleep(seconds)
            await renew()

    renewal = asyncio.create_task(loop())
    try:
        yield renewal
    finally:
        renewal.cancel()
