"""The inventory is a router's list of every stored version, with its standing under today's flags.

It reads the catalogue once, and then only the records that the change feed names. So metrics and
maintenance cost little however many versions there are.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from lorafleet.registry.management.barred import Standing, standings
from lorafleet.registry.management.service import Registry
from lorafleet.registry.storage import redis_client, redis_keys
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.record import Record

_PAGE = 1000
# A new plan is not in the change feed, so names that lack one are read again, this many at a time.
UNPLANNED_AT_ONCE = 5000


class Inventory:
    """Keeps the list current. It takes the mirror's `on_record`."""

    def __init__(self, registry: Registry, mirror: Mirror) -> None:
        self._registry, self._mirror = registry, mirror
        self._tenants: dict[str, dict[str, tuple[Standing, ...]]] = {}  # by id, and then by name
        self._whole = False  # nothing has changed but the records in `_changed`
        self._changed: set[str] = set()  # by their Redis keys
        self._unplanned: dict[str, None] = {}  # likewise; those read longest ago come first
        self._listed: list[Standing] | None = None
        self._pools: Sequence[int] = ()  # that the standings were judged by
        self._reading = asyncio.Lock()
        mirror.on_record = self._note

    async def versions(self) -> list[Standing]:
        """Returns every version as of now, by tenant, name and number. Do not change the list."""
        await self._refresh()
        if self._listed is None:
            tenants = (self._tenants[tenant] for tenant in sorted(self._tenants))
            self._listed = [one for own in tenants for name in sorted(own) for one in own[name]]
        return self._listed

    async def all_planned(self) -> bool:
        await self._refresh()
        return not self._unplanned

    async def keep_up(self) -> None:
        """Reads ahead what would hold up a caller. Otherwise it asks Redis nothing."""
        behind = len(self._changed) > _PAGE or len(self._unplanned) > UNPLANNED_AT_ONCE
        if behind or not self._whole:
            await self._refresh()

    def _note(self, place: str | None) -> None:
        if place is None:
            self._whole = False
        else:
            self._changed.add(place)

    def _follow_pools(self) -> None:
        """Notes as changed the records that the pools' new sizes may judge otherwise.

        A pool that goes by memory has no size while no pipeline is ready, and may get another.
        """
        footprints, before = self._registry.footprints, self._pools
        self._pools = footprints.pools()
        if not self._pools or self._pools == before:
            return
        exceeds: dict[int, bool] = {}  # equal summaries are mostly one object
        for one in (v for names in self._tenants.values() for own in names.values() for v in own):
            if one.summary and id(one.summary) not in exceeds:
                exceeds[id(one.summary)] = bool(footprints.too_large(one.summary))
            if exceeds.get(id(one.summary)) or one.objection:
                self._changed.add(redis_keys.record(one.tenant, one.name))

    async def _refresh(self) -> None:
        with redis_client.waiting(self._mirror.patience_seconds):
            await self._mirror.catch_up()
            async with self._reading:
                self._follow_pools()
                whole, changed, self._whole, self._changed = self._whole, self._changed, True, set()
                try:
                    await (self._read_changed(changed) if whole else self._read_all())
                except BaseException:  # a cancellation too
                    self._whole &= whole
                    self._changed |= changed
                    raise

    async def _read_all(self) -> None:
        catalogue = self._registry.catalogue
        self._tenants, self._unplanned, self._listed = {}, {}, None
        for tenant in await catalogue.tenants():
            async for page in catalogue.pages(tenant):
                await self._file(tenant, page)

    async def _read_changed(self, changed: set[str]) -> None:
        redis = self._registry.catalogue.redis
        due = iter({*changed, *itertools.islice(self._unplanned, UNPLANNED_AT_ONCE)})
        while places := list(itertools.islice(due, _PAGE)):
            pages: dict[str, dict[str, Record]] = defaultdict(dict)
            for place, stored in zip(places, await redis.mget(places), strict=True):
                tenant, _, name = place.removeprefix(redis_keys.RECORD).partition(":")
                pages[tenant][name] = Record.decode(stored)
            for tenant, page in pages.items():
                await self._file(tenant, page)
        # The records of a deleted tenant are removed without a word in the change feed.
        for tenant in [one for one in self._tenants if not self._mirror.exists(one)]:
            if not await redis.exists(redis_keys.NAMES + tenant):
                await self._file(tenant, dict.fromkeys(self._tenants[tenant], Record()))

    async def _file(self, tenant: str, records: Mapping[str, Record]) -> None:
        found: dict[str, list[Standing]] = {name: [] for name in records}
        for one in await standings(self._registry, tenant, records):
            found[one.name].append(one)
        names, self._listed = self._tenants.setdefault(tenant, {}), None
        for name, versions in found.items():
            self._unplanned.pop(place := redis_keys.record(tenant, name), None)
            if not all(one.planned for one in versions):
                self._unplanned[place] = None
            if versions:
                names[name] = tuple(sorted(versions, key=lambda one: one.number))
            else:
                names.pop(name, None)
        if not names:
            del self._tenants[tenant]
