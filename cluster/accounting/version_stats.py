"""Counts each version's calls, errors and latencies by the minute, so that a canary can be judged.

A version has one hash in Redis, with a field for each minute of the day that the next day reuses.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec

from lorafleet.cluster.accounting.batches import BatchWriter
from lorafleet.cluster.accounting.tally import CANCELLED, OK, UsageTally
from lorafleet.cluster.common.turns import pause
from lorafleet.registry.storage import redis_keys

FLUSH_SECONDS = 0.5
MINUTES = 1440
_RATIO = 1.05  # between two buckets of a histogram, so a percentile is within 2.5%
_VERSIONS_AT_ONCE = 128

# A call can end after its version was deleted, and must not bring the hash back.
_ADD_ROW = f"""
local users, name, place, minute, added = unpack(row)
if redis.call('sismember', users, name) == 1 then
    local field = minute % {MINUTES}
    local stored = cjson.decode(redis.call('hget', place, field) or '[0]')
    local counts = stored[1] == minute and stored[2] or {{}}
    for what, count in pairs(added) do counts[what] = (counts[what] or 0) + count end
    redis.call('hset', place, field, cjson.encode({{minute, counts}}))
    redis.call('expire', place, {60 * MINUTES})
end
"""
# Returns the sums of the first few versions: it stops early, so that Redis is not held up.
_SUM = f"""
local first, last, sums, read = tonumber(ARGV[1]), tonumber(ARGV[2]), {{}}, 0
for i, place in ipairs(KEYS) do
    if read > {MINUTES // 4} then break end
    sums[i] = {{}}
    for minute = first, redis.call('exists', place) == 1 and last or 0 do
        local stored = cjson.decode(redis.call('hget', place, minute % {MINUTES}) or '[0]')
        for what, count in pairs(stored[1] == minute and stored[2] or {{}}) do
            sums[i][what] = (sums[i][what] or 0) + count
        end
        read = read + 1
    end
end
return cjson.encode(sums)
"""


class VersionStats:
    """Collects one router's counts in memory, and adds them to all routers' in batches."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._writer = BatchWriter(redis, redis_keys.STATS_BATCH, 3600, _ADD_ROW)
        self._counts: defaultdict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)

    def record(self, tally: UsageTally, adapter_key: str) -> None:
        assert tally.adapter is not None
        counts = self._counts[adapter_key, tally.adapter, _minute()]
        counts["requests"] += 1
        counts["errors"] += tally.outcome not in (OK, CANCELLED)
        for name, seconds in _latencies(tally).items():
            if seconds is not None:
                counts[f"{name} {round(math.log(max(seconds, 1e-6), _RATIO))}"] += 1

    async def flush(self) -> None:
        if self._counts or self._writer.unconfirmed:
            await self._writer.flush(self._take)

    async def read(self, name: str, keys: Mapping[int, str], minutes: int) -> list[dict[str, Any]]:
        """Returns a row for each version's number and adapter key. This minute counts as one."""
        await self.flush()
        numbers, last = [*keys], _minute()
        rows: list[dict[str, Any]] = []
        while rest := numbers[len(rows) : len(rows) + _VERSIONS_AT_ONCE]:
            places = [redis_keys.stats(keys[number], name) for number in rest]
            sums = await self._redis.eval(_SUM, len(places), *places, last - minutes + 1, last)
            for number, counts in zip(rest, msgspec.json.decode(sums), strict=False):
                rows.append({"version": number} | _summary(counts or {}))
                await pause()
        return rows

    def _take(self) -> list[Any]:
        taken, self._counts = self._counts, defaultdict(Counter)
        return [
            (redis_keys.USERS + key, name, redis_keys.stats(key, name), minute, counts)
            for (key, name, minute), counts in taken.items()
        ]


def _minute() -> int:
    return int(time.time() // 60)


def _latencies(tally: UsageTally) -> dict[str, float | None]:
    return {"first": tally.first_token_seconds, "each": tally.seconds_per_token}


def _summary(counts: dict[str, int]) -> dict[str, Any]:
    return {
        "requests": counts.get("requests", 0),
        "errors": counts.get("errors", 0),
        "first_token_seconds": _percentiles(counts, "first "),
        "seconds_per_token": _percentiles(counts, "each "),
    }


def _percentiles(counts: dict[str, int], prefix: str) -> dict[str, float | None]:
    buckets = {int(k.removeprefix(prefix)): n for k, n in counts.items() if k.startswith(prefix)}

    def percentile(share: float) -> float | None:
        left = share * sum(buckets.values())
        for bucket in sorted(buckets):
            if (left := left - buckets[bucket]) <= 0:
                return float(f"{_RATIO**bucket:.3g}")
        return None

    return {"p50": percentile(0.5), "p95": percentile(0.95)}
