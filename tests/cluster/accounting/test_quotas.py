"""Quotas and usage of two routers on a real Redis, when a router, a reply or Redis is lost."""

import asyncio
import datetime
from contextlib import ExitStack

import pytest
from redis import RedisError

from lorafleet.cluster.accounting import quotas, usage
from lorafleet.cluster.accounting.quotas import Quotas
from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.accounting.usage import UsageLedger
from lorafleet.cluster.common.errors import ApiError
from lorafleet.registry.management.tenant_admin import TenantAdmin
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.mirror import Mirror
from lorafleet.registry.storage.tenant_record import Quota
from support.tenants import OwnRedis

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
async def shared(anyio_backend):
    with OwnRedis() as server:
        catalogue = Catalogue(server.url)
        yield server, catalogue
        await catalogue.close()


async def two_routers(catalogue, **quota):
    tenant, _ = await TenantAdmin(catalogue).create("t", 1, Quota(**quota))
    mirror = Mirror(catalogue.redis)
    await mirror.catch_up()
    return tenant, Quotas(catalogue.redis, mirror), Quotas(catalogue.redis, mirror)


async def wait_for(router, tenant, prompt_tokens=1):
    """The Retry-After that a call gets, or 0 if it is admitted. It ends at once."""
    with ExitStack() as stack:
        try:
            await router.admit(tenant, UsageTally("t", None, None, 0, prompt_tokens), stack)
        except ApiError as error:
            return error.retry_after
    return 0


async def test_call_is_held_while_its_router_renews_it_and_lapses_after(shared, monkeypatch):
    monkeypatch.setattr(quotas, "LAPSE_SECONDS", 1)
    tenant, first, second = await two_routers(shared[1], concurrent_requests=1)
    await first.admit(tenant, UsageTally("t", None, None, 0), ExitStack())
    await asyncio.sleep(0.6)
    await first.settle()
    await asyncio.sleep(0.5)
    assert await wait_for(second, tenant) == 1
    await asyncio.sleep(0.5)
    assert await wait_for(second, tenant) == 0


async def test_running_call_is_charged_as_it_goes_and_once(shared):
    tenant, first, second = await two_routers(shared[1], tokens_per_minute=60)
    with ExitStack() as stack:
        await first.admit(tenant, tally := UsageTally("t", None, None, 0, prompt_tokens=100), stack)
        assert await wait_for(second, tenant) in range(39, 43)  # a full bucket takes any prompt
        tally.completion_tokens = 20
        await first.follow()
        assert await wait_for(second, tenant) in range(57, 62)
        tally.completion_tokens = 50
    await first.settle()
    assert await wait_for(second, tenant) in range(87, 92)


async def test_router_keeps_the_quota_alone_while_redis_is_away(shared):
    server, catalogue = shared
    tenant, first, second = await two_routers(
        catalogue, concurrent_requests=1, tokens_per_minute=60
    )
    with server.killed():
        with ExitStack() as stack:
            await first.admit(tenant, UsageTally("t", None, None, 0, prompt_tokens=50), stack)
            assert await wait_for(first, tenant) == 1
        assert await wait_for(first, tenant, 30) == 21
        with pytest.raises(RedisError):
            await first.settle()
    await first.settle()
    assert await wait_for(second, tenant, 30) in range(18, 22)


async def test_usage_counts_once_though_a_reply_is_lost(shared, monkeypatch):
    redis = shared[1].redis
    ledger, send = UsageLedger(redis), redis.eval

    async def lose_reply(*arguments):
        await send(*arguments)
        raise RedisError

    ledger.add("t", UsageTally("t", "a/b", 2, 0, 10, 4, 5, outcome=OK))
    with monkeypatch.context() as patch, pytest.raises(RedisError):
        patch.setattr(redis, "eval", lose_reply)
        await ledger.flush()
    ledger.add("t", UsageTally("t", "a/b", 2, 0, 100, 0, 1, first_token=1.0))  # cut short
    ledger.add("t", UsageTally("t", "a/b", 2, 0, 1000, outcome="pipeline_down"))
    rows = await ledger.rows("t", datetime.date.min, datetime.date.max)
    assert {(row["adapter"], row["version"]) for row in rows} == {("a/b", 2)}
    counts = "requests", "prompt_tokens", "cached_tokens", "total_tokens"
    assert [sum(row[count] for row in rows) for count in counts] == [2, 110, 4, 116]


@pytest.mark.parametrize(
    ("ending", "paid_back"),
    [
        *(({"outcome": code}, True) for code in ("queue_full", "no_pipeline", "queue_timeout")),
        ({"outcome": "cancelled"}, False),  # or hanging up would have prompts computed for free
        ({"outcome": "pipeline_down", "first_token": 1.0}, False),
    ],
)
async def test_call_that_is_refused_before_any_work_is_paid_back(shared, ending, paid_back):
    tenant, first, second = await two_routers(shared[1], tokens_per_minute=60)
    with ExitStack() as stack:
        await first.admit(tenant, tally := UsageTally("t", None, None, 0, prompt_tokens=50), stack)
        for field, value in ending.items():
            setattr(tally, field, value)
    await first.settle()
    assert (await wait_for(second, tenant, 59) == 0) == paid_back


async def test_tokens_are_paid_back_once_though_a_reply_is_lost(shared, monkeypatch):
    redis = shared[1].redis
    tenant, first, second = await two_routers(shared[1], tokens_per_minute=60)
    send = redis.eval

    async def lose_reply(*arguments):
        await send(*arguments)
        raise RedisError

    await wait_for(first, tenant, 30)
    with ExitStack() as stack:
        await first.admit(tenant, tally := UsageTally("t", None, None, 0, prompt_tokens=20), stack)
        tally.outcome = "queue_full"
    with monkeypatch.context() as patch, pytest.raises(RedisError):
        patch.setattr(redis, "eval", lose_reply)
        await first.settle()
    await first.settle()
    assert await wait_for(second, tenant, 49) in range(17, 21)


async def test_running_call_is_in_the_usage_as_it_goes_and_once(shared, monkeypatch):
    monkeypatch.setattr(usage, "RUNNING_SECONDS", 0)
    monkeypatch.setattr(usage, "FLUSH_SECONDS", 0)
    own, other = UsageLedger(shared[1].redis), UsageLedger(shared[1].redis)

    async def billed():
        await own.flush()
        rows = await other.rows("t", datetime.date.min, datetime.date.max)
        return [sum(row[count] for row in rows) for count in usage.COUNTS]

    own.follow("t", tally := UsageTally("t", "a", 1, 0, prompt_tokens=10))
    assert await billed() == [0] * 5  # it may yet be refused
    tally.first_token, tally.cached_tokens, tally.completion_tokens = 1.0, 4, 3
    assert await billed() == await billed() == [1, 10, 4, 3, 13]
    tally.completion_tokens, tally.outcome = 8, OK
    own.add("t", tally)
    assert await billed() == await billed() == [1, 10, 4, 8, 18]
