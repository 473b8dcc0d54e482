"""The call counters are the totals of finished calls that /metrics shows.

Each router adds its own to totals in Redis, so any router can answer a scrape for all.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from lorafleet.cluster.accounting.batches import BatchWriter
from lorafleet.cluster.accounting.tally import UsageTally
from lorafleet.cluster.common.logs import note
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.tenant_record import name_of
from lorafleet.replicas.counters import Durations

FLUSH_SECONDS = 1.0
MAX_COUNTED = 1000  # adapter versions with series of their own; the rest share their tenant's OTHER
OTHER = "(other)"  # no adapter can have this name
EXPIRY_SECONDS = 3600

# A tenant's id, an adapter and a version; the last two are empty for the base. The id, unlike the
# name, is never used again.
Row = tuple[str, str, str]
CLUSTER: Row = ("", "", "")  # holds what is not counted by tenant

_ADD_ROW = """
local totals, own, field, overflow, limit = KEYS[2], KEYS[3], row[1], row[2], row[4]
if field ~= overflow and redis.call('sismember', own, field) == 0 then
    if redis.call('scard', own) < limit then redis.call('sadd', own, field)
    else field = overflow end
end
local counts = cjson.decode(redis.call('hget', totals, field) or '{}')
for name, count in pairs(row[3]) do counts[name] = (counts[name] or 0) + count end
counts.used = tonumber(redis.call('time')[1])
redis.call('hset', totals, field, cjson.encode(counts))
for _, key in ipairs({totals, own}) do redis.call('expire', key, ARGV[2]) end
"""


class CallCounters:
    """Collects one router's counts in memory, and adds them to the cluster's in batches."""

    def __init__(
        self,
        redis: Any,
        cluster: str,
        retries: Callable[[], int] = lambda: 0,
        limit: int = MAX_COUNTED,
    ) -> None:
        """`retries` gives this router's own count so far."""
        self._redis, self._limit = redis, limit
        self._retries, self._retries_counted = retries, 0
        self.prefix = redis_keys.COUNTERS.format(cluster)
        self._own_rows = self.prefix + redis_keys.OWN_ROWS
        batches = self.prefix + redis_keys.COUNTERS_BATCH
        self._writer = BatchWriter(redis, batches, EXPIRY_SECONDS, _ADD_ROW)
        self._counts: defaultdict[Row, Counter[str]] = defaultdict(Counter)
        self._durations: defaultdict[str, Durations] = defaultdict(Durations)

    def record(self, tally: UsageTally, partial: bool = False) -> None:
        """Counts a call that has ended, and notes it in the request log, without asking Redis."""
        counts = self._counts[tally.tenant, tally.adapter or "", str(tally.version or "")]
        counts[f"requests {tally.outcome}"] += 1
        if partial:
            counts["partial_requests"] += 1
        counts["prompt_tokens"] += tally.prompt_tokens
        counts["cached_tokens"] += tally.cached_tokens
        counts["completion_tokens"] += tally.completion_tokens
        if (first := tally.first_token_seconds) is not None and tally.last_token is not None:
            self._durations["time_to_first_token"].add(first)
            self._durations["request_duration"].add(tally.last_token - tally.arrived)
            note(first_token_seconds=round(first, 4))
        if (gap := tally.seconds_per_token) is not None:
            self._durations["time_per_output_token"].add(gap)
        note(tenant=name_of(tally.tenant), adapter=tally.adapter, version=tally.version)
        note(prompt_tokens=tally.prompt_tokens, completion_tokens=tally.completion_tokens)
        note(outcome=tally.outcome)

    async def flush(self) -> None:
        """Sends the new counts. What Redis does not take is kept for the next time."""
        await self._writer.flush(self._take, self.prefix, self._own_rows)

    async def totals(self) -> dict[Row, dict[str, float]]:
        """Returns all routers' counts by row. `used` is when a row last grew, on Redis's clock."""
        await self.flush()
        batch = self._redis.pipeline().hgetall(self.prefix).expire(self.prefix, EXPIRY_SECONDS)
        stored, *_ = await batch.expire(self._own_rows, EXPIRY_SECONDS).execute()
        return {
            msgspec.json.decode(row, type=Row): msgspec.json.decode(counts)
            for row, counts in stored.items()
        }

    async def drop(self, rows: Collection[Row]) -> None:
        if fields := [*map(_field, rows)]:
            batch = self._redis.pipeline().hdel(self.prefix, *fields)
            await batch.srem(self._own_rows, *fields).execute()

    def _take(self) -> list[Any]:
        if more := self._retries() - self._retries_counted:
            self._counts[CLUSTER]["retries"] += more
            self._retries_counted += more
        rows: dict[Row, dict[str, float]] = {row: {**of} for row, of in self._counts.items()}
        for name, durations in self._durations.items():
            rows.setdefault(CLUSTER, {}).update(flatten_durations(name, durations))
        self._counts.clear()
        self._durations.clear()
        return [(_field(row), _field(_overflow(row)), of, self._limit) for row, of in rows.items()]


def flatten_durations(name: str, durations: Durations) -> dict[str, float]:
    """Turns a histogram into named numbers, which Redis can add up."""
    buckets = {f"{name} {bucket}": count for bucket, count in enumerate(durations.counts)}
    return {f"{name} seconds": durations.seconds, **buckets}


def _field(row: Row) -> str:
    return msgspec.json.encode(row).decode()


def _overflow(row: Row) -> Row:
    """Returns the row that takes this one's counts when too many versions have their own."""
    tenant, adapter, _ = row
    return (tenant, OTHER, "") if adapter else row
