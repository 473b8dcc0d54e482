"""What a router knows of keys and names, with Redis there, away, and back."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest
from redis import RedisError

from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage import mirror as mirrors
from lorafleet.registry.storage.change_feed import CHANGES_KEPT
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.record_patch import RecordPatch
from lorafleet.registry.storage.redis_keys import CHANGES
from lorafleet.registry.storage.tenant_record import Quota, hash_secret
from support.shelf import register

pytestmark = pytest.mark.anyio


@pytest.fixture
async def known(registry, files):
    """A mirror that has met a tenant's key, and a name with two versions."""
    accounts, mirror = TenantAdmin(registry.catalogue), Mirror(registry.catalogue.redis)
    tenant, secret = await accounts.create("t", 1, Quota())
    for number in (1, 2):
        await register(registry, "a", files(number), "t")
    assert await mirror.key(hash_secret(secret)) == (tenant, tenant.keys[0])
    assert (await mirror.record("t", "a")).current == 2
    return SimpleNamespace(accounts=accounts, mirror=mirror, key=tenant.keys[0])


def roll_back(registry):
    return registry.amend("t", "a", RecordPatch(traffic={1: 100}), "operator")


async def test_known_key_costs_no_call_to_redis(known, redis):
    await known.mirror.follow()
    redis.client.config_resetstat()
    assert await known.mirror.key(known.key.hash)
    assert len(redis.client.info("commandstats")) == 1  # the reset


async def test_revocation_holds_on_a_router_that_has_stopped_following(known):
    await known.mirror.follow()
    await known.accounts.revoke_key("t", known.key.id)
    assert await known.mirror.key(known.key.hash) is None


async def test_what_is_known_serves_for_60_s_without_redis(known, redis, registry, monkeypatch):
    await roll_back(registry)
    await known.mirror.follow()
    mirror, later = known.mirror, [0]
    monkeypatch.setattr(
        mirrors, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + later[0])
    )
    with redis.killed():
        later[0] = 59
        assert (await mirror.record("t", "a")).current == 1
        assert await mirror.key(known.key.hash) and mirror.usable
        for unknown in (mirror.record("t", "b"), mirror.key("0" * 64), mirror.tenant("u")):
            with pytest.raises(RedisError):
                await unknown
        later[0] = 62
        for too_old in (mirror.record("t", "a"), mirror.key(known.key.hash)):
            with pytest.raises(RedisError):
                await too_old
        assert not mirror.usable
    assert await mirror.key(known.key.hash) and mirror.usable


async def test_frozen_redis_holds_up_no_request_once_it_is_noticed(known, redis):
    with redis.frozen():
        with contextlib.suppress(TimeoutError):
            await known.mirror.follow()
        async with asyncio.timeout(1):
            assert await known.mirror.key(known.key.hash)
            assert (await known.mirror.record("t", "a")).current == 2


@pytest.mark.parametrize("missed", ["a few", "more than are kept", "the stream itself"])
async def test_missed_changes_are_made_up_for(known, redis, registry, missed):
    await roll_back(registry)
    await known.accounts._change("t", "revoke_key", lambda tenant: tenant.keys.clear(), wait=False)
    if missed == "more than are kept":
        batch = redis.client.pipeline()
        for _ in range(CHANGES_KEPT):
            batch.xadd(CHANGES, {"place": "lorafleet:record:t:x", "value": "{}"})
        batch.xtrim(CHANGES, CHANGES_KEPT, approximate=False).execute()
    elif missed == "the stream itself":
        redis.client.delete(CHANGES)
    await known.mirror.follow()
    with redis.killed():
        assert (await known.mirror.record("t", "a")).current == 1
        with pytest.raises(RedisError):
            await known.mirror.key(known.key.hash)
