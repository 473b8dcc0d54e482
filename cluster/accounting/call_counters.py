"""Counts of finished calls. Each router adds its own to totals in Redis, which only ever grow."""

import asyncio
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from lorafleet.cluster.accounting.tally import UsageTally
from lorafleet.cluster.common.logs import note
from lorafleet.replicas.counters import Durations

FLUSH_SECONDS = 1.0
MAX_COUNTED = 1000  # adapter versions with series of their own; the rest share their tenant's OTHER
OTHER = "(other)"  # no adapter can have this name
EXPIRY_SECONDS = 3600

Row = tuple[str, str, str]  # tenant, adapter and version; the last two are empty for the base
CLUSTER: Row = ("", "", "")  # holds what is not counted by tenant

# A batch whose reply was lost is sent again, and its number keeps it from counting twice.
_ADD = """
local totals, own, last = KEYS[1], KEYS[2], KEYS[3]
local number, expiry, limit = ARGV[1], ARGV[2], tonumber(ARGV[3])
if tonumber(redis.call('get', last) or 0) >= tonumber(number) then return end
local now = tonumber(redis.call('time')[1])
for _, entry in ipairs(cjson.decode(ARGV[4])) do
    local row, overflow = entry[1], entry[2]
    if row ~= overflow and redis.call('sismember', own, row) == 0 then
        if redis.call('scard', own) < limit then redis.call('sadd', own, row)
        else row = overflow end
    end
    local counts = cjson.decode(redis.call('hget', totals, row) or '{}')
    for name, count in pairs(entry[3]) do counts[name] = (counts[name] or 0) + count end
    counts.used = now
    redis.call('hset', totals, row, cjson.encode(counts))
end
redis.call('set', last, number, 'ex', expiry)
redis.call('expire', totals, expiry)
redis.call('expire', own, expiry)
"""


class CallCounters:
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
        self.prefix = f"lorafleet:live:{cluster}:meters"
        self._own_rows = f"{self.prefix}:adapters"
        self._last_batch = f"{self.prefix}:router:{uuid.uuid4().hex}"
        self._counts: defaultdict[Row, Counter[str]] = defaultdict(Counter)
        self._durations: defaultdict[str, Durations] = defaultdict(Durations)
        self._number, self._batch = 0, b""
        self._flushing = asyncio.Lock()

    def record(self, tally: UsageTally, partial: bool = False) -> None:
        """Call it once for each call, when that has ended. It does not wait for Redis."""
        counts = self._counts[tally.tenant, tally.adapter or "", str(tally.version or "")]
        counts[f"requests {tally.outcome}"] += 1
        if partial:
            counts["partial_requests"] += 1
        counts["prompt_tokens"] += tally.prompt_tokens
        counts["cached_tokens"] += tally.cached_tokens
        counts["completion_tokens"] += tally.completion_tokens
        if tally.first_token is not None and tally.last_token is not None:
            self._durations["time_to_first_token"].add(tally.first_token - tally.arrived)
            self._durations["request_duration"].add(tally.last_token - tally.arrived)
            if (gaps := tally.completion_tokens / tally.choices - 1) >= 1:
                gap = (tally.last_token - tally.first_token) / gaps
                self._durations["time_per_output_token"].add(gap)
        note(tenant=tally.tenant, adapter=tally.adapter, version=tally.version)
        note(prompt_tokens=tally.prompt_tokens, completion_tokens=tally.completion_tokens)
        note(outcome=tally.outcome)

    async def flush(self) -> None:
        """What Redis does not take is kept for the next time."""
        async with self._flushing:
            await self._send()
            if more := self._retries() - self._retries_counted:
                self._counts[CLUSTER]["retries"] += more
                self._retries_counted += more
            if self._counts:
                self._number, self._batch = self._number + 1, self._take()
                await self._send()

    async def totals(self) -> dict[Row, dict[str, float]]:
        """Every router's counts, by row. `used` is when the row last grew, on Redis's clock."""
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

    def _take(self) -> bytes:
        rows: dict[Row, dict[str, float]] = {row: {**of} for row, of in self._counts.items()}
        for name, durations in self._durations.items():
            rows.setdefault(CLUSTER, {}).update(flatten_durations(name, durations))
        self._counts.clear()
        self._durations.clear()
        return msgspec.json.encode(
            [(_field(row), _field(_overflow(row)), counts) for row, counts in rows.items()]
        )

    async def _send(self) -> None:
        if self._batch:
            arguments = (self._number, EXPIRY_SECONDS, self._limit, self._batch)
            keys = (self.prefix, self._own_rows, self._last_batch)
            await self._redis.eval(_ADD, len(keys), *keys, *arguments)
            self._batch = b""


def flatten_durations(name: str, durations: Durations) -> dict[str, float]:
    buckets = {f"{name} {bucket}": count for bucket, count in enumerate(durations.counts)}
    return {f"{name} seconds": durations.seconds, **buckets}


def _field(row: Row) -> str:
    return msgspec.json.encode(row).decode()


def _overflow(row: Row) -> Row:
    tenant, adapter, _ = row
    return (tenant, OTHER, "") if adapter else row
