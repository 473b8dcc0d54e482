"""Where a rollback goes: on today's records, and on those that the first release stored."""

import json
from pathlib import Path

import pytest

from lorafleet.registry.errors import Denied
from lorafleet.registry.management import dump
from lorafleet.registry.management.migration import upgrade_records
from lorafleet.registry.management.remedies import roll_back
from lorafleet.registry.storage import record_patch
from lorafleet.registry.storage.change_feed import audit_trail
from lorafleet.registry.storage.record import Record, Version
from lorafleet.registry.storage.record_patch import RecordPatch
from support.shelf import register

pytestmark = pytest.mark.anyio
PLACE = "lorafleet:record:default:a"


def after(steps):
    """Returns the record after steps such as `push`, `stage`, `set 1=90 2=10` and `back`."""
    record = Record()
    for step, *words in map(str.split, steps.split(",")):
        if step in ("push", "stage"):
            number = record.add(Version(f"sha256:{record.last_version}", 0, 0, [[]]))
            record.traffic = {number: 100} if step == "push" else record.traffic
        elif step == "set":
            traffic = dict(map(int, word.split("=")) for word in words)
            RecordPatch(traffic).apply("a", record)
        elif step == "back":
            record_patch.roll_back("a", record, int(words[0]) if words else None)
        elif step == "keep":
            record.keep_versions = int(words[0])
        else:
            record.remove(int(words[0]))
        record.tidy()
    return record


def rollbacks(record):
    """Returns the versions that one rollback after another goes to, until it is refused."""
    reached = []
    with pytest.raises(Denied) as refusal:
        for _ in range(10):
            record_patch.roll_back("a", record, None)
            record.tidy()
            reached += record.traffic
    assert (refusal.value.status, refusal.value.code) == (409, "nothing_to_roll_back_to")
    return reached


@pytest.mark.parametrize(
    ("steps", "reached"),
    [
        ("push", []),
        ("push, push, push", [2, 1]),
        ("push, stage, push", [1]),
        ("push, stage, set 1=90 2=10", [1]),
        ("push, stage, set 1=10 2=90", [1]),
        ("push, stage, set 1=90 2=10, back, push", [1]),
        ("push, stage, set 1=90 2=10, set 1=100, push", [1]),
        ("push, stage, set 1=90 2=10, push", [1]),
        ("push, stage, set 1=90 2=10, set 2=7", [1]),
        ("push, stage, stage, set 2=50 3=50", [1]),
        ("push, push, set 1=10 2=90", [2, 1]),
        ("stage, stage, set 1=50 2=50", []),
        ("push, push, back, push", [1]),
        ("push, push, back, set 2=100, push", [2, 1]),
        ("stage, stage, set 2=100, set 1=100", [2]),
        ("push, push, push, set 1=100", [3, 2]),
        ("push, push, push, push, back 2", [1]),
        ("push, stage, push, back 2", [1]),
        ("push, push, push, delete 2", [1]),
        ("push, push, push, keep 2", [2]),
        ("push, push, set", []),
        ("push, set, push", [1]),
    ],
)
def test_rollback_goes_by_who_had_all_traffic_and_never_to_a_rejected_version(steps, reached):
    assert rollbacks(after(steps)) == reached


def as_the_release_stored_it(redis):
    record = json.loads(redis.client.get(PLACE))
    del record["served"]
    redis.client.set(PLACE, json.dumps(record))


@pytest.fixture
async def old(registry, redis, files):
    """Canary 2 was rejected, 3 served and was rolled back by a PATCH, and 4 is in service."""
    await register(registry, "a", files(1))
    await register(registry, "other", files(1))
    await register(registry, "a", files(2), activate=False)
    for traffic in ({1: 90, 2: 10}, {1: 100}):
        await registry.amend("default", "a", RecordPatch(traffic), "operator")
    await register(registry, "a", files(3))
    await registry.amend("default", "a", RecordPatch({1: 100}), "operator")
    await register(registry, "a", files(4))
    as_the_release_stored_it(redis)
    return registry


async def test_an_old_record_gets_its_history_from_the_audit_trail(old, redis):
    trail = await audit_trail(old.catalogue.redis, "default", None, 100)
    await upgrade_records(old.catalogue)
    assert rollbacks(await old.catalogue.record("default", "a")) == [1]
    assert await audit_trail(old.catalogue.redis, "default", None, 100) == trail

    as_the_release_stored_it(redis)  # as a router of that release does during an upgrade
    assert (await roll_back(old, "default", "a", None, "operator")).traffic == {1: 100}
    *_, last = await audit_trail(old.catalogue.redis, "default", None, 100)
    assert (last["action"], last["traffic"]) == ("rollback", {"1": 100})


async def test_an_old_record_whose_trail_is_gone_guesses_nothing(old, redis, files):
    redis.client.delete("lorafleet:audit:default")
    with pytest.raises(Denied, match="a@VERSION"):
        await roll_back(old, "default", "a", None, "operator")
    await register(old, "a", files(5))
    assert rollbacks(await old.catalogue.record("default", "a")) == [4]


async def test_the_releases_own_backup_rolls_back_through_the_versions_that_served(registry):
    """There 1 and then 2 had all traffic, 3 was deleted, and 1 and 2 now share it."""
    lines = Path(__file__).parents[2] / "compat/d7a0810/backup/catalogue.jsonl"
    await dump.load(registry.catalogue, lines.read_bytes())
    await upgrade_records(registry.catalogue)
    record = await registry.catalogue.record("acme", "support")
    assert (len(record.traffic), rollbacks(record)) == (2, [2, 1])
