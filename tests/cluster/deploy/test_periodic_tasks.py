"""What routers do in the background: who does the maintenance, and what an idle one costs."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.serving.context import Target
from lorafleet.registry.management import maintainer, maintenance
from lorafleet.registry.management.inventory import Inventory
from lorafleet.registry.management.maintainer import Maintainer
from lorafleet.registry.storage.mirror import Mirror
from support import shelf
from support.bare_router import bare_router, soon
from support.models import deploy
from support.tenants import ADMIN_KEY, OwnRedis, variant

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def redis():
    with OwnRedis() as server:
        yield server


async def test_one_router_collects_and_one_of_each_deployment_plans(
    model, redis, tmp_path, monkeypatch
):
    done = Counter()

    async def plan_all(registry, goes_on):
        done["plan", routers[registry]] += goes_on()

    async def collect(registry):
        done["collect", routers[registry]] += 1

    async def round_of(*names):
        done.clear()
        for name in names:
            for task in (parts[name].renew, parts[name].plan, parts[name].collect):
                await task()
        return sorted(+done)

    for module, name, value in [
        (maintenance, "plan_all", plan_all),
        (maintenance, "collect", collect),
        (maintenance, "GRACE_SECONDS", 0),
        (maintainer, "PLAN_SECONDS", 0),
        (maintainer, "LEASE_SECONDS", 1),
    ]:
        monkeypatch.setattr(module, name, value)
    old, new = deploy(model("llama")), deploy(model("llama"), targets=("q_proj",))
    async with contextlib.AsyncExitStack() as stack:
        routers = {
            await stack.enter_async_context(shelf.opened(flags, redis.url, tmp_path)): name
            for name, flags in {"old 1": old, "old 2": old, "new 1": new, "new 2": new}.items()
        }
        unplanned = SimpleNamespace(all_planned=lambda: asyncio.sleep(0, False))
        parts = {n: Maintainer(r, Mirror(r.catalogue.redis), unplanned) for r, n in routers.items()}
        expected = [("collect", "old 1"), ("plan", "new 1"), ("plan", "old 1")]
        assert await round_of(*parts) == await round_of(*reversed(parts)) == expected

        await parts["new 2"].release()  # it holds nothing, so this frees nothing
        assert await round_of("new 2") == []
        await parts["new 1"].release()
        assert await round_of("new 2", "new 1") == [("plan", "new 2")]

        async def taken_over():  # "old 1" has died
            return len(await round_of("old 2", "new 2")) == 3

        await soon(taken_over, 5)
        last = await round_of(*parts)
        assert len(last) == 3 and {name for _, name in last} == {"old 2", "new 2"}


async def test_records_are_read_for_planning_only_after_a_change(
    model, adapter, redis, tmp_path, monkeypatch
):
    monkeypatch.setattr(maintainer, "PLAN_SECONDS", 0)
    folder = adapter(model("llama"))
    async with shelf.opened(deploy(model("llama")), redis.url, tmp_path) as registry:
        mirror = Mirror(registry.catalogue.redis)
        own = Maintainer(registry, mirror, Inventory(registry, mirror))

        async def reads_records():
            await mirror.catch_up()
            await own.renew()
            redis.client.config_resetstat()
            await own.plan()
            return "cmdstat_eval" in redis.client.info("commandstats")

        for number in (1, 2):
            await shelf.register(registry, "a", variant(folder, number))
            assert [await reads_records(), await reads_records()] == [True, False]


async def test_idle_router_asks_redis_a_few_times_a_second(model, redis, tmp_path):
    async with bare_router(model("llama"), redis.url, tmp_path):
        await asyncio.sleep(0.3)
        redis.client.config_resetstat()
        await asyncio.sleep(2)
        # Four of these look for the pipeline that is missing here.
        assert redis.client.info("stats")["total_reads_processed"] / 2 <= 12


async def test_tenant_that_takes_a_used_name_starts_with_no_series(model, adapter, redis, tmp_path):
    files = variant(adapter(model("llama")), 1)
    async with bare_router(model("llama"), redis.url, tmp_path) as router:
        fleet = router.fleet

        async def end_calls(tenant_id):
            for name, version in ((None, None), ("a", 1)):
                tally = UsageTally(tenant_id, name, version, 0, prompt_tokens=50, outcome=OK)
                with contextlib.ExitStack() as stack:
                    await fleet.admit(Target(tenant_id, None, None, {}), tally, stack)
            await fleet.registry.catalogue.count_rejection(tenant_id, "too_large")

        async def counters():
            lines = (await router.call(ADMIN_KEY, "GET", "/metrics")).text.splitlines()
            return sorted(line for line in lines if 'tenant="t' in line and "_total{" in line)

        await router.new_tenant(name="t")
        await shelf.register(fleet.registry, "a", files, "t")
        await end_calls("t")
        assert len(first := await counters()) >= 9
        await router.admin("DELETE", "/t")
        await router.new_tenant(name="t", quota={"tokens_per_minute": 110})
        await shelf.register(fleet.registry, "a", files, "t~2")
        await end_calls("t")  # the first tenant's calls and uploads can outlast it
        assert await counters() == []
        await end_calls("t~2")  # they have spent none of its tokens either
        assert await counters() == first
