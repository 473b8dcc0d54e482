"""Counts the requests that ended in an error lately, for the operator's view of the cluster.

They are counted by tenant, route and code, so that one tenant's flood hides nobody else's error.
"""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from lorafleet.cluster.accounting.batches import BatchWriter
from lorafleet.cluster.common.turns import pause
from lorafleet.registry.storage import redis_keys

FLUSH_SECONDS = 1.0
MINUTES = 15

_ADD_ROW = f"""
local place, field, latest = unpack(row)
local stored = cjson.decode(redis.call('hget', place, field) or '{{"count": 0}}')
latest.count = latest.count + stored.count
redis.call('hset', place, field, cjson.encode(latest))
redis.call('expire', place, {60 * MINUTES})
"""


class Refused(msgspec.Struct):
    """Counts one tenant's errors of one code on one route. The other fields are the latest's."""

    tenant: str  # its id, since a later tenant may have its name
    route: str
    code: str
    count: int
    time: int
    adapter: str | None
    message: str | None  # as in the log, which has none that could quote a prompt


class Refusals:
    """Collects one router's errors in memory, and adds them to the cluster's in batches."""

    def __init__(self, redis: Any, cluster: str) -> None:
        self._redis, self._prefix = redis, redis_keys.REFUSALS.format(cluster)
        batches = self._prefix + redis_keys.REFUSALS_BATCH
        self._writer = BatchWriter(redis, batches, 3600, _ADD_ROW)
        self._new: dict[str, Refused] = {}

    def record(self, tenant: str, route: str, name: str | None, facts: Mapping[str, Any]) -> None:
        """Counts a tenant's request by the facts of its log line, if it failed.

        `name` is the adapter that its path names. Reads are left out unless the server was at
        fault, since a page that looks for something and finds nothing is no news.
        """
        is_news = not route.startswith("GET ") or facts.get("status", 0) >= 500
        if "error" in facts and is_news:
            adapter = f"{facts['adapter']}@{facts['version']}" if "version" in facts else name
            kind = tenant, route, facts["error"]
            latest = adapter and adapter[:160], facts.get("reason")
            _add(self._new, Refused(*kind, 1, int(time.time()), *latest))

    async def flush(self) -> None:
        if self._new or self._writer.unconfirmed:
            await self._writer.flush(self._take)

    async def recent(self) -> list[Refused]:
        """Returns all routers' errors of the last MINUTES, the latest first."""
        await self.flush()
        found: dict[str, Refused] = {}
        now = int(time.time() // 60)
        for minute in range(now - MINUTES + 1, now + 1):
            for stored in await self._redis.hvals(f"{self._prefix}{minute}"):
                _add(found, msgspec.json.decode(stored, type=Refused))
                await pause()
        return sorted(found.values(), key=lambda one: -one.time)

    def _take(self) -> list[Any]:
        taken, self._new = self._new, {}
        return [(f"{self._prefix}{one.time // 60}", field, one) for field, one in taken.items()]


def _add(counts: dict[str, Refused], later: Refused) -> None:
    field = f"{later.tenant} {later.route} {later.code}"
    later.count += counts[field].count if field in counts else 0
    counts[field] = later
