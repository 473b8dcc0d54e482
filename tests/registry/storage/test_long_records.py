"""A name that has had 10,000 pushes costs a call no more than a new one, and loses nothing."""

import json
from unittest.mock import Mock

import pytest

from lorafleet.registry.management import dump
from lorafleet.registry.management.migration import upgrade_records
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.record_patch import RecordPatch
from lorafleet.registry.storage.tenant_record import Quota
from support.shelf import register
from support.tenants import OwnRedis

pytestmark = pytest.mark.anyio
DIGESTS = [f"sha256:{number:064x}" for number in range(10_000)]


async def after_10000_pushes(registry, redis, files, kept, tenant="default"):
    """Stores the name `a` as the first release did, with or without keep_versions."""
    await register(registry, "a", files(1), tenant)
    record = json.loads(redis.client.get(place := f"lorafleet:record:{tenant}:a"))
    (version,) = record["versions"].values()
    earlier = {n: version | {"digest": digest} for n, digest in enumerate(DIGESTS, 1)}
    record = {"last_version": 10_001, "versions": {10_001: version}, "traffic": {10_001: 100}}
    if kept:
        record["versions"] = earlier | record["versions"]
    else:
        record |= {"past_digests": DIGESTS, "keep_versions": 1}
    redis.client.set(place, json.dumps(record))


async def bytes_sent(redis, work):
    before = redis.client.info("stats")["total_net_output_bytes"]
    await work()
    return redis.client.info("stats")["total_net_output_bytes"] - before


@pytest.mark.parametrize("kept", [False, True], ids=["pruned", "all kept"])
@pytest.mark.parametrize("upgrade", ["start", "push"])
async def test_a_call_reads_and_decodes_no_more_after_10000_pushes(
    registry, redis, files, kept, upgrade, monkeypatch
):
    await after_10000_pushes(registry, redis, files, kept)
    await register(registry, "new", files(1))
    if upgrade == "start":
        await upgrade_records(registry.catalogue)
    else:
        await register(registry, "a", files(2))
    mirror = Mirror(registry.catalogue.redis)

    async def calls(name):
        await mirror.catch_up()
        for _ in range(20):
            assert (await mirror.record("default", name)).current

    await calls("a")
    monkeypatch.setattr(Record, "decode", decode := Mock(wraps=Record.decode))
    old, new = [await bytes_sent(redis, lambda n=name: calls(n)) for name in ("a", "new")]
    assert old < 3 * new
    assert max(len(call.args[0]) for call in decode.call_args_list) < 1000


async def test_every_change_to_a_long_record_is_seen_at_once_and_in_an_outage(
    registry, redis, files
):
    await after_10000_pushes(registry, redis, files, kept=True)
    mirror = Mirror(registry.catalogue.redis)
    await mirror.catch_up()
    for digest, number in ((None, 10_002), (2, 10_003), (None, 10_002)):  # of equal length
        await register(registry, "a", files(digest or 3))
        assert (await mirror.record("default", "a")).current == number
    await mirror.catch_up()
    await mirror.record("default", "a")
    with redis.killed():
        assert (await mirror.record("default", "a")).current == 10_002


async def test_a_name_remembers_what_it_knew_or_preloaded_through_an_upgrade_and_a_backup(
    registry, redis, files
):
    tenants = TenantAdmin(registry.catalogue)
    await tenants.create("t", 1, Quota())
    await after_10000_pushes(registry, redis, files, kept=False, tenant="t")
    released = await dump.dump(registry.catalogue)
    digests = [(await register(registry, "a", files(n), "t")).plan.digest for n in range(2, 14)]
    assert not await registry.catalogue.has_had("t", "a", digests[1])  # it was pruned
    await registry.catalogue.remember("t", "a", digests[0])
    digests = [digests[0], digests[-1]]
    await registry.amend("t", "a", RecordPatch(keep_versions=None), "operator")
    await register(registry, "a", files(14), "t")

    async def assert_remembers(catalogue, digests):
        for digest in digests:
            assert await catalogue.has_had("t", "a", digest)
            assert not await catalogue.has_had("t", "b", digest)
        assert not await catalogue.has_had("t", "a", "sha256:other")

    some = [*DIGESTS[::999], *DIGESTS[-10:]]
    await assert_remembers(registry.catalogue, some + digests)
    for lines, had, back in (
        (released, some, None),
        (await dump.dump(registry.catalogue), some + digests, 10_013),
    ):
        with OwnRedis() as other:
            await dump.load(restored := Catalogue(other.url), lines)
            await assert_remembers(restored, had)
            assert (await restored.record("t", "a")).rolls_back_to == back
            await restored.close()
    await tenants.delete("t")
    assert redis.client.keys("lorafleet:past:*") == []
