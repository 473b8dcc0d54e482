"""The registry's background work: planning stored adapters anew, and freeing deleted ones."""

import asyncio
import logging

from lorafleet.registry.errors import Refusal
from lorafleet.registry.service import Registry, StoreDamage
from lorafleet.registry.store import adapter_key

log = logging.getLogger(__name__)

# A request that looked a name up just before its deletion has this long to lease the files.
GRACE_SECONDS = 5.0
LEASE_SECONDS = 5.0


async def plan_all(registry: Registry) -> None:
    """Gives every stored version a plan under today's flags, so that metrics show it."""
    catalogue, fingerprint = registry.catalogue, registry.deployment.fingerprint
    for tenant in await catalogue.tenants():
        async for page in catalogue.pages(tenant):
            versions = (version for record in page.values() for version in record.versions.values())
            keys = list({adapter_key(tenant, version.digest) for version in versions})
            for key, summary in zip(
                keys, await catalogue.summaries(keys, fingerprint), strict=True
            ):
                if summary is None:
                    try:
                        plan, _ = await registry.plan(key)
                    except (StoreDamage, Refusal) as error:
                        log.error("Cannot plan %s again: %s", key, error)
                    else:
                        await catalogue.set_summary(key, fingerprint, plan.summary())


async def collect(registry: Registry, grace: float = GRACE_SECONDS) -> None:
    """Removes the files that no version uses and no request has leased."""
    catalogue = registry.catalogue
    for key in await catalogue.marked(grace):
        async with catalogue.locked(key):
            if await catalogue.is_used(key):
                await catalogue.unmark(key)
            elif key in await catalogue.marked(grace) and not await catalogue.is_leased(key):
                await asyncio.to_thread(registry.store.remove, key)
                await catalogue.forget(key)
