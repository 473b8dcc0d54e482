"""In the background, the registry plans stored adapters anew and frees unused files."""

import asyncio
import logging
from collections.abc import Callable

from lorafleet.registry.errors import Refusal, StoreAway, StoreDamage
from lorafleet.registry.management.service import Registry

log = logging.getLogger(__name__)

# A request that looked a name up just before its deletion has this long to lease the files.
GRACE_SECONDS = 5.0
LEASE_SECONDS = 5.0
# Going back to yesterday's flags needs no planning.
PACKED_KEPT_SECONDS = 24 * 3600.0


async def plan_all(registry: Registry, goes_on: Callable[[], bool] = lambda: True) -> bool:
    """Gives every stored version a plan under today's flags, so that metrics show it.

    It stops early once `goes_on` returns False, and returns whether no version was left without.
    """
    whole = True
    async for rows in registry.catalogue.census(registry.deployment.fingerprint):
        for key in {key for *_, key, summary in rows if summary is None}:
            if not goes_on():
                return False
            try:
                await registry.plans.summarise(key)
            except (StoreDamage, Refusal, OSError) as error:
                log.error("Cannot plan %s again: %s", key, error)
                whole = False
    return whole


async def collect(registry: Registry, grace: float = GRACE_SECONDS) -> None:
    """Removes the files that no version uses, and that no request or backup has leased."""
    catalogue, failure = registry.catalogue, None
    for key in await catalogue.marked(grace):
        if await catalogue.is_leased(key):
            continue
        async with catalogue.locked(key) as confirm_lock:
            if await catalogue.is_used(key):
                await catalogue.unmark(key)
            elif await catalogue.is_marked(key, grace) and not await catalogue.is_leased(key):
                await confirm_lock()
                try:
                    await asyncio.to_thread(registry.store.remove, key)
                except StoreAway as error:  # it must not keep the others from being freed
                    failure = error
                else:
                    await catalogue.forget(key)
    if failure:
        raise failure


async def collect_packed(registry: Registry, kept: float = PACKED_KEPT_SECONDS) -> None:
    """Removes the packed forms of fingerprints that no deployment has had for `kept` seconds."""
    catalogue = registry.catalogue
    for fingerprint in await catalogue.idle_fingerprints(kept):
        if fingerprint == registry.deployment.fingerprint:
            continue
        async for rows in catalogue.census(fingerprint):
            for key in {key for *_, key, summary in rows if summary}:
                async with catalogue.locked(key):
                    if fingerprint not in await catalogue.idle_fingerprints(kept):
                        return  # a deployment has come back to it
                    await asyncio.to_thread(registry.store.remove, key, fingerprint)
                    await catalogue.drop_summary(key, fingerprint)
        await catalogue.forget_fingerprint(fingerprint)
        log.info("Removed the packed forms of the fingerprint %s.", fingerprint)
