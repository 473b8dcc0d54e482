"""The usage ledger says what each tenant has used, by day and version, for billing."""

import asyncio
import datetime
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from lorafleet.cluster.accounting.batches import BatchWriter
from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.common.turns import pause
from lorafleet.registry.storage import redis_keys

FLUSH_SECONDS = 0.1
RUNNING_SECONDS = 0.5  # between two counts of a running call
_SCAN = "return cjson.encode(redis.call('hscan', KEYS[1], ARGV[1], 'count', 512))"
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "total_tokens")
_ADD_ROW = f"""
local tenant, day, field, number = unpack(row)
redis.call('zadd', '{redis_keys.DAYS}' .. tenant, 0, day)
redis.call('hincrby', '{redis_keys.USAGE}' .. tenant .. ':' .. day, field, number)
"""


class UsageLedger:
    """Collects one router's usage in memory and adds it to Redis in batches, each call once."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._writer = BatchWriter(redis, redis_keys.USAGE_BATCH, 7 * 86400, _ADD_ROW)
        self._pending: Counter[tuple[str, str, str]] = Counter()
        self._running: dict[int, tuple[str, UsageTally]] = {}  # by the id() of the tally
        self._counted: dict[int, tuple[int, ...]] = {}  # what of each has been added already
        self._running_due = 0.0

    def follow(self, tenant_id: str, tally: UsageTally) -> None:
        """Counts a call as it runs, so a router that is killed loses little. End it with `add`."""
        self._running[id(tally)] = tenant_id, tally

    def add(self, tenant_id: str, tally: UsageTally) -> None:
        """Counts what is left of a call that has ended."""
        self._count(tenant_id, tally)
        self._running.pop(id(tally), None)
        self._counted.pop(id(tally), None)

    async def flush(self) -> None:
        """Sends the new usage. What Redis does not take is kept for the next time."""
        if (now := time.monotonic()) >= self._running_due:
            self._running_due = now + RUNNING_SECONDS
            for tenant_id, tally in self._running.values():
                self._count(tenant_id, tally)
        if self._pending or self._writer.unconfirmed:
            await self._writer.flush(self._take)

    def unwritten(self) -> str:
        """Describes the usage that Redis may lack, for the log of a router that has to stop."""
        rows = msgspec.json.encode([(*place, number) for place, number in self._pending.items()])
        unconfirmed = self._writer.unconfirmed.decode() or "[]"
        return f"Usage not sent: {rows.decode()}. Not confirmed: {unconfirmed}."

    async def rows(
        self, tenant_id: str, start: datetime.date, end: datetime.date
    ) -> list[dict[str, Any]]:
        """Returns a tenant's usage by day and version, from `start` to `end` inclusive.

        It first waits for what the other routers are about to write.
        """
        await asyncio.sleep(2 * FLUSH_SECONDS)
        await self.flush()
        rows = []
        for day in await self._redis.zrangebylex(
            redis_keys.DAYS + tenant_id, f"[{start}", f"[{end}"
        ):
            models: defaultdict[tuple[str, int], dict[str, int]] = defaultdict(dict)
            async for field, number in self._fields(f"{redis_keys.USAGE}{tenant_id}:{day}"):
                model, _, count = field.rpartition(":")
                adapter, _, digits = model.partition("@")
                models[adapter, int(digits or 0)][count] = int(number)
            for (adapter, version), counts in sorted(models.items()):
                counts["total_tokens"] = counts["prompt_tokens"] + counts["completion_tokens"]
                row = {"day": day, "adapter": adapter or None, "version": version or None}
                rows.append(row | {count: counts[count] for count in COUNTS})
                await pause()
        return rows

    async def _fields(self, place: str) -> AsyncIterator[tuple[str, str]]:
        """Yields a hash's items, read in small pages. JSON is far quicker to parse than RESP."""
        cursor: str | None = None
        while cursor != "0":
            cursor, flat = msgspec.json.decode(await self._redis.eval(_SCAN, 1, place, cursor or 0))
            for item in zip(*[iter(flat)] * 2, strict=True):
                yield item
            await pause()

    def _count(self, tenant_id: str, tally: UsageTally) -> None:
        """Adds what a call has used since it was last counted. Before a token, that is nothing."""
        numbers = (1, tally.prompt_tokens, tally.cached_tokens, tally.completion_tokens)
        before = self._counted.get(id(tally), (0, 0, 0, 0))
        if numbers != before and (tally.outcome == OK or tally.first_token is not None):
            day = datetime.datetime.now(datetime.UTC).date().isoformat()
            model = f"{tally.adapter or ''}@{tally.version or ''}"
            for count, number, counted in zip(COUNTS, numbers, before, strict=False):
                self._pending[tenant_id, day, f"{model}:{count}"] += number - counted
            self._counted[id(tally)] = numbers

    def _take(self) -> list[Any]:
        pending, self._pending = self._pending, Counter()
        return [(*place, str(number)) for place, number in pending.items()]
