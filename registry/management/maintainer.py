"""One router at a time does the catalogue's maintenance: the one that holds a lease on it.

Collecting has one lease for the whole catalogue. Planning has one for each fingerprint, since two
deployments share a Redis during an upgrade, and each needs its own plans. A lease only saves work.
The files' locks keep two routers safe from each other, so one that loses it may finish its step.
"""

import math
import time
import uuid
from typing import Any

from lorafleet.registry.management import maintenance
from lorafleet.registry.management.inventory import Inventory
from lorafleet.registry.management.service import Registry
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.mirror import AWAY_SECONDS, TRUST_SECONDS, Mirror

RENEW_SECONDS = 1.0
LEASE_SECONDS = 5.0
PLAN_SECONDS = 60.0
PACKED_SECONDS = 3600.0

# It always begins with a write, so every router soon learns of a Redis that takes none.
_RENEW = """
local held = {}
for i, lease in ipairs(KEYS) do
    redis.call('set', lease, ARGV[1], 'nx')
    held[i] = redis.call('get', lease) == ARGV[1] and redis.call('pexpire', lease, ARGV[2]) or 0
end
return held
"""
_RELEASE = """
for _, lease in ipairs(KEYS) do
    if redis.call('get', lease) == ARGV[1] then redis.call('del', lease) end
end
"""


class Maintainer:
    """This is one router's part in the maintenance. Its methods are called periodically."""

    def __init__(self, registry: Registry, mirror: Mirror, inventory: Inventory) -> None:
        self._inventory = inventory
        self._registry, self._mirror, self._id = registry, mirror, uuid.uuid4().hex
        self._redis: Any = registry.catalogue.redis
        self._planning = redis_keys.PLANNER + registry.deployment.fingerprint
        self._held_until = {redis_keys.COLLECTOR: -math.inf, self._planning: -math.inf}
        self._written_at = self._plan_due = self._packed_due = -math.inf

    @property
    def writes_lately(self) -> bool:
        """Says whether Redis has taken a write within the length of outage that is ridden out."""
        return time.monotonic() - self._written_at < AWAY_SECONDS + TRUST_SECONDS

    async def renew(self) -> None:
        """Extends the leases that this router holds, and takes those that nobody does."""
        asked, leases = time.monotonic(), [*self._held_until]
        arguments = self._id, int(1000 * LEASE_SECONDS)
        held = await self._redis.eval(_RENEW, len(leases), *leases, *arguments)
        for lease, ours in zip(leases, held, strict=True):
            self._held_until[lease] = asked + LEASE_SECONDS if ours else -math.inf
        self._written_at = asked

    async def release(self) -> None:
        """Gives the leases up, so that another router need not wait for them to end."""
        self._held_until = dict.fromkeys(self._held_until, -math.inf)
        await self._redis.eval(_RELEASE, len(self._held_until), *self._held_until, self._id)

    async def collect(self) -> None:
        """Frees the files of deleted tenants and versions, if that is this router's turn."""
        if self._holds(redis_keys.COLLECTOR):
            await TenantAdmin(self._registry.catalogue).purge()
            # After an outage, running requests get time to lease their files again.
            if self._mirror.seconds_in_reach > maintenance.GRACE_SECONDS:
                await maintenance.collect(self._registry)

    async def collect_packed(self) -> None:
        """Frees the packed forms of earlier flags, if that is due and this router's turn."""
        if self._holds(redis_keys.COLLECTOR) and time.monotonic() > self._packed_due:
            self._packed_due = time.monotonic() + PACKED_SECONDS
            await maintenance.collect_packed(self._registry)

    async def plan(self) -> None:
        """Plans the versions that lack a plan, if that is due and this router's turn."""
        if self._holds(self._planning) and time.monotonic() > self._plan_due:
            self._plan_due = time.monotonic() + PLAN_SECONDS
            if not await self._inventory.all_planned():
                await maintenance.plan_all(self._registry, lambda: self._holds(self._planning))

    def _holds(self, lease: str) -> bool:
        return time.monotonic() < self._held_until[lease]
