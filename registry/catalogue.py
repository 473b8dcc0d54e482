"""The catalogue in Redis. It keeps to the commands of Redis 6.2.

    lorafleet:meta                   hash: format, id, base
    lorafleet:tenants                set of tenant ids
    lorafleet:names:TENANT           sorted set of the names that have versions
    lorafleet:record:TENANT:NAME     a Record, as JSON
    lorafleet:users:KEY              set of the names that have a version with this content
    lorafleet:summaries:KEY          hash: fingerprint → Summary, as JSON
    lorafleet:garbage                sorted set: KEY → when it may last have been needed
    lorafleet:leases                 sorted set: KEY → until when a request holds it
    lorafleet:lock:KEY               held while its files are written or removed
    lorafleet:rejections             hash: TENANT:CODE → count

KEY is TENANT/DIGEST.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgspec
from redis.asyncio import Redis
from redis.exceptions import ResponseError, WatchError

from lorafleet.registry.errors import SetupError
from lorafleet.registry.plan import Summary
from lorafleet.registry.record import Record
from lorafleet.registry.store import adapter_key

FORMAT = 1
_T = TypeVar("_T")
_LOCK_SECONDS = 10
_SAFE = {"maxmemory-policy": "noeviction", "appendonly": "yes", "appendfsync": "always"}


class Catalogue:
    def __init__(self, url: str) -> None:
        self.redis: Any = Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=10,
            socket_connect_timeout=3,
            protocol=2,
            max_connections=10_000,
        )

    async def close(self) -> None:
        await self.redis.aclose()

    async def meta(self) -> dict[str, str]:
        meta: dict[str, str] = await self.redis.hgetall("lorafleet:meta")
        if meta and meta["format"] != str(FORMAT):
            raise SetupError(
                f"The catalogue has format {meta['format']}; this release reads {FORMAT}."
            )
        return meta

    async def set_meta(self, identity: str, base: str) -> None:
        meta = {"format": FORMAT, "id": identity, "base": base}
        await self.redis.hset("lorafleet:meta", mapping=meta)

    async def risks(self) -> list[str]:
        """The settings under which this Redis can lose what it has acknowledged."""
        found = []
        for name, safe in _SAFE.items():
            try:
                value = (await self.redis.config_get(name)).get(name)
            except ResponseError:  # hosted services disable CONFIG
                value = "unknown"
            if value != safe:
                found.append(f"{name} is {value}, not {safe}")
        return found

    async def record(self, tenant: str, name: str) -> Record:
        return _record(await self.redis.get(f"lorafleet:record:{tenant}:{name}"))

    async def page(self, tenant: str, after: str = "", limit: int = 1000) -> dict[str, Record]:
        names = await self.redis.zrangebylex(
            f"lorafleet:names:{tenant}", f"({after}", "+", 0, limit
        )
        stored = names and await self.redis.mget([f"lorafleet:record:{tenant}:{n}" for n in names])
        return dict(zip(names, map(_record, stored), strict=True))

    async def pages(self, tenant: str) -> AsyncIterator[dict[str, Record]]:
        after = ""
        while page := await self.page(tenant, after):
            yield page
            after = max(page)

    async def tenants(self) -> list[str]:
        return sorted(await self.redis.smembers("lorafleet:tenants"))

    async def update(self, tenant: str, name: str, change: Callable[[Record], Awaitable[_T]]) -> _T:
        """Applies `change` in one transaction. It runs again if another writer came between."""
        place = f"lorafleet:record:{tenant}:{name}"
        while True:
            async with self.redis.pipeline() as transaction:
                await transaction.watch(place)
                record = _record(await transaction.get(place))
                before = _keys(tenant, record)
                result = await change(record)
                after, now = _keys(tenant, record), await self._now()
                transaction.multi()
                transaction.set(place, msgspec.json.encode(record))
                transaction.sadd("lorafleet:tenants", tenant)
                if record.versions:
                    transaction.zadd(f"lorafleet:names:{tenant}", {name: 0})
                else:
                    transaction.zrem(f"lorafleet:names:{tenant}", name)
                for key in after - before:
                    transaction.sadd(f"lorafleet:users:{key}", name)
                for key in before - after:
                    transaction.srem(f"lorafleet:users:{key}", name)
                    transaction.zadd("lorafleet:garbage", {key: now})
                with contextlib.suppress(WatchError):
                    await transaction.execute()
                    return result

    async def set_summary(self, key: str, fingerprint: str, summary: Summary) -> None:
        await self.redis.hset(
            f"lorafleet:summaries:{key}", fingerprint, msgspec.json.encode(summary)
        )

    async def summaries(self, keys: Iterable[str], fingerprint: str) -> list[Summary | None]:
        batch = self.redis.pipeline(transaction=False)
        for key in keys:
            batch.hget(f"lorafleet:summaries:{key}", fingerprint)
        return [s and msgspec.json.decode(s, type=Summary) for s in await batch.execute()]

    async def count_rejection(self, tenant: str, code: str) -> None:
        await self.redis.hincrby("lorafleet:rejections", f"{tenant}:{code}")

    async def rejections(self) -> dict[tuple[str, ...], int]:
        counts = await self.redis.hgetall("lorafleet:rejections")
        return {tuple(field.rsplit(":", 1)): int(count) for field, count in counts.items()}

    async def mark(self, key: str) -> None:
        """Has the collector look at these files later. Writers mark first, in case they die."""
        await self.redis.zadd("lorafleet:garbage", {key: await self._now()})

    async def marked(self, seconds_ago: float = 0) -> list[str]:
        until = await self._now() - seconds_ago
        keys: list[str] = await self.redis.zrangebyscore("lorafleet:garbage", "-inf", until)
        return keys

    async def unmark(self, key: str) -> None:
        """Does nothing if the key lost its last user meanwhile."""
        script = (
            "if redis.call('exists', KEYS[1]) == 1 then redis.call('zrem', KEYS[2], ARGV[1]) end"
        )
        await self.redis.eval(script, 2, f"lorafleet:users:{key}", "lorafleet:garbage", key)

    async def forget(self, key: str) -> None:
        transaction = self.redis.pipeline()
        transaction.delete(f"lorafleet:summaries:{key}")
        transaction.zrem("lorafleet:leases", key).zrem("lorafleet:garbage", key)
        await transaction.execute()

    async def is_used(self, key: str) -> bool:
        return bool(await self.redis.exists(f"lorafleet:users:{key}"))

    async def lease(self, keys: Iterable[str], seconds: float) -> None:
        if leases := dict.fromkeys(keys, await self._now() + seconds):
            await self.redis.zadd("lorafleet:leases", leases, gt=True)

    async def is_leased(self, key: str) -> bool:
        return bool((await self.redis.zscore("lorafleet:leases", key) or 0) > await self._now())

    @contextlib.asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[Callable[[], Awaitable[object]]]:
        """Keeps writers and the collector apart. Yields a check that raises if the lock lapsed."""
        lock = self.redis.lock(f"lorafleet:lock:{key}", _LOCK_SECONDS, 0.02, thread_local=False)

        async def renew() -> None:
            while True:
                await asyncio.sleep(_LOCK_SECONDS / 4)
                await lock.reacquire()

        async with lock:
            renewal = asyncio.create_task(renew())
            try:
                yield lock.reacquire
            finally:
                renewal.cancel()

    async def _now(self) -> float:
        """Redis's clock, which all machines share."""
        seconds, microseconds = await self.redis.time()
        return float(seconds + microseconds / 1e6)


def _record(stored: str | None) -> Record:
    return msgspec.json.decode(stored, type=Record) if stored else Record()


def _keys(tenant: str, record: Record) -> set[str]:
    return {adapter_key(tenant, version.digest) for version in record.versions.values()}
