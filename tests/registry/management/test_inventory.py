"""A router's list of versions follows the catalogue, and reads only what has changed."""

import pytest
from redis import RedisError

from lorafleet.registry.management import inventory as module
from lorafleet.registry.management.barred import standings
from lorafleet.registry.management.inventory import Inventory
from lorafleet.registry.management.maintenance import plan_all
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage import change_feed, redis_keys
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.tenant_record import Quota
from support import shelf
from support.models import deploy

pytestmark = pytest.mark.anyio


@pytest.fixture
def read(monkeypatch):
    """The names whose records inventories have looked into."""
    names = []

    async def noting(registry, tenant, records):
        names.extend(records)
        return await standings(registry, tenant, records)

    monkeypatch.setattr(module, "standings", noting)
    return names


def inventory_of(registry):
    return Inventory(registry, Mirror(registry.catalogue.redis))


async def listed(inventory):
    return [
        f"{one.name}@{one.number}" + "*" * one.has_traffic for one in await inventory.versions()
    ]


async def test_it_reads_only_the_records_that_have_changed(registry, files, read):
    for number, name in enumerate("cb"):
        await shelf.register(registry, name, files(number))
    inventory = inventory_of(registry)
    assert await listed(inventory) == ["b@1*", "c@1*"]
    read.clear()
    assert await listed(inventory) == ["b@1*", "c@1*"] and read == []

    await shelf.register(registry, "a", files(2))
    await shelf.register(registry, "a", files(3))
    await registry.delete("default", "c", None, "operator")
    assert await listed(inventory) == ["a@1", "a@2*", "b@1*"] and sorted(read) == ["a", "c"]


async def test_it_misses_no_change_that_the_feed_has_lost(registry, redis, files):
    await shelf.register(registry, "a", files(0))
    inventory = inventory_of(registry)
    await inventory.keep_up()
    await shelf.register(registry, "b", files(1))
    for _ in range(2 * change_feed.CHANGES_KEPT):
        change_feed.retract(redis.client, redis_keys.record("default", "other"))
    assert await listed(inventory) == ["a@1*", "b@1*"]


async def test_a_read_that_fails_is_made_again(registry, files, monkeypatch):
    async def away(*arguments):
        raise RedisError("away")

    inventory = inventory_of(registry)
    for number, name in enumerate("ab"):  # the whole catalogue, and then one change
        await shelf.register(registry, name, files(number))
        with monkeypatch.context() as patch, pytest.raises(RedisError):
            patch.setattr(module, "standings", away)
            await inventory.versions()
        assert await listed(inventory) == ["a@1*", "b@1*"][: number + 1]


async def test_it_learns_of_plans_that_another_router_makes(
    registry, base, redis, files, tmp_path, read, monkeypatch
):
    monkeypatch.setattr(module, "UNPLANNED_AT_ONCE", 2)
    for number, name in enumerate("abc"):
        await shelf.register(registry, name, files(number))
    narrow = deploy(base, targets=("q_proj",))
    async with shelf.opened(narrow, redis.url, tmp_path / "store") as later:
        inventory = inventory_of(later)
        assert not await inventory.all_planned()
        await plan_all(later)
        read.clear()
        await inventory.keep_up()
        assert len(read) == 2 and await inventory.all_planned()
        assert [one.objection.code for one in await inventory.versions()] == [
            "partial_coverage"
        ] * 3


async def test_a_pool_of_another_size_has_only_what_it_may_bar_read_again(
    registry, files, read, monkeypatch
):
    await shelf.register(registry, "a", files(0))
    inventory = inventory_of(registry)

    async def barred(*pools):
        monkeypatch.setattr(registry.footprints, "pools", lambda: pools)
        read.clear()
        return [one.objection.code for one in await inventory.versions() if one.objection], read

    assert await barred() == ([], ["a"])
    assert await barred(1 << 30) == ([], [])
    assert await barred(1) == (["too_large"], ["a"])
    assert await barred() == (["too_large"], [])
    assert await barred(1 << 30) == ([], ["a"])


async def test_a_deleted_tenants_versions_go_with_its_records(registry, files):
    tenants, inventory = TenantAdmin(registry.catalogue), inventory_of(registry)
    await tenants.create("t", 1, Quota())
    await shelf.register(registry, "a", files(0), "t")
    assert await listed(inventory) == ["a@1*"]
    await tenants.delete("t")
    await tenants.purge()
    assert await listed(inventory) == []
