"""What each tenant has used, by day and version. Every call is counted once.

lorafleet:days:TENANT         sorted set of the days, in UTC, on which it used something
lorafleet:usage:TENANT:DAY    hash: ADAPTER@VERSION:COUNT → number
"""

import asyncio
import datetime
import uuid
from collections import Counter, defaultdict
from typing import Any

import msgspec

from lorafleet.cluster.accounting.tally import OK, UsageTally

FLUSH_SECONDS = 0.1
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "total_tokens")

# A batch whose reply was lost is sent again, and its number keeps it from counting twice.
_ADD = """
if tonumber(redis.call('get', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return end
for _, row in ipairs(cjson.decode(ARGV[2])) do
    local tenant, day, field, number = unpack(row)
    redis.call('zadd', 'lorafleet:days:' .. tenant, 0, day)
    redis.call('hincrby', 'lorafleet:usage:' .. tenant .. ':' .. day, field, number)
end
redis.call('set', KEYS[1], ARGV[1], 'ex', 7 * 86400)
"""


class UsageLedger:
    def __init__(self, redis: Any) -> None:
        self._redis, self._mark = redis, f"lorafleet:ledger:{uuid.uuid4().hex}"
        self._pending: Counter[tuple[str, str, str]] = Counter()
        self._number, self._unconfirmed = 0, b""
        self._flushing = asyncio.Lock()

    def add(self, tenant_id: str, tally: UsageTally) -> None:
        """A call that was refused, or that ended before it had a token, costs nothing."""
        if tally.outcome == OK or tally.first_token is not None:
            day = datetime.datetime.now(datetime.UTC).date().isoformat()
            model = f"{tally.adapter or ''}@{tally.version or ''}"
            numbers = (1, tally.prompt_tokens, tally.cached_tokens, tally.completion_tokens)
            for count, number in zip(COUNTS, numbers, strict=False):
                self._pending[tenant_id, day, f"{model}:{count}"] += number

    async def flush(self) -> None:
        """What Redis does not take is kept for the next time."""
        async with self._flushing:
            for _ in range(2):  # a batch that may have been lost, then what has come since
                if self._pending and not self._unconfirmed:
                    rows = [(*place, str(number)) for place, number in self._pending.items()]
                    self._number, self._unconfirmed = self._number + 1, msgspec.json.encode(rows)
                    self._pending.clear()
                if self._unconfirmed:
                    await self._redis.eval(_ADD, 1, self._mark, self._number, self._unconfirmed)
                    self._unconfirmed = b""

    def unwritten(self) -> str:
        """For the log of a router that stops while Redis is away."""
        rows = msgspec.json.encode([(*place, number) for place, number in self._pending.items()])
        return (
            f"Usage not sent: {rows.decode()}. Not confirmed: {self._unconfirmed.decode() or []}."
        )

    async def rows(
        self, tenant_id: str, start: datetime.date, end: datetime.date
    ) -> list[dict[str, Any]]:
        """Both days are included. It waits for what the other routers are about to write."""
        await asyncio.sleep(2 * FLUSH_SECONDS)
        await self.flush()
        rows = []
        for day in await self._redis.zrangebylex(
            f"lorafleet:days:{tenant_id}", f"[{start}", f"[{end}"
        ):
            models: defaultdict[tuple[str, int], dict[str, int]] = defaultdict(dict)
            stored = await self._redis.hgetall(f"lorafleet:usage:{tenant_id}:{day}")
            for field, number in stored.items():
                model, _, count = field.rpartition(":")
                adapter, _, version = model.partition("@")
                models[adapter, int(version or 0)][count] = int(number)
            for (adapter, version), counts in sorted(models.items()):
                counts["total_tokens"] = counts["prompt_tokens"] + counts["completion_tokens"]
                row = {"day": day, "adapter": adapter or None, "version": version or None}
                rows.append(row | {count: counts[count] for count in COUNTS})
        return rows
