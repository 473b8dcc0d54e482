"""In the background, the registry plans stored adapters anew and frees unused files."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable

from lorafleet.registry.errors import Refusal, StoreAway, StoreDamage, some
from lorafleet.registry.management.barred import survey
from lorafleet.registry.management.service import Registry
from lorafleet.registry.storage.tenant_record import name_of

log = logging.getLogger(__name__)

# A request that looked a name up just before its deletion has this long to lease the files.
GRACE_SECONDS = 5.0
LEASE_SECONDS = 5.0
# Going back to yesterday's flags needs no planning.
PACKED_KEPT_SECONDS = 24 * 3600.0
PLANNING_SECONDS = 20.0  # at a start


async def plan_all(registry: Registry, goes_on: Callable[[], bool] = lambda: True) -> bool:
    """Gives every stored version a plan under today's flags, and warns if those bar any of them.

    It stops early once `goes_on` returns False, and returns whether no version was left without.
    """
    planned, left = await _plan(registry, goes_on)
    if planned:
        await _warn_of_barred(registry)
    return not left


async def review_at_start(registry: Registry, seconds: float = PLANNING_SECONDS) -> None:
    """Plans stored versions for about `seconds`, and warns of those that today's flags bar.

    Thousands would hold up the start, so `plan_all` does the rest in the background.
    """
    began: list[float] = []

    def goes_on() -> bool:  # the first plan is not timed, since it waits for a sandbox to start
        began.append(time.monotonic())
        return len(began) == 1 or began[-1] - began[1] < seconds

    _, left = await _plan(registry, goes_on)
    await _warn_of_barred(registry)
    if left:
        log.warning("It is not known yet whether these flags bar %d more stored uploads.", left)


async def _plan(registry: Registry, goes_on: Callable[[], bool]) -> tuple[int, int]:
    """Plans the uploads that lack a plan, and returns how many it planned and how many are left.

    Those with traffic come first.
    """
    waiting = [one async for page in survey(registry) for one in page if not one.planned]
    keys = dict.fromkeys(one.key for one in sorted(waiting, key=lambda one: not one.has_traffic))
    if keys:
        log.info("Planning %d stored uploads under these flags.", len(keys))
    planned = 0
    for key in itertools.takewhile(lambda _: goes_on(), keys):
        try:
            await registry.plans.summarise(key)
            planned += 1
        except (StoreDamage, Refusal, OSError) as error:
            log.error("Cannot plan %s again: %s", key, error)
    return planned, len(keys) - planned


async def _warn_of_barred(registry: Registry) -> None:
    found = [one async for page in survey(registry) for one in page]
    barred = [
        f"{one.name}@{one.number} of {name_of(one.tenant)} ({one.objection.code})"
        for one in sorted(found, key=lambda one: not one.has_traffic)
        if one.objection
    ]
    if barred:
        log.warning(
            "These flags bar %d stored versions, %d of them with traffic, and calls to them fail "
            "with 409: %s. `lorafleet replan --dry-run` lists all, with the reasons.",
            len(barred),
            sum(one.has_traffic for one in found if one.objection),
            some(barred, 10),
        )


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
