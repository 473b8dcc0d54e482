"""The catalogue in Redis. It keeps to the commands of Redis 6.2.

    lorafleet:meta                   hash: format, id, base
    lorafleet:tenants                set of the ids of the tenants that have had adapters
    lorafleet:names:TENANT           sorted set of the names that have versions
    lorafleet:record:TENANT:NAME     a Record, as JSON
    lorafleet:bytes:TENANT           the size of the uploads of all its versions
    lorafleet:pins                   hash: TENANT:NAME → the KEY of its current version
    lorafleet:summaries:KEY          hash: fingerprint → Summary, as JSON
    lorafleet:rejections             hash: TENANT:CODE → count

TENANT is an id, and KEY is TENANT/DIGEST. `custody`, `accounts` and `changes` hold the rest.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgspec
from redis.asyncio import Redis
from redis.exceptions import ResponseError, WatchError

from lorafleet.registry.errors import SetupError, StoreDamage
from lorafleet.registry.planning.plan import Summary
from lorafleet.registry.storage.change_feed import (
    OPERATOR,
    AuditedAction,
    audit,
    difference,
    publish,
)
from lorafleet.registry.storage.file_leases import FileLeases
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.storage_quota import PINS, check_actor, check_limits
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.tenant_record import Tenant, name_of

FORMAT = 1
RECORD, ACCOUNT = "lorafleet:record:", "lorafleet:account:"
_T = TypeVar("_T")
_SAFE = {"maxmemory-policy": "noeviction", "appendonly": "yes", "appendfsync": "always"}
_UNASKED = AuditedAction(OPERATOR, "update")

# One JSON text for a page, since the client takes longer over 3,000 replies than Redis does.
_CENSUS = """
local tenant, after, fingerprint, rows = ARGV[1], ARGV[2], ARGV[3], {}
local names = redis.call('zrangebylex', 'lorafleet:names:' .. tenant, after, '+', 'limit', 0, 1000)
for _, name in ipairs(names) do
    local record = cjson.decode(redis.call('get', 'lorafleet:record:' .. tenant .. ':' .. name))
    for number, version in pairs(record.versions) do
        local key = tenant .. '/' .. string.sub(version.digest, 8)
        local summary = redis.call('hget', 'lorafleet:summaries:' .. key, fingerprint)
        rows[#rows + 1] = {name, tonumber(number), key, summary or ''}
    end
end
return #rows > 0 and cjson.encode(rows)
"""


class Catalogue(FileLeases):
    def __init__(self, url: str) -> None:
        super().__init__(
            Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=10,
                socket_connect_timeout=3,
                protocol=2,
                max_connections=10_000,
            )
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
        return Record.decode(await self.redis.get(f"{RECORD}{tenant}:{name}"))

    async def page(self, tenant: str, after: str = "", limit: int = 1000) -> dict[str, Record]:
        names = await self.redis.zrangebylex(
            f"lorafleet:names:{tenant}", f"({after}", "+", 0, limit
        )
        stored = names and await self.redis.mget([f"{RECORD}{tenant}:{n}" for n in names])
        return dict(zip(names, map(Record.decode, stored), strict=True))

    async def pages(self, tenant: str) -> AsyncIterator[dict[str, Record]]:
        after = ""
        while page := await self.page(tenant, after):
            yield page
            after = max(page)

    async def tenants(self) -> list[str]:
        return sorted(await self.redis.smembers("lorafleet:tenants"))

    async def census(
        self, fingerprint: str
    ) -> AsyncIterator[list[tuple[str, str, int, str, Summary | None]]]:
        """Every version, in pages: its tenant's name, its own, its number, key and summary."""
        summary = functools.cache(_summary)
        for tenant in await self.tenants():
            after, owner = "", name_of(tenant)
            while page := await self.redis.eval(_CENSUS, 0, tenant, f"({after}", fingerprint):
                rows = sorted(msgspec.json.decode(page, type=list[tuple[str, int, str, str]]))
                yield [(owner, name, n, key, summary(stored)) for name, n, key, stored in rows]
                after = rows[-1][0]

    async def storage(self, tenant: str) -> dict[str, int]:
        names = await self.redis.zcard(f"lorafleet:names:{tenant}")
        return {"adapters": names, "bytes": await self._upload_bytes(tenant)}

    async def pinned(self) -> set[str]:
        return set(await self.redis.hvals(PINS))

    async def update(
        self,
        tenant: str,
        name: str,
        change: Callable[[Record], Awaitable[_T]],
        deed: AuditedAction = _UNASKED,
        most_pins: int = 0,
        rehearse: bool = False,
    ) -> _T:
        """Applies `change` in one transaction. It runs again if another writer came between.

        A rehearsal raises what the change would, and writes nothing.
        """
        places = f"{RECORD}{tenant}:{name}", f"{ACCOUNT}{name_of(tenant)}"
        await self._upload_bytes(tenant)
        while True:
            async with self.redis.pipeline() as transaction:
                with contextlib.suppress(WatchError):
                    await transaction.watch(*places)
                    stored, account = await transaction.mget(places)
                    owner = Tenant.decode(account, name_of(tenant))
                    check_actor(owner, tenant, deed.actor)
                    before, record = Record.decode(stored), Record.decode(stored)
                    try:
                        result = await change(record)
                    except StoreDamage:
                        if await transaction.get(places[0]) == stored:
                            raise
                        continue  # the version that it read was deleted and collected meanwhile
                    record.tidy()
                    await check_limits(transaction, owner, before, record, most_pins)
                    if rehearse or record == before:
                        return result
                    now = await self.now()
                    transaction.multi()
                    write_record(transaction, tenant, name, before, record, now)
                    audit(transaction, tenant, deed, {"adapter": name} | difference(before, record))
                    await transaction.execute()
                    return result

    async def set_summary(self, key: str, fingerprint: str, summary: Summary) -> None:
        await self.redis.hset(
            f"lorafleet:summaries:{key}", fingerprint, msgspec.json.encode(summary)
        )

    async def drop_summary(self, key: str, fingerprint: str) -> None:
        await self.redis.hdel(f"lorafleet:summaries:{key}", fingerprint)

    async def summaries(self, keys: Iterable[str], fingerprint: str) -> list[Summary | None]:
        batch = self.redis.pipeline(transaction=False)
        for key in keys:
            batch.hget(f"lorafleet:summaries:{key}", fingerprint)
        return [_summary(stored) for stored in await batch.execute()]

    async def count_rejection(self, tenant: str, code: str) -> None:
        await self.redis.hincrby("lorafleet:rejections", f"{name_of(tenant)}:{code}")

    async def rejections(self) -> dict[tuple[str, ...], int]:
        """By the tenant's name and the code."""
        counts = await self.redis.hgetall("lorafleet:rejections")
        return {tuple(field.rsplit(":", 1)): int(count) for field, count in counts.items()}

    async def _upload_bytes(self, tenant: str) -> int:
        """Counted on first need. Writers come here first, so the count that wins misses none."""
        place = f"lorafleet:bytes:{tenant}"
        if (held := await self.redis.get(place)) is None:
            sizes = [r.upload_bytes async for page in self.pages(tenant) for r in page.values()]
            _, held = await self.redis.pipeline().setnx(place, sum(sizes)).get(place).execute()
        return int(held)


def write_record(
    transaction: Any, tenant: str, name: str, before: Record, after: Record, now: float
) -> None:
    """Queues a record, and all that is derived from it."""
    publish(transaction, f"{RECORD}{tenant}:{name}", msgspec.json.encode(after))
    transaction.incrby(f"lorafleet:bytes:{tenant}", after.upload_bytes - before.upload_bytes)
    if after.versions:
        transaction.sadd("lorafleet:tenants", tenant).zadd(f"lorafleet:names:{tenant}", {name: 0})
    else:
        transaction.zrem(f"lorafleet:names:{tenant}", name)
    if after.pinned and after.current:
        key = adapter_key(tenant, after.versions[after.current].digest)
        transaction.hset(PINS, f"{tenant}:{name}", key)
    elif before.pinned:
        transaction.hdel(PINS, f"{tenant}:{name}")
    had, has = keys_of(tenant, before), keys_of(tenant, after)
    for key in has - had:
        transaction.sadd(f"lorafleet:users:{key}", name)
    for key in had - has:
        transaction.srem(f"lorafleet:users:{key}", name).zadd("lorafleet:garbage", {key: now})


def keys_of(tenant: str, record: Record) -> set[str]:
    return {adapter_key(tenant, version.digest) for version in record.versions.values()}


def _summary(stored: str | None) -> Summary | None:
    return msgspec.json.decode(stored, type=Summary) if stored else None
