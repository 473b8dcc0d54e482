"""Quotas limit a tenant's running calls and its tokens a minute, across all routers.

Redis holds each tenant's running calls and a token bucket that fills within a minute.
"""

import asyncio
import contextlib
import math
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from redis import RedisError

from lorafleet.cluster.accounting.batches import BatchWriter
from lorafleet.cluster.accounting.tally import UsageTally
from lorafleet.cluster.common.errors import ApiError
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.tenant_record import Tenant

LAPSE_SECONDS = 10
_RENEW_SECONDS = 1.0
_SECOND_LOOK_SECONDS = 0.05  # a client's last call may just have ended, and not yet be settled

_SHARED = """
local clock = redis.call('time')
local now = clock[1] + clock[2] / 1e6
local left, at = unpack(redis.call('hmget', bucket, 'left', 'at'))
left = left and math.min(rate, left + math.max(0, now - at) * rate / 60) or rate
local function spend(tokens)
    if rate > 0 then
        redis.call('hset', bucket, 'left', left - tokens, 'at', now)
        redis.call('expire', bucket, math.ceil((rate - left + tokens) / rate * 60) + 1)
    end
end
local function hold(call)
    redis.call('zadd', running, now + lapse, call)
    redis.call('expire', running, lapse)
end
"""
# Returns 0 to admit, -1 if too many calls run, or else the seconds until there are tokens enough.
_ADMIT = f"""
local running, bucket, call = KEYS[1], KEYS[2], ARGV[3]
local lapse, rate = tonumber(ARGV[1]), tonumber(ARGV[2])
local most, tokens = tonumber(ARGV[4]), tonumber(ARGV[5])
{_SHARED}
local wanted = math.min(tokens + 1, rate)
if rate > 0 and left < wanted then return math.ceil((wanted - left) / rate * 60) end
if most > 0 then
    redis.call('zremrangebyscore', running, '-inf', now)
    if redis.call('zcard', running) >= most then return -1 end
    hold(call)
end
spend(tokens)
return 0
"""
_SETTLE_ROW = f"""
local running, bucket, lapse, rate, held, ended, owed = unpack(row)
{_SHARED}
for _, call in ipairs(held) do hold(call) end
for _, call in ipairs(ended) do redis.call('zrem', running, call) end
if owed ~= 0 then spend(owed) end
"""


@dataclass(eq=False)
class _Call:
    """This is one running call. `charged` is how many of its tokens have been passed on."""

    tally: UsageTally
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    charged: int = 0
    placed: bool = True  # among the running; a request that is admitted twice takes one place

    @property
    def owed(self) -> int:
        """Returns the tokens yet to be charged. Below zero, they are to be paid back."""
        if self.tally.was_refused:
            return -self.charged
        return self.tally.prompt_tokens + self.tally.completion_tokens - self.charged


@dataclass
class _Unsettled:
    """Holds what this router has yet to tell Redis about one tenant."""

    running: set[_Call] = field(default_factory=set)
    ended: list[str] = field(default_factory=list)
    owed: int = 0
    unconfirmed: int = 0  # tokens in the batch that is on its way
    renewed: float = field(default_factory=time.monotonic)


class Quotas:
    """Admits one router's calls under the shared quotas, and charges them as they run.

    A running call lapses unless its router renews it, so a dead router holds no place for long.
    """

    def __init__(self, redis: Any, mirror: Mirror) -> None:
        self._redis, self._mirror, self._admit = redis, mirror, redis.register_script(_ADMIT)
        self._unsettled: dict[str, _Unsettled] = {}
        self._writer = BatchWriter(redis, redis_keys.QUOTA_BATCH, 3600, _SETTLE_ROW)
        self._woken = asyncio.Event()

    async def admit(self, tenant: Tenant, tally: UsageTally, stack: contextlib.ExitStack) -> None:
        """Raises a 429, or counts the call against the quota until `stack` closes.

        If it is then refused before any work, as by a full queue, its tokens are paid back.
        """
        most, rate = tenant.quota.concurrent_requests, tenant.quota.tokens_per_minute
        if most is None and rate is None:
            return
        call = _Call(tally, placed=most is not None)
        stack.callback(self._end, tenant.id, call)  # the client may leave while Redis is asked
        if wait := await self._ask(tenant, call):
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
            wait = await self._ask(tenant, call)
        if wait < 0:
            message = f"This tenant may have {most} requests running. Wait for one to end."
            raise ApiError(429, "concurrency_limit_exceeded", message)
        if wait:
            message = f"This tenant may use {rate} tokens a minute. Try again in {wait} s."
            raise ApiError(429, "rate_limit_exceeded", message, retry_after=wait)
        self._of(tenant.id).running.add(call)

    async def follow(self) -> None:
        """Settles when a call ends, or after a second. Call it again and again."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RENEW_SECONDS):
                await self._woken.wait()
        self._woken.clear()
        await self.settle()

    async def settle(self) -> None:
        """Renews the running calls, frees the ended ones, and charges the tokens made so far."""
        await self._writer.flush(self._take)
        if not self._writer.unconfirmed:
            self._confirm()

    def _take(self) -> list[Any]:
        self._confirm()
        rows, now = [], time.monotonic()
        for tenant_id, own in self._unsettled.items():
            if own.ended or now - own.renewed >= _RENEW_SECONDS / 2:
                quota = self._mirror.known(tenant_id).quota
                for call in own.running:
                    own.owed += call.owed
                    call.charged += call.owed
                held = [call.id for call in own.running if call.placed]
                rate = quota.tokens_per_minute or 0
                rows.append((*_places(tenant_id), LAPSE_SECONDS, rate, held, own.ended, own.owed))
                own.ended, own.unconfirmed, own.owed, own.renewed = [], own.owed, 0, now
        return rows

    def _confirm(self) -> None:
        """Notes that Redis has the last batch, and forgets the tenants that owe nothing more."""
        for tenant_id, own in list(self._unsettled.items()):
            own.unconfirmed = 0
            if not (own.running or own.ended or own.owed):
                del self._unsettled[tenant_id]

    async def _ask(self, tenant: Tenant, call: _Call) -> int:
        """Returns what _ADMIT does. While Redis is away, it judges by this router's calls alone."""
        most, rate = tenant.quota.concurrent_requests or 0, tenant.quota.tokens_per_minute or 0
        try:
            async with self._mirror.patience():
                wait: int = await self._admit(
                    _places(tenant.id), [LAPSE_SECONDS, rate, call.id, most, call.owed]
                )
        except RedisError:  # each router then holds the tenant to its quota by itself
            own = self._of(tenant.id)
            spent = own.owed + own.unconfirmed + sum(running.owed for running in own.running)
            if rate and spent > 0 and (short := spent + call.owed + 1 - rate) > 0:
                return math.ceil(short / rate * 60)
            return -1 if most and sum(running.placed for running in own.running) >= most else 0
        call.charged = call.owed * (wait == 0)
        return wait

    def _end(self, tenant_id: str, call: _Call) -> None:
        own = self._of(tenant_id)
        if call in own.running:
            own.running.remove(call)
            own.owed += call.owed
        own.ended.append(call.id)
        self._woken.set()

    def _of(self, tenant_id: str) -> _Unsettled:
        return self._unsettled.setdefault(tenant_id, _Unsettled())


def _places(tenant_id: str) -> list[str]:
    return [redis_keys.RUNNING + tenant_id, redis_keys.BUCKET + tenant_id]
