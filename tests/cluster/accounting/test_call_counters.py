"""The totals that routers share, on a real Redis."""

import asyncio

import pytest
from prometheus_client import Metric
from redis import RedisError

from lorafleet.cluster.accounting.call_counters import CLUSTER, OTHER, CallCounters
from lorafleet.cluster.accounting.tally import UsageTally
from lorafleet.cluster.dispatch.pipeline_client import Pipeline
from lorafleet.cluster.host.private_redis import private_redis
from lorafleet.cluster.monitoring import call_metrics, pipeline_metrics
from lorafleet.cluster.monitoring.exposition import listed_versions
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.replicas.counters import Counters


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    with private_redis(folder / "redis", folder / "r.sock") as (url, _):
        yield url


@pytest.fixture
def on_redis(redis_url):
    async def session(work):
        catalogue = Catalogue(redis_url)
        try:
            await catalogue.redis.flushall()
            return await work(catalogue.redis)
        finally:
            await catalogue.close()

    return lambda work: asyncio.run(session(work))


def call(adapter="a", **fields):
    times = {"first_token": 10.2, "last_token": 10.6, "outcome": "ok"}
    usage = {"prompt_tokens": 7, "completion_tokens": 5}
    return UsageTally("t", adapter, adapter and 1, 10.0, **times | usage | fields)


def samples(families: list[Metric], name, **labels):
    found = (sample for family in families for sample in family.samples)
    return [s.value for s in found if s.name == name and labels.items() <= s.labels.items()]


def test_every_router_reads_the_sum_of_all(on_redis):
    async def work(redis):
        one, two = CallCounters(redis, "c", retries=lambda: 3), CallCounters(redis, "c")
        elsewhere = CallCounters(redis, "another cluster")
        one.record(call(), partial=True)
        two.record(call(completion_tokens=10, choices=2))
        two.record(call(None, first_token=None, completion_tokens=0, outcome="cancelled"))
        elsewhere.record(call())
        for meters in (one, two, elsewhere):
            await meters.flush()
        assert await one.totals() == await two.totals()
        return list(call_metrics.families(await one.totals()))

    found = on_redis(work)
    assert samples(found, "lorafleet_requests_total", adapter="a", outcome="ok") == [2]
    assert samples(found, "lorafleet_requests_total", adapter="", outcome="cancelled") == [1]
    assert samples(found, "lorafleet_completion_tokens_total", adapter="a") == [15]
    assert samples(found, "lorafleet_partial_requests_total") == [1]
    assert samples(found, "lorafleet_retries_total") == [3]
    assert samples(found, "lorafleet_time_to_first_token_seconds_bucket", le="0.1") == [0]
    assert samples(found, "lorafleet_time_to_first_token_seconds_bucket", le="0.25") == [2]
    assert samples(found, "lorafleet_time_per_output_token_seconds_sum") == [pytest.approx(0.2)]


@pytest.mark.parametrize("arrives", ["never", "at once", "after the next"])
def test_a_batch_that_got_no_reply_counts_once(on_redis, monkeypatch, arrives):
    async def work(redis):
        meters, real, sent = CallCounters(redis, "c"), redis.eval, []

        async def cut(*arguments):
            sent.extend(arguments)
            if arrives == "at once":
                await real(*arguments)
            raise RedisError

        meters.record(call())
        with monkeypatch.context() as patch, pytest.raises(RedisError):
            patch.setattr(redis, "eval", cut)
            await meters.flush()
        meters.record(call())
        await meters.flush()
        if arrives == "after the next":
            await real(*sent)
        return await meters.totals()

    assert on_redis(work)["t", "a", "1"]["requests ok"] == 2


def test_adapters_past_the_limit_share_a_row_until_there_is_room(on_redis):
    async def work(redis):
        meters = CallCounters(redis, "c", limit=3)
        for name in "abcdeab":
            meters.record(call(name))
            await meters.flush()
        full = await meters.totals()
        await meters.drop(call_metrics.outlived(full, {("t", "a", 1)}, {"t"}))
        meters.record(call("e"))
        return full, await meters.totals()

    full, later = (
        {row[1]: counts["requests ok"] for row, counts in totals.items() if row != CLUSTER}
        for totals in on_redis(work)
    )
    assert full == {"a": 2, "b": 2, "c": 1, OTHER: 2}
    assert later == {"a": 2, "e": 1, OTHER: 2}


def test_rows_go_with_their_tenant_or_after_a_day_unused():
    day, rows = call_metrics.IDLE_SECONDS, [("t", "a", "1"), ("t", "", ""), ("gone", "", "")]
    totals = {row: {"used": used} for row, used in zip(rows, [0, day + 1, day], strict=True)}
    assert call_metrics.outlived(totals, {("t", "a", 1)}, {"t"}) == {rows[0], rows[2]}


def test_a_router_that_heard_a_pipeline_earlier_shows_no_lower_count(on_redis):
    async def work(redis):
        shown = []
        for steps in (5, 9, 7, 10):
            pipeline = Pipeline("p")
            pipeline.counters = Counters(steps=steps)
            families = await pipeline_metrics.counters(redis, "c", [pipeline])
            shown += samples(families, "lorafleet_engine_steps_total")
        return shown

    assert on_redis(work) == [5, 9, 9, 10]


def test_versions_past_the_limit_are_listed_only_while_in_a_slot():
    versions = [("t", name, 1, name, None) for name in "abcde"]
    listed = listed_versions(versions, [versions[0], versions[4]], limit=2)
    assert [version[1] for version in listed] == ["a", "b", "e"]
