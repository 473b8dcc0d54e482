"""A catalogue of 100,000 versions against one of 100: two servers that are called in turn."""

import asyncio
import contextlib
import statistics
import time

import pytest
from msgspec.structs import replace

from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.launch.preflight import prepare
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.catalogue import Catalogue, write_record
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.tenant_record import DEFAULT_TENANT
from support import oracle
from support.cluster import Cluster
from support.models import prompt
from support.tenants import Line, OwnRedis, variant

pytestmark = pytest.mark.long
FEW, MANY = 100, 100_000
CALLED = [f"z{number}" for number in range(4)]  # they sort past the versions that are listed
SCRAPE_SECONDS, ROUNDS = 15, 5  # the chart's interval, for longer than one of planning


async def fill(url, total):
    """Adds versions that each have a digest and a plan's summary, but no files.

    A tenth belong to ten names, as a training loop leaves them, and the rest have a name each.
    """
    catalogue = Catalogue(url)
    model = await catalogue.record(DEFAULT_TENANT, CALLED[0])
    summary = await catalogue.redis.hgetall(
        redis_keys.SUMMARIES + adapter_key(DEFAULT_TENANT, model.versions[1].digest)
    )
    counts = [total // 100] * 10 + [1] * (total - total // 10 - len(CALLED))
    batch = catalogue.redis.pipeline(transaction=False)
    for name, count in enumerate(counts):
        digests = {n: f"sha256:{name:032x}{n:032x}" for n in range(1, count + 1)}
        versions = {n: replace(model.versions[1], digest=own) for n, own in digests.items()}
        record = replace(model, versions=versions, last_version=count)
        write_record(batch, DEFAULT_TENANT, f"a{name}", Record(), record, time.time())
        for digest in digests.values():
            batch.hset(redis_keys.SUMMARIES + adapter_key(DEFAULT_TENANT, digest), mapping=summary)
        if len(batch) > 10_000:
            await batch.execute()
    await batch.execute()
    await catalogue.close()


class Served:
    def __init__(self, stack, base, trained, state, total):
        self.trained, self.redis = trained, stack.enter_context(OwnRedis())
        flags = {"model": str(base), "state_dir": state, "device": "cpu"}
        called = {name: str(trained) for name in CALLED}
        prepare(load_settings(flags | {"lora_modules": called}), self.redis.url, False)
        asyncio.run(fill(self.redis.url, total))
        flags = "--device", "cpu", "--redis-url", self.redis.url, "--kv-cache-tokens", 4096
        self.cluster = stack.enter_context(Cluster(base, state, *flags))
        (self.router,), self.line = self.cluster.replicas("Router"), Line(self.cluster.url)
        self.scrapes, self.calls = [], []

    def processor_seconds(self):
        """Of the router and Redis together."""
        redis = self.redis.client.info("cpu")
        return sum(self.router.cpu_times()[:2]) + redis["used_cpu_sys"] + redis["used_cpu_user"]

    def push_and_scrape(self, turn):
        assert self.line.put(None, "a", variant(self.trained, 1 + turn)).status_code == 201
        began = time.monotonic()
        text = self.line.call(None, "GET", "/metrics").raise_for_status().text
        self.scrapes.append(time.monotonic() - began)
        assert f'skipped_modules{{adapter="a",tenant="default",version="{1 + turn}"}}' in text

    def call(self):
        turn = len(self.calls)
        reply = self.line.complete(None, CALLED[turn % len(CALLED)], prompt(32, seed=turn))
        self.calls.append(reply.raise_for_status().elapsed.total_seconds())


def test_100_000_versions_are_scraped_in_a_second_and_slow_no_call(base, tmp_path):
    trained = oracle.save_adapter(base, tmp_path / "adapter")
    with contextlib.ExitStack() as stack:
        many, few = (Served(stack, base, trained, tmp_path / str(n), n) for n in (MANY, FEW))
        before = few.processor_seconds(), many.processor_seconds()
        for turn in range(ROUNDS):
            until = time.monotonic() + SCRAPE_SECONDS
            few.push_and_scrape(turn)
            many.push_and_scrape(turn)
            while time.monotonic() < until:
                few.call()
                many.call()
        spent = few.processor_seconds() - before[0], many.processor_seconds() - before[1]
        costs = {
            "median": [statistics.median(own.calls) for own in (few, many)],
            "mean": [statistics.mean(own.calls) for own in (few, many)],
            "processor time, scrapes included": [seconds / len(few.calls) for seconds in spent],
        }
        print(f"\n/metrics: {', '.join(f'{seconds:.2f}' for seconds in many.scrapes)} s")
        for name, (small, large) in costs.items():
            print(f"{len(few.calls)} calls, {name}: {1e3 * small:.1f} and {1e3 * large:.1f} ms")
        print("routers:", *(own.router.memory_info().rss >> 20 for own in (few, many)), "MiB")

        listed = len(many.cluster.metric("lorafleet_adapter_skipped_modules"))
        (unlisted,) = many.cluster.metric("lorafleet_adapter_versions_unlisted")
        assert listed + unlisted == MANY + ROUNDS
        assert many.cluster.metric("lorafleet_adapter_loaded_modules", adapter=CALLED[0])
    assert max(many.scrapes) <= 1
    assert all(large <= 1.5 * small for small, large in costs.values())
