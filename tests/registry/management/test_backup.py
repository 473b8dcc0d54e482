"""Backing a catalogue and store up, and restoring them elsewhere."""

from pathlib import Path

import pytest

from lorafleet.registry.errors import SetupError, StoreAway
from lorafleet.registry.management import backup, maintenance
from lorafleet.registry.management.backup import Copied, back_up, restore
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.record_patch import RecordPatch
from lorafleet.registry.storage.store import Store
from lorafleet.registry.storage.tenant_record import Quota
from support import shelf
from support.shelf import assert_in_step, load, register
from support.tenants import OwnRedis

pytestmark = pytest.mark.anyio
PASSING = ("changes", "leases", "fingerprints", "garbage", "summaries", "bytes")


@pytest.fixture
async def filled(registry, redis, files):
    await TenantAdmin(registry.catalogue).create("t", 2.5, Quota(adapters=5))
    for tenant, name, number in (("t", "a/b", 1), ("t", "a/b", 2), ("default", "gone", 3)):
        await register(registry, name, files(number), tenant)
    await registry.amend("t", "a/b", RecordPatch({1: 90, 2: 10}, True, 5), "operator")
    await registry.delete("default", "gone", None, "operator")
    await register(registry, "other", files(3))
    redis.client.hset("lorafleet:usage:t:2030-01-02", "@:requests", 7)
    redis.client.zadd("lorafleet:days:t", {"2030-01-02": 0})
    return registry


@pytest.fixture
async def empty(tmp_path):
    with OwnRedis() as server:
        catalogue = Catalogue(server.url)
        yield server, catalogue, Store(str(tmp_path / "new"))
        await catalogue.close()


def contents(client):
    read = {
        "string": client.get,
        "hash": client.hgetall,
        "set": client.smembers,
        "zset": lambda key: client.zrange(key, 0, -1),
        "stream": client.xrange,
    }
    lasting = (key for key in client.keys("*") if key.split(":")[1] not in PASSING)
    return {key: read[client.type(key)](key) for key in lasting}


async def test_restored_catalogue_equals_the_saved_one_and_serves(filled, redis, empty, tmp_path):
    (server, catalogue, store), saved = empty, Store(str(tmp_path / "saved"))
    assert await back_up(filled.catalogue, filled.store, saved) == Copied(3, [])
    assert await restore(saved, catalogue, store) == Copied(3, [])
    assert contents(server.client) == contents(redis.client)
    async with shelf.opened(filled.deployment, server.url, store.location) as restored:
        assert await load(restored, "a/b", 2, "t") == await load(filled, "a/b", 2, "t")
        await assert_in_step(restored)
    with pytest.raises(SetupError, match="Restore into an empty one"):
        await restore(saved, catalogue, store)
    for taken in (saved, filled.store):
        with pytest.raises(SetupError, match="Choose a new place"):
            await back_up(filled.catalogue, filled.store, taken)


async def test_version_deleted_during_a_backup_is_still_saved(filled, tmp_path, monkeypatch):
    copy = backup._copy_uploads

    async def delete_first(*arguments):
        await filled.delete("t", "a/b", None, "operator")
        await maintenance.collect(filled, grace=0)
        return await copy(*arguments)

    monkeypatch.setattr(backup, "_copy_uploads", delete_first)
    saved = Store(str(tmp_path / "saved"))
    assert await back_up(filled.catalogue, filled.store, saved) == Copied(3, [])


async def test_damage_is_named_and_the_rest_is_copied(filled, empty, tmp_path):
    def spoil(store, tenant):
        path = next(Path(store.location, "adapters", tenant).glob("*/upload/*.safetensors"))
        path.write_bytes(path.read_bytes()[:-1] + b"?")

    saved = Store(str(tmp_path / "saved"))
    spoil(filled.store, "default")
    assert await back_up(filled.catalogue, filled.store, saved) == Copied(2, ["other@1 of default"])
    spoil(saved, "t")
    copied = await restore(saved, *empty[1:])
    assert (copied.uploads, len(copied.damaged)) == (1, 2)
    Path(saved.location, "catalogue.jsonl").write_bytes(b"")
    with pytest.raises(SetupError, match=r"catalogue\.jsonl is damaged"):
        await restore(saved, *empty[1:])


async def test_restore_that_was_cut_off_starts_no_server_and_can_be_run_again(
    filled, redis, empty, tmp_path, monkeypatch
):
    (server, catalogue, store), saved = empty, Store(str(tmp_path / "saved"))
    await back_up(filled.catalogue, filled.store, saved)

    async def cut(*arguments):
        raise StoreAway

    with monkeypatch.context() as patch, pytest.raises(StoreAway):
        patch.setattr(catalogue, "set_meta", cut)
        await restore(saved, catalogue, store)
    with pytest.raises(SetupError, match="do not belong together"):
        async with shelf.opened(filled.deployment, server.url, store.location):
            pass
    await restore(saved, catalogue, store)
    assert contents(server.client) == contents(redis.client)
    assert await catalogue.storage("t") == await filled.catalogue.storage("t")
