"""Versions that other flags bar are found from the catalogue alone, and warned of at a start."""

import dataclasses
import logging
from unittest.mock import Mock

import pytest

from lorafleet.registry.errors import Denied, StoreAway
from lorafleet.registry.management import maintenance, remedies, versions
from lorafleet.registry.management.barred import served_names, standings
from lorafleet.registry.storage.record_patch import RecordPatch
from support import shelf
from support.shelf import register

pytestmark = pytest.mark.anyio


@pytest.fixture
def restart(registry, redis):
    def opened(**flags):
        deployment = dataclasses.replace(registry.deployment, **flags)
        return shelf.opened(deployment, redis.url, registry.store.location)

    return opened


@pytest.fixture
def on(base, adapter):
    def files(*modules, **options):
        folder = adapter(base, target_modules=list(modules), **options)
        return {path.name: path.read_bytes() for path in folder.glob("adapter_*")}

    return files


async def codes(registry):
    found = await standings(registry, "default", await registry.catalogue.page("default"))
    assert all(one.planned for one in found)
    return {one.name: one.objection.code for one in found if one.objection}


async def test_the_catalogue_bars_just_what_a_call_would(registry, restart, on):
    await register(registry, "q", on("q_proj"))
    await register(registry, "idle", on("q_proj", strength=0))
    await register(registry, "three", on("q_proj", "v_proj", "down_proj"))
    await register(registry, "down", on("down_proj", r=8))
    lost = {"three": "partial_coverage", "down": "applies_nowhere"}
    for flags, barred, accepts in (
        ({}, {}, False),
        ({"max_rank": 4}, {"down": "rank_too_high"}, False),
        ({"targets": ("q_proj", "v_proj")}, lost, True),
        ({"targets": ("q_proj",)}, lost, True),  # it loses more than was accepted
        ({"targets": ("q_proj", "down_proj")}, {}, False),  # and here less
        ({"targets": ("q_proj",), "strict": True}, lost | {"idle": "no_effect"}, False),
    ):
        async with restart(**flags) as other:
            await maintenance.plan_all(other)
            assert await codes(other) == barred
            for name, record in (await other.catalogue.page("default")).items():
                plan, _ = await other.plan_of("default", record.versions[1])
                assert bool(other.objection(plan, record.versions[1])) == (name in barred)
            if accepts:
                await versions.amend_version(other, "default", "three", 1, "operator", True)
            for name in (await codes(other)).keys() & barred:
                with pytest.raises(Denied, match="Only other flags") as refusal:
                    await versions.amend_version(other, "default", name, 1, "operator", True)
                assert (refusal.value.status, refusal.value.code) == (409, barred[name])
            assert "three" not in await codes(other) or not accepts


async def test_a_start_warns_and_leaves_what_it_has_no_time_for(registry, restart, files, caplog):
    await register(registry, "a", files(1), activate=False)
    await register(registry, "b", files(2))
    await maintenance.review_at_start(registry)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    async with restart(targets=("q_proj",)) as other:
        await maintenance.review_at_start(other, seconds=0)
        assert "bar 1 stored versions, 1 of them with traffic" in caplog.text
        assert "b@1 of default (partial_coverage)" in caplog.text
        assert "whether these flags bar 1 more" in caplog.text
        assert await maintenance.plan_all(other)
        assert "bar 2 stored versions, 1 of them with traffic" in caplog.text
        caplog.clear()
        await maintenance.plan_all(other)
        assert "bar" not in caplog.text
        await maintenance.review_at_start(other)
        assert "bar 2 stored versions" in caplog.text


async def test_a_summary_from_the_first_release_gains_its_verdict(registry, redis, files):
    await register(registry, "a", files(1))
    (place,) = redis.client.keys("lorafleet:summaries:*")
    assert redis.client.hdel(place, f"{registry.deployment.fingerprint}:verdict")
    await maintenance.review_at_start(registry)
    assert await codes(registry) == {}


async def test_traffic_may_leave_a_barred_version_but_nothing_sends_it_there(
    registry, restart, on, monkeypatch
):
    both = on("q_proj", "v_proj")
    await register(registry, "a", both)
    await register(registry, "a", on("q_proj"), activate=False)
    async with restart(targets=("q_proj",)) as other:

        def split(traffic):
            return other.amend("default", "a", RecordPatch(traffic), "operator")

        async def assert_refused(change):
            with pytest.raises(Denied, match="Version 1") as refusal:
                await change
            assert (refusal.value.status, refusal.value.code) == (409, "partial_coverage")

        await assert_refused(split({1: 100}))
        await split({1: 90, 2: 10})
        await assert_refused(split({1: 19, 2: 1}))
        await assert_refused(remedies.roll_back(other, "default", "a", None, "operator"))
        with monkeypatch.context() as patch:
            patch.setattr(other.plans, "get", Mock(side_effect=StoreAway))
            await split({2: 100})

        await register(other, "a", on("q_proj", "down_proj"), activate=True)
        again = await register(other, "a", both)
        assert (again.version, again.active, again.objection.code) == (1, False, "partial_coverage")
        assert (await other.catalogue.record("default", "a")).traffic == {3: 100}


async def test_listing_3000_names_takes_a_few_commands_and_no_plan(registry, redis, files):
    await register(registry, "n0", files(1))
    record, names = redis.client.get("lorafleet:record:default:n0"), [f"n{i}" for i in range(3000)]
    redis.client.mset({f"lorafleet:record:default:{name}": record for name in names})
    redis.client.zadd("lorafleet:names:default", dict.fromkeys(names, 0))
    registry.plans = None
    before = redis.client.info("stats")["total_writes_processed"]
    assert len([name async for name, *_ in served_names(registry, "default")]) == 3000
    assert redis.client.info("stats")["total_writes_processed"] - before < 50
