"""The mirror is a router's copy of every tenant, and of the records that it has met.

API keys are checked against the copy. It is trusted for TRUST_SECONDS after it was last known to be
current, and whoever revokes an API key waits that long. Records are read from Redis, and from the
copy only while Redis is away, so that calls are served for AWAY_SECONDS of an outage.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from cachetools import LRUCache
from redis import RedisError

from lorafleet.registry.storage import redis_client, redis_keys
from lorafleet.registry.storage.change_feed import CHANGES_KEPT, TOLD_BYTES
from lorafleet.registry.storage.long_records import LongRecords
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.tenant_record import DEFAULT_TENANT, ApiKey, Tenant, name_of

TRUST_SECONDS = 1.0
AWAY_SECONDS = 60.0
RECORDS_KEPT = 50_000
_BLOCK_MILLISECONDS = 400  # two such waits must fit into TRUST_SECONDS
_RETRY_SECONDS = 0.1
_PATIENCE, _PATIENCE_WHEN_AWAY = 1.8, 0.1
_START = "0-0"
_T = TypeVar("_T")


class Mirror:
    """Keeps the copy current from the change feed, and knows whether Redis is in reach."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._tenants: dict[str, Tenant] = {}
        self._keys: dict[str, tuple[Tenant, ApiKey]] = {}
        self._records: LRUCache[str, str] = LRUCache(RECORDS_KEPT)
        self._long = LongRecords()
        self._cursor: str | None = None  # the last change that was applied
        self._whole_at = -math.inf  # it holds every change made before this time
        self._back_since: float | None = time.monotonic()  # None while Redis is away
        self._reloading = asyncio.Lock()
        self.on_tenant: Callable[[str], None] = lambda name: None  # told of each that changes
        # It is told the Redis key of each record that changes, or None if any may have.
        self.on_record: Callable[[str | None], None] = lambda place: None

    @property
    def usable(self) -> bool:
        """Says whether Redis is in reach, or was so lately that the copy still serves."""
        return time.monotonic() - self._whole_at < AWAY_SECONDS + TRUST_SECONDS

    @property
    def seconds_in_reach(self) -> float:
        """Says for how long Redis has answered without a break."""
        return 0 if self._back_since is None else time.monotonic() - self._back_since

    @property
    def last_change(self) -> str | None:
        """Returns the id of the last change that the copy holds, or None if it may lack some."""
        return self._cursor

    def patience_seconds(self) -> float:
        """Returns how long a request waits for Redis: briefly, while that is known to be away."""
        return _PATIENCE_WHEN_AWAY if self._back_since is None else _PATIENCE

    @contextlib.asynccontextmanager
    async def patience(self) -> AsyncIterator[None]:
        """Puts a deadline on a block that asks Redis, so that a frozen one holds up no request.

        A Redis that is known to be away is still asked, since it may be back.
        """
        with redis_client.waiting(self.patience_seconds):
            async with redis_client.deadline():
                yield
        self._back_since = self._back_since or time.monotonic()

    async def follow(self) -> None:
        """Waits a moment for changes, and applies them. Call it again and again."""
        try:
            async with asyncio.timeout(_PATIENCE):
                whole = await self._read_changes(_BLOCK_MILLISECONDS if self._back_since else None)
            if not whole:
                with redis_client.waiting(lambda: _PATIENCE):  # requests may be queued behind it
                    await self._reload()
        except (RedisError, TimeoutError):
            self._back_since = None
            await asyncio.sleep(_RETRY_SECONDS)
            raise
        self._back_since = self._back_since or time.monotonic()

    async def catch_up(self) -> None:
        """Applies every change that has been made so far."""
        async with self.patience():
            whole = await self._read_changes(None)
        if not whole:
            await self._reload()

    async def key(self, hashed: str) -> tuple[Tenant, ApiKey] | None:
        """Returns the API key with this hash and its tenant, if there is one."""
        return await self._look_up(lambda: self._keys.get(hashed))

    async def tenant(self, name: str) -> Tenant | None:
        if name == DEFAULT_TENANT:
            return await self.default_tenant()
        return await self._look_up(lambda: self._tenants.get(name))

    async def default_tenant(self) -> Tenant:
        """Returns the default tenant however long Redis is away: its API keys come from flags."""
        with contextlib.suppress(RedisError):
            await self._look_up(lambda: True)
        return self.known(DEFAULT_TENANT)

    def exists(self, tenant_id: str) -> bool:
        """Says whether the copy has a tenant with this id that is not deleted."""
        tenant = self._tenants.get(name_of(tenant_id))
        return tenant_id == DEFAULT_TENANT or bool(tenant and tenant.id == tenant_id)

    def known(self, tenant_id: str) -> Tenant:
        """Returns the tenant of a request that was let in. If deleted since, it has no limits."""
        tenant = self._tenants.get(name_of(tenant_id))
        return tenant if tenant and tenant.id == tenant_id else Tenant.of_id(tenant_id)

    async def record(self, tenant_id: str, name: str) -> Record:
        place = redis_keys.record(tenant_id, name)
        try:
            async with self.patience():
                stored = await self._long.fetch(self._redis, place)
        except RedisError:
            if (stored := self._records.get(place)) is None or not self.usable:
                raise
        else:
            if stored and len(stored) > TOLD_BYTES:
                self._records[place] = stored
            elif stored:  # one that is there already is kept current by the changes
                self._records.setdefault(place, stored)
        return self._long.decode(place, stored)

    async def _look_up(self, find: Callable[[], _T | None]) -> _T | None:
        """Runs `find` on the copy, catching up first if it finds nothing or the copy is old."""
        if not (find() and time.monotonic() - self._whole_at < TRUST_SECONDS):
            try:
                await self.catch_up()
            except RedisError:
                if not (find() and self.usable):
                    raise
        return find()

    async def _read_changes(self, block: int | None) -> bool:
        """Applies new changes, waiting up to `block` milliseconds for one.

        It returns False if some may be missing: they were trimmed, or Redis has other data now.
        """
        if (cursor := self._cursor) is None:
            return False
        asked, batch = time.monotonic(), self._redis.pipeline(transaction=False)
        batch.xrange(redis_keys.CHANGES, cursor, cursor)
        batch.xread({redis_keys.CHANGES: cursor}, CHANGES_KEPT, block)
        last_applied, streams = await batch.execute()
        changes = streams[0][1] if streams else []
        if len(changes) == CHANGES_KEPT or not (last_applied or cursor == _START):
            self._cursor = None
        if self._cursor is None:
            return False
        for at, change in changes:
            if _order(at) > _order(self._cursor):  # or another reader was quicker
                self._apply(change["place"], change["value"])
                if change["place"].startswith(redis_keys.RECORD):
                    self.on_record(change["place"])
                self._cursor = at
        self._whole_at = max(self._whole_at, asked)
        return True

    async def _reload(self) -> None:
        """Reads the whole copy anew, then applies from the feed what changed meanwhile."""
        async with self._reloading:
            while not await self._read_changes(None):
                newest = await self._redis.xrevrange(redis_keys.CHANGES, count=1)
                names = {*await self._redis.zrange(redis_keys.TENANT_NAMES, 0, -1), *self._tenants}
                places = iter([*(redis_keys.TENANT + name for name in names), *self._records])
                while page := list(itertools.islice(places, 1000)):
                    for place, value in zip(page, await self._redis.mget(page), strict=True):
                        self._apply(place, value)
                self._cursor = newest[0][0] if newest else _START
                self.on_record(None)

    def _apply(self, place: str, value: str | None) -> None:
        if place.startswith(redis_keys.RECORD):
            if value:
                self._records[place] = value
            else:
                self._records.pop(place, None)
            return
        name = place.removeprefix(redis_keys.TENANT)
        for key in self._tenants.pop(name, Tenant(name)).keys:
            del self._keys[key.hash]
        if value and not (tenant := Tenant.decode(value, name)).deleted:
            self._tenants[name] = tenant
            self._keys |= {key.hash: (tenant, key) for key in tenant.keys}
        self.on_tenant(name)


def _order(stream_id: str) -> tuple[int, ...]:
    return tuple(map(int, stream_id.split("-")))
