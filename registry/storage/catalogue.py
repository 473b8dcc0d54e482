"""The catalogue is the record, in Redis, of every tenant's adapter names and their versions.

It keeps to the commands of Redis 6.2, which is the embedded one. `redis_keys` has the layout.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgspec
from redis.exceptions import ResponseError, WatchError

from lorafleet.registry import limits
from lorafleet.registry.errors import SetupError, StoreDamage
from lorafleet.registry.planning.plan import Summary
from lorafleet.registry.storage import change_feed, long_records, metadata, redis_client, redis_keys
from lorafleet.registry.storage.change_feed import OPERATOR, AuditedAction
from lorafleet.registry.storage.file_leases import FileLeases
from lorafleet.registry.storage.record import PAST_DIGESTS_KEPT, Record
from lorafleet.registry.storage.storage_quota import check_actor, check_limits
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.stored_verdicts import StoredVerdict
from lorafleet.registry.storage.tenant_record import Tenant, name_of
from lorafleet.registry.storage.traffic_history import recover_history

FORMAT = 1
_T = TypeVar("_T")
_SAFE = {"maxmemory-policy": "noeviction", "appendonly": "yes", "appendfsync": "always"}
_UNASKED = AuditedAction(OPERATOR, "update")

# Returns a page as one JSON text: the client takes longer over 3,000 replies than Redis does.
_CENSUS = f"""
local tenant, after, fingerprint, rows = ARGV[1], ARGV[2], ARGV[3], {{}}
local names = '{redis_keys.NAMES}' .. tenant
for _, name in ipairs(redis.call('zrangebylex', names, after, '+', 'limit', 0, 1000)) do
    local record = cjson.decode(redis.call('get', '{redis_keys.RECORD}' .. tenant .. ':' .. name))
    for number, version in pairs(record.versions) do
        local key = tenant .. '/' .. string.sub(version.digest, 8)
        local summary = redis.call('hget', '{redis_keys.SUMMARIES}' .. key, fingerprint)
        rows[#rows + 1] = {{name, tonumber(number), key, summary or ''}}
    end
end
return #rows > 0 and cjson.encode(rows)
"""
_REJECT = """
local tenant = cjson.decode(redis.call('get', KEYS[1]) or '{"generation": 1}')
if not tenant.deleted and tenant.generation == tonumber(ARGV[1]) then
    redis.call('hincrby', KEYS[2], ARGV[2], 1)
end
"""


class Catalogue(FileLeases):
    """Reads and changes the catalogue. Every `tenant` is an id, and a `key` an adapter key."""

    def __init__(self, url: str) -> None:
        super().__init__(redis_client.connect(url))
        self._transactions = redis_client.Transactions(self.redis)
        # It is told the adapter keys of the versions that a change has left without traffic.
        self.on_superseded: Callable[[set[str]], None] = lambda keys: None

    async def close(self) -> None:
        await self.redis.aclose()

    async def meta(self) -> dict[str, str]:
        """Returns the format, id and base, or nothing if no server has started on this Redis."""
        meta: dict[str, str] = await self.redis.hgetall(redis_keys.META)
        if meta and meta["format"] != str(FORMAT):
            raise SetupError(
                f"The catalogue has format {meta['format']}; this release reads {FORMAT}."
            )
        return meta

    async def set_meta(self, identity: str, base: str) -> None:
        meta = {"format": FORMAT, "id": identity, "base": base}
        await self.redis.hset(redis_keys.META, mapping=meta)

    async def risks(self) -> list[str]:
        """Lists the settings under which this Redis can lose what it has acknowledged."""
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
        return Record.decode(await self.redis.get(redis_keys.record(tenant, name)))

    async def has_had(self, tenant: str, name: str, digest: str) -> bool:
        """Says whether a name has a version with this content, or has had one.

        One that `keep_versions` has pruned may be forgotten, unless `remember` was told of it.
        """
        record = await self.record(tenant, name)
        if record.find(digest) or digest in record.past_digests:
            return True
        return bool(await self.redis.hexists(redis_keys.PAST + tenant, f"{name}@{digest}"))

    async def remember(self, tenant: str, name: str, digest: str) -> None:
        await self.redis.hset(redis_keys.PAST + tenant, f"{name}@{digest}", 1)

    async def page(self, tenant: str, after: str = "", limit: int = 1000) -> dict[str, Record]:
        """Returns the records of a tenant's first `limit` names that sort after `after`."""
        names = await self.redis.zrangebylex(redis_keys.NAMES + tenant, f"({after}", "+", 0, limit)
        stored = names and await self.redis.mget([redis_keys.record(tenant, n) for n in names])
        return dict(zip(names, map(Record.decode, stored), strict=True))

    async def pages(self, tenant: str) -> AsyncIterator[dict[str, Record]]:
        after = ""
        while page := await self.page(tenant, after):
            yield page
            after = max(page)

    async def tenants(self) -> list[str]:
        """Returns the ids of the tenants that have had adapters."""
        return sorted(await self.redis.smembers(redis_keys.OWNERS))

    async def census(
        self, fingerprint: str
    ) -> AsyncIterator[list[tuple[str, str, int, str, Summary | None]]]:
        """Yields every stored version, a page at a time.

        A row has the tenant's name, the adapter's name, the version's number, its adapter key, and
        the summary of its plan under `fingerprint` if it has one.
        """
        summary = functools.cache(_summary)
        for tenant in await self.tenants():
            after, owner = "", name_of(tenant)
            while page := await self.redis.eval(_CENSUS, 0, tenant, f"({after}", fingerprint):
                rows = sorted(msgspec.json.decode(page, type=list[tuple[str, int, str, str]]))
                yield [(owner, name, n, key, summary(stored)) for name, n, key, stored in rows]
                after = rows[-1][0]

    async def storage(self, tenant: str) -> dict[str, int]:
        """Returns what a tenant uses of its `adapters` and `bytes` quotas."""
        names = await self.redis.zcard(redis_keys.NAMES + tenant)
        return {"adapters": names, "bytes": await self._upload_bytes(tenant)}

    async def upload_room(self, tenant: str) -> int | None:
        """Returns how much disk one of a tenant's uploads may take before it is judged, if limited.

        This goes by the whole quota, and by what is held above a lowered one, since an upload may
        repeat or replace a stored version.
        """
        stored = await self.redis.get(redis_keys.TENANT + name_of(tenant))
        if (quota := Tenant.decode(stored, name_of(tenant)).quota.bytes) is None:
            return None
        largest = max(quota, await self._upload_bytes(tenant))
        return limits.UPLOAD_ROOM_FACTOR * largest + limits.UPLOAD_ROOM_SLACK

    async def pinned(self) -> set[str]:
        """Returns the adapter keys of all pinned versions."""
        return set(await self.redis.hvals(redis_keys.PINS))

    async def update(
        self,
        tenant: str,
        name: str,
        change: Callable[[Record], Awaitable[_T]],
        deed: AuditedAction = _UNASKED,
        most_pins: int = 0,
        rehearse: bool = False,
        also: Callable[[Any], dict[str, Any]] | None = None,
    ) -> _T:
        """Lets `change` edit a name's record, and commits it with its audit entry.

        The API key and the quotas are checked in the same transaction, and `change` runs again if
        another writer came between. A rehearsal raises what the change would, and writes nothing.
        `also` queues more writes in that transaction, and returns more facts for the audit entry.
        """
        places = redis_keys.record(tenant, name), redis_keys.TENANT + name_of(tenant)
        await self._upload_bytes(tenant)

        async def attempt(transaction: Any) -> _T:
            await transaction.watch(*places)
            stored, stored_owner = await transaction.mget(places)
            owner = Tenant.decode(stored_owner, name_of(tenant))
            check_actor(owner, tenant, deed.actor)
            before, record = Record.decode(stored), Record.decode(stored)
            await recover_history(self.redis, tenant, {name: before})
            record.served = [*(before.served or ())]
            try:
                result = await change(record)
            except StoreDamage:
                if await transaction.get(places[0]) == stored:
                    raise
                raise WatchError from None  # its version was deleted and collected meanwhile
            record.tidy()
            await check_limits(transaction, owner, before, record, most_pins)
            if rehearse or (record == before and not also):
                return result
            now = await self.now()
            transaction.multi()
            write_record(transaction, tenant, name, before, record, now)
            facts = {"adapter": name} | change_feed.difference(before, record)
            facts |= also(transaction) if also else {}
            change_feed.audit(transaction, tenant, deed, facts)
            await transaction.execute()
            self.on_superseded(_serving(tenant, before) - _serving(tenant, record))
            return result

        return await self._transactions.run(attempt, tenant, name)

    async def set_summary(
        self, key: str, fingerprint: str, summary: Summary, verdict: StoredVerdict | None = None
    ) -> None:
        fields = {fingerprint: summary, fingerprint + redis_keys.VERDICT: verdict}
        encoded = {field: msgspec.json.encode(value) for field, value in fields.items() if value}
        await self.redis.hset(redis_keys.SUMMARIES + key, mapping=encoded)

    async def drop_summary(self, key: str, fingerprint: str) -> None:
        fields = fingerprint, fingerprint + redis_keys.VERDICT
        await self.redis.hdel(redis_keys.SUMMARIES + key, *fields)

    async def summaries(self, keys: Iterable[str], fingerprint: str) -> list[Summary | None]:
        batch = self.redis.pipeline(transaction=False)
        for key in keys:
            batch.hget(redis_keys.SUMMARIES + key, fingerprint)
        return [_summary(stored) for stored in await batch.execute()]

    async def count_rejection(self, tenant: str, code: str) -> None:
        """Counts a refused upload, unless its tenant was deleted while that was under way."""
        name, keys = name_of(tenant), (redis_keys.TENANT + name_of(tenant), redis_keys.REJECTIONS)
        await self.redis.eval(_REJECT, 2, *keys, Tenant.of_id(tenant).generation, f"{name}:{code}")

    async def rejections(self) -> dict[tuple[str, ...], int]:
        """Returns how many uploads were refused, by the tenant's name and the refusal's code."""
        counts = await self.redis.hgetall(redis_keys.REJECTIONS)
        return {tuple(field.rsplit(":", 1)): int(count) for field, count in counts.items()}

    async def _upload_bytes(self, tenant: str) -> int:
        """Returns the size of a tenant's uploads, adding up its records if Redis has no total.

        Every writer calls this before it changes the total, so the first sum stored misses nothing.
        """
        place = redis_keys.BYTES + tenant
        if (held := await self.redis.get(place)) is None:
            sizes = [r.upload_bytes async for page in self.pages(tenant) for r in page.values()]
            _, held = await self.redis.pipeline().setnx(place, sum(sizes)).get(place).execute()
        return int(held)


def write_record(
    transaction: Any, tenant: str, name: str, before: Record, after: Record, now: float
) -> None:
    """Queues a record's write in `transaction`, with every index that is derived from it."""
    if earlier := after.past_digests[:-PAST_DIGESTS_KEPT]:
        transaction.hset(redis_keys.PAST + tenant, mapping={f"{name}@{one}": 1 for one in earlier})
        after = msgspec.structs.replace(after, past_digests=after.past_digests[len(earlier) :])
    if after.last_version or after.versions:
        encoded = long_records.encode(after)
        change_feed.publish(transaction, redis_keys.record(tenant, name), encoded)
    else:
        change_feed.retract(transaction, redis_keys.record(tenant, name))
    metadata.follow_record(transaction, tenant, name, before, after)
    transaction.incrby(redis_keys.BYTES + tenant, after.upload_bytes - before.upload_bytes)
    if after.versions:
        transaction.sadd(redis_keys.OWNERS, tenant).zadd(redis_keys.NAMES + tenant, {name: 0})
    else:
        transaction.zrem(redis_keys.NAMES + tenant, name)
    if after.pinned and after.current:
        key = adapter_key(tenant, after.versions[after.current].digest)
        transaction.hset(redis_keys.PINS, f"{tenant}:{name}", key)
    elif before.pinned:
        transaction.hdel(redis_keys.PINS, f"{tenant}:{name}")
    had, has = keys_of(tenant, before), keys_of(tenant, after)
    for key in has - had:
        transaction.sadd(redis_keys.USERS + key, name)
    for key in had - has:
        transaction.srem(redis_keys.USERS + key, name).zadd(redis_keys.GARBAGE, {key: now})
        transaction.unlink(redis_keys.stats(key, name))


def _serving(tenant: str, record: Record) -> set[str]:
    return {adapter_key(tenant, record.versions[number].digest) for number in record.traffic}


def keys_of(tenant: str, record: Record) -> set[str]:
    """Returns the adapter keys of a record's versions."""
    return {adapter_key(tenant, version.digest) for version in record.versions.values()}


def _summary(stored: str | None) -> Summary | None:
    return msgspec.json.decode(stored, type=Summary) if stored else None
