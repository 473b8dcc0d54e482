"""The part of the catalogue that says when an adapter's files may be removed.

    lorafleet:users:KEY       set of the names that have a version with this content
    lorafleet:garbage         sorted set: KEY → when it may last have been needed
    lorafleet:leases          sorted set: KEY, or EVERYTHING → until when it is held
    lorafleet:lock:KEY        held while its files are written or removed
    lorafleet:fingerprints    sorted set: fingerprint → when a deployment last had it

KEY is TENANT/DIGEST.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

EVERYTHING = "*"  # what a backup leases
LOCK_SECONDS = 10.0

_UNMARK = "if redis.call('exists', KEYS[1]) == 1 then redis.call('zrem', KEYS[2], ARGV[1]) end"


class FileLeases:
    def __init__(self, redis: Any) -> None:
        self.redis = redis

    async def now(self) -> float:
        """Redis's clock, which all machines share."""
        seconds, microseconds = await self.redis.time()
        return float(seconds + microseconds / 1e6)

    async def mark(self, key: str) -> None:
        """Has the collector look at these files later. Writers mark first, in case they die."""
        await self.redis.zadd("lorafleet:garbage", {key: await self.now()})

    async def marked(self, seconds_ago: float = 0) -> list[str]:
        until = await self.now() - seconds_ago
        keys: list[str] = await self.redis.zrangebyscore("lorafleet:garbage", "-inf", until)
        return keys

    async def is_marked(self, key: str, seconds_ago: float) -> bool:
        since = await self.redis.zscore("lorafleet:garbage", key)
        return since is not None and since <= await self.now() - seconds_ago

    async def unmark(self, key: str) -> None:
        """Does nothing if the key lost its last user meanwhile."""
        await self.redis.eval(_UNMARK, 2, f"lorafleet:users:{key}", "lorafleet:garbage", key)

    async def forget(self, key: str) -> None:
        transaction = self.redis.pipeline()
        transaction.delete(f"lorafleet:summaries:{key}")
        transaction.zrem("lorafleet:leases", key).zrem("lorafleet:garbage", key)
        await transaction.execute()

    async def is_used(self, key: str) -> bool:
        return bool(await self.redis.exists(f"lorafleet:users:{key}"))

    async def unused(self, keys: Iterable[str]) -> set[str]:
        batch, asked = self.redis.pipeline(transaction=False), list(keys)
        for key in asked:
            batch.exists(f"lorafleet:users:{key}")
        return {key for key, used in zip(asked, await batch.execute(), strict=True) if not used}

    async def lease(self, keys: Iterable[str], seconds: float) -> None:
        if held := list(keys):
            now, batch = await self.now(), self.redis.pipeline()
            batch.zadd("lorafleet:leases", dict.fromkeys(held, now + seconds), gt=True)
            await batch.zremrangebyscore("lorafleet:leases", "-inf", now).execute()

    async def is_leased(self, key: str) -> bool:
        ends = await self.redis.zmscore("lorafleet:leases", [key, EVERYTHING])
        return bool(max(end or 0 for end in ends) > await self.now())

    async def claim_fingerprint(self, fingerprint: str) -> None:
        await self.redis.zadd("lorafleet:fingerprints", {fingerprint: await self.now()})

    async def idle_fingerprints(self, seconds: float) -> list[str]:
        until = await self.now() - seconds
        idle: list[str] = await self.redis.zrangebyscore("lorafleet:fingerprints", "-inf", until)
        return idle

    async def forget_fingerprint(self, fingerprint: str) -> None:
        await self.redis.zrem("lorafleet:fingerprints", fingerprint)

    @contextlib.asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[Callable[[], Awaitable[object]]]:
        """Keeps writers and the collector apart. Yields a check that raises if the lock lapsed."""
        lock = self.redis.lock(f"lorafleet:lock:{key}", LOCK_SECONDS, 0.02, thread_local=False)

        async def renew() -> None:
            while True:
                await asyncio.sleep(LOCK_SECONDS / 4)
                await lock.reacquire()

        async with lock:
            renewal = asyncio.create_task(renew())
            try:
                yield lock.reacquire
            finally:
                renewal.cancel()
