"""Pruning, pins, storage quotas, collection and damage, on a real Redis and store."""

import asyncio
import dataclasses
import errno
import json
import shutil
from pathlib import Path

import pytest

from lorafleet.registry.errors import Denied, StoreAway, StoreDamage
from lorafleet.registry.management import maintenance
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage import store
from lorafleet.registry.storage.change_feed import AuditedAction
from lorafleet.registry.storage.record_patch import RecordPatch
from lorafleet.registry.storage.tenant_record import Quota
from support import shelf
from support.shelf import assert_in_step, load, register, stored_keys

pytestmark = pytest.mark.anyio


def amend(registry, name, tenant="default", **changes):
    return registry.amend(tenant, name, RecordPatch(**changes), "operator")


async def codes(*calls):
    """Runs them at once. Returns the sorted codes of those that were denied."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return sorted(outcome.code for outcome in outcomes if isinstance(outcome, Exception))


def stored(registry, name):
    return list(Path(registry.store.location).rglob(name))


async def test_pruning_spares_the_newest_and_those_with_traffic(registry, files):
    for number in range(1, 5):
        await register(registry, "a", files(number))
    record = await amend(registry, "a", traffic={1: 90, 4: 10, 2: 0}, keep_versions=2)
    assert ([*record.versions], record.traffic) == ([1, 3, 4], {1: 90, 4: 10})
    await register(registry, "a", files(5))
    assert [*(await registry.catalogue.record("default", "a")).versions] == [4, 5]
    await amend(registry, "a", keep_versions=None)
    await register(registry, "a", files(6))
    assert [*(await registry.catalogue.record("default", "a")).versions] == [4, 5, 6]
    await assert_in_step(registry)


async def test_files_stay_while_a_name_a_lease_or_the_grace_holds_them(registry, files):
    for name in "ab":
        await register(registry, name, files(1))
    (key,) = stored_keys(registry)
    await registry.delete("default", "a", None, "operator")
    await assert_in_step(registry)
    await registry.delete("default", "b", None, "operator")
    await maintenance.collect(registry)
    await registry.catalogue.lease([key], 0.5)
    await maintenance.collect(registry, grace=0)
    assert stored_keys(registry) == {key}
    await asyncio.sleep(0.5)
    await assert_in_step(registry)


async def test_racing_pins_leave_a_slot_and_a_pin_follows_the_traffic(registry, files):
    digests = [(await register(registry, str(i), files(i))).plan.digest for i in range(5)]
    assert (
        await codes(*(amend(registry, str(i), pinned=True) for i in range(5)))
        == ["no_slot_to_pin"] * 3
    )
    first, second = [n for n, r in (await registry.catalogue.page("default")).items() if r.pinned]
    newer = await register(registry, first, files(9))
    assert await registry.catalogue.pinned() == {
        store.adapter_key("default", digest) for digest in (newer.plan.digest, digests[int(second)])
    }
    await amend(registry, first, traffic={})
    await registry.delete("default", second, None, "operator")
    assert await registry.catalogue.pinned() == set()


async def test_last_slot_for_saved_modules_cannot_be_pinned(registry, base, adapter):
    folder = adapter(base, modules_to_save=["lm_head"])
    await register(registry, "wide", {p.name: p.read_bytes() for p in folder.glob("adapter_*")})
    with pytest.raises(Denied, match="--saved-module-slots"):
        await amend(registry, "wide", pinned=True)


@pytest.mark.parametrize("limit", ["adapters", "bytes"])
async def test_racing_uploads_stay_within_a_storage_quota(registry, files, limit):
    size = sum(map(len, files(0).values()))
    quota = Quota(**{limit: {"adapters": 2, "bytes": 3 * size - 1}[limit]})
    await TenantAdmin(registry.catalogue).create("t", 1, quota)
    uploads = (register(registry, str(i), files(i), "t") for i in range(6))
    assert await codes(*uploads) == ["quota_exceeded"] * 4
    assert await registry.catalogue.storage("t") == {"adapters": 2, "bytes": 2 * size}
    await assert_in_step(registry)

    before = stored_keys(registry)
    for dry_run in (True, False):
        assert await codes(register(registry, "x", files(7), "t", dry_run=dry_run)) != []
    assert stored_keys(registry) == before
    assert await registry.catalogue.rejections() == {("t", "quota_exceeded"): 5}
    name = min(await registry.catalogue.page("t"))
    await amend(registry, name, "t", keep_versions=1)  # a new version then makes its own room
    assert (await register(registry, name, files(8), "t")).version == 2


async def test_upload_that_outlasts_its_key_or_tenant_is_not_committed(registry, files):
    accounts = TenantAdmin(registry.catalogue)
    tenant, _ = await accounts.create("t", 1, Quota())
    await register(registry, "a", files(1), "t", actor=tenant.keys[0].id, pinned=True)
    assert await codes(register(registry, "b", files(2), "t", actor="key-old")) == [
        "invalid_api_key"
    ]
    await accounts.delete("t")
    await accounts.create("t", 1, Quota())
    assert await codes(register(registry, "b", files(2), "t")) == ["invalid_api_key"]
    await assert_in_step(registry)
    assert (stored_keys(registry), await registry.catalogue.pinned()) == (set(), set())
    assert await registry.catalogue.redis.keys("lorafleet:record:*") == []


async def test_catalogue_and_store_from_before_tenants_still_open(registry, redis, files):
    await register(registry, "a", files(1))
    packed = await load(registry, "a")
    record = json.loads(redis.client.get(place := "lorafleet:record:default:a"))
    del record["versions"]["1"]["stored"]
    redis.client.set(place, json.dumps(record | {"past_digests": []}))
    redis.client.delete("lorafleet:bytes:default", "lorafleet:changes", "lorafleet:fingerprints")
    (plan,) = stored(registry, "plan.json")
    plan.write_bytes(unsealed := b"{" + plan.read_bytes().partition(b",")[2])
    assert (await load(registry, "a"), plan.read_bytes()) == (packed, unsealed)
    await register(registry, "b", files(2))
    await assert_in_step(registry)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("plan.json", b"true", b"false"), ("text.json", b'"template":null', b'"template":"x"')],
)
async def test_plan_that_is_changed_but_still_parses_is_made_again(registry, files, file, old, new):
    await register(registry, "a", files(1))
    (path,) = stored(registry, file)
    intact = path.read_bytes()
    assert old in intact
    path.write_bytes(intact.replace(old, new, 1))
    await load(registry, "a")
    assert path.read_bytes() == intact


@pytest.mark.parametrize("repair", ["upload", "delete"])
async def test_lost_files_fail_that_adapter_alone(registry, files, repair):
    await register(registry, "a", files(1))
    (key,) = stored_keys(registry)
    await register(registry, "b", files(2))
    shutil.rmtree(Path(registry.store.location, "adapters", key))
    with pytest.raises(StoreDamage, match="Upload it again"):
        await load(registry, "a")
    await load(registry, "b")
    if repair == "upload":
        assert (await register(registry, "a", files(1))).version == 1
    else:
        await registry.delete("default", "a", None, "operator")
    await assert_in_step(registry)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
async def test_store_that_fills_or_fails_midway_loses_nothing(registry, files, monkeypatch, number):
    for name in "ab":
        await register(registry, name, files(ord(name)))
    move = store._move_durably

    def fail(source, target):
        if source.name == "weights.bin":
            raise OSError(number, "no")
        move(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_move_durably", fail)
        if number == errno.ENOSPC:
            assert (await register(registry, "a", files(1))).refusal.status == 507
        else:
            with pytest.raises(StoreAway):
                await register(registry, "a", files(1))
        await registry.delete("default", "b", None, "operator")
        await assert_in_step(registry)
    assert (await register(registry, "a", files(1))).version == 2


async def test_two_deployments_share_a_catalogue_and_store(registry, redis, files):
    narrow = dataclasses.replace(registry.deployment, targets=("q_proj",))
    await register(registry, "a", files(1))
    whole = await load(registry, "a")
    async with shelf.opened(narrow, redis.url, registry.store.location) as other:
        await maintenance.plan_all(other)
        version = (await other.catalogue.record("default", "a")).versions[1]
        plan, _ = await other.plan_of("default", version)
        assert other.objection(plan, version).code == "partial_coverage"
        assert (await register(other, "a", files(1), activate=True)).active
        part = await load(other, "a")
        assert len(part) < len(whole) and await load(registry, "a") == whole

        # The other's plan is cached, and its packed form goes with the files.
        await registry.delete("default", "a", None, "operator")
        await maintenance.collect(registry, grace=0)
        await register(registry, "a", files(1))
        assert await load(other, "a") == part

        await maintenance.collect_packed(registry)
        assert len(stored(registry, "weights.bin")) == 2
    await maintenance.collect_packed(registry, kept=0)
    assert [path.parent.name for path in stored(registry, "weights.bin")] == [
        f"packed-{registry.deployment.fingerprint}"
    ]
    await assert_in_step(registry)
    async with shelf.opened(narrow, redis.url, registry.store.location) as back:
        assert await load(back, "a") == part


def multiply(redis, name, count):
    """Copies a record to n00000 and on, far quicker than uploads would."""
    record = redis.client.get(f"lorafleet:record:default:{name}")
    redis.client.mset({f"lorafleet:record:default:n{i:05}": record for i in range(count)})
    redis.client.zadd("lorafleet:names:default", {f"n{i:05}": 0 for i in range(count)})


async def test_census_lists_every_version_across_pages(registry, redis, files):
    outcome = await register(registry, "n00000", files(1))
    await register(registry, "n00000", files(2))
    multiply(redis, "n00000", 1200)
    pages = registry.catalogue.census(registry.deployment.fingerprint)
    rows = [row async for page in pages for row in page]
    assert [row[1:3] for row in rows] == [(f"n{i:05}", n) for i in range(1200) for n in (1, 2)]
    key = store.adapter_key("default", outcome.plan.digest)
    assert rows[0] == ("default", "n00000", 1, key, outcome.plan.summary())


async def test_redis_is_asked_no_more_among_10000_names_than_among_100(registry, redis, files):
    """benchmarks/many_adapters.py has the times."""
    await TenantAdmin(registry.catalogue)._change(
        "default", "change_tenant", lambda t: setattr(t, "quota", Quota(10**6, 10**12)), wait=False
    )
    await register(registry, "first", files(0))
    traffic = []
    for count in (100, 10_000):
        multiply(redis, "first", count)
        redis.client.config_resetstat()
        await register(registry, f"new{count:05}", files(count))
        await load(registry, f"new{count:05}")
        stats = redis.client.info("stats")
        traffic.append((stats["total_commands_processed"], stats["total_net_output_bytes"]))
    assert all(0 < many <= 1.1 * few for few, many in zip(*traffic, strict=True))


async def test_a_tenants_slow_uploads_hold_up_only_its_own(registry):
    begun, release = asyncio.Queue(), asyncio.Event()

    async def upload(tenant):
        async with registry.workspace(tenant):
            begun.put_nowait(tenant)
            await release.wait()

    tenants = ["slow"] * 5 + ["default"] * 3 + ["other"]
    async with asyncio.timeout(30), asyncio.TaskGroup() as group:
        for tenant in tenants:
            group.create_task(upload(tenant))
        assert sorted([await begun.get() for _ in range(6)]) == sorted(tenants[3:])
        assert len([*registry.scratch_root.iterdir()]) == 6
        release.set()
    assert [begun.get_nowait() for _ in range(3)] == tenants[:3]
    assert not [*registry.scratch_root.iterdir()]


def watches(redis):
    return redis.client.info("commandstats")["cmdstat_watch"]["calls"]


async def test_changes_that_collide_do_not_all_try_again_at_once(registry, redis, files):
    await register(registry, "a", files(1))
    before = watches(redis)
    await asyncio.gather(*(amend(registry, "a", keep_versions=n) for n in range(1, 41)))
    assert watches(redis) - before <= 3 * 40


async def test_a_tenants_flood_of_its_own_changes_takes_turns_too(registry, redis):
    admin = TenantAdmin(registry.catalogue)
    tenant, _ = await admin.create("t", 1, Quota())

    def reset(own):
        own.cache_epoch += 1

    async def own_change():
        await admin.change_own(tenant.id, AuditedAction(tenant.keys[0].id, "reset"), reset)

    before, flood = watches(redis), asyncio.gather(*(own_change() for _ in range(40)))
    await admin.add_key("t", "generate", "")
    await flood
    assert (await admin.get("t")).cache_epoch == 40
    assert watches(redis) - before <= 4 * 40
