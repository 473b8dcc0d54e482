"""One tenant floods each route, eight calls at once, while another chats. Run with -s for figures.

The routes are the application's own list, so a new one is flooded without being named here. Only
its costliest valid bodies have to be added, in support/floods.py.
"""

import asyncio
import contextlib
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from lorafleet.cluster.http.app import operations
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.catalogue import Catalogue, write_record
from lorafleet.registry.storage.record import Record
from support import floods, oracle
from support.cluster import BASE, Cluster, eventually
from support.models import save_model
from support.tenants import ADMIN_KEY, Line, OwnRedis, variant

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

MIB = 1 << 20
CONTEXT = 16384
LEAST_SECONDS, MOST_SECONDS = 1.0, 10.0  # of one flood, whose clients then hang up
SHORT_CHAT = {"model": BASE, "messages": floods.CHAT, "max_tokens": 8, "ignore_eos": True}


async def fill_catalogue(url, tenant):
    """Gives the tenant many names, versions and days of usage, faster than its routes could."""
    catalogue = Catalogue(url)
    one, batch = await catalogue.record(tenant, floods.ADAPTER), catalogue.redis.pipeline(False)
    for i in range(floods.NAMES):
        write_record(batch, tenant, f"name-{i}", Record(), one, time.time())
    versions = dict.fromkeys(range(1, floods.VERSIONS + 1), one.versions[1])
    many = replace(one, versions=versions, last_version=floods.VERSIONS)
    write_record(batch, tenant, floods.ADAPTER, one, many, time.time())
    counts = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    used = {f"name-{i}@1:{count}": 1 for i in range(1000) for count in counts}
    for day in (f"2026-01-{number:02}" for number in range(1, 31)):
        batch.zadd(redis_keys.DAYS + tenant, {day: 0})
        batch.hset(f"{redis_keys.USAGE}{tenant}:{day}", mapping=used)
    entry = (await catalogue.redis.xrange(redis_keys.AUDIT + tenant))[-1][1]
    for _ in range(1000):
        batch.xadd(redis_keys.AUDIT + tenant, entry)
    await batch.execute()
    await catalogue.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A tiny model with a real tokenizer, one router, and the two tenants."""
    folder = tmp_path_factory.mktemp("neighbours")
    real = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    base = save_model("llama", folder / "m", vocab_size=len(real), max_position_embeddings=CONTEXT)
    real.save_pretrained(base)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(OwnRedis())
        flags = "--admin-key", ADMIN_KEY, "--redis-url", redis.url, "--device", "cpu"
        flags += "--kv-cache-tokens", 16 * CONTEXT, "--adapter-root", folder / "{tenant}"
        cluster = stack.enter_context(Cluster(base, folder / "state", *flags))
        lines = [Line(cluster.url) for _ in range(2)]
        for line in lines:
            stack.callback(line.http.close)
        (tenant, key), (_, neighbour) = lines[0].new_tenant(), lines[0].new_tenant()
        files = variant(oracle.save_adapter(base, folder / "adapter"), 1)
        assert lines[0].put(key, floods.ADAPTER, files).is_success
        classifier = oracle.save_adapter(base, folder / "c", task_type="SEQ_CLS", labels=1024)
        assert lines[0].put(key, floods.CLASSIFIER, variant(classifier, 1)).is_success
        asyncio.run(fill_catalogue(redis.url, tenant))
        for warming in (key, neighbour):
            assert (
                lines[0].call(warming, "POST", "/v1/chat/completions", json=SHORT_CHAT).is_success
            )
        (router,) = cluster.replicas("Router")
        yield SimpleNamespace(
            cluster=cluster,
            lines=lines,
            tenant=tenant,
            key=key,
            neighbour=neighbour,
            router=router,
            memory=router.memory_info().rss,
        )


def beside(site, kinds, key, at_once, patience=MOST_SECONDS):
    """Times the neighbour's chats and /health while `kinds` are sent in turn, again and again."""
    began, turns, statuses = time.monotonic(), itertools.cycle(kinds), set()

    def flood():
        while (spent := time.monotonic() - began) < LEAST_SECONDS:
            with contextlib.suppress(TimeoutError):
                statuses.add(next(turns).send(site.cluster.url, key, patience - spent)[0])

    def timed(line, *call, **options):
        seconds = []
        while not seconds or not all(sender.done() for sender in senders):
            start = time.monotonic()
            assert line.call(site.neighbour, *call, **options).status_code == 200
            seconds.append(time.monotonic() - start)
            peak.append(site.router.memory_info().rss)
            time.sleep(0.02)
        return seconds

    peak = []
    with ThreadPoolExecutor(at_once + 1) as threads:
        senders = [threads.submit(flood) for _ in range(at_once)]
        health = threads.submit(timed, site.lines[1], "GET", "/health")
        chats = timed(site.lines[0], "POST", "/v1/chat/completions", json=SHORT_CHAT)
    for sender in senders:
        sender.result()
    assert statuses <= {*range(200, 500), 503}, kinds[0].name
    return SimpleNamespace(
        chat=statistics.mean(chats), health=max(health.result()), peak=max(peak), statuses=statuses
    )


def beside_a_long_prompt(site):
    """Times the chats beside prompts of 2,300 tokens, none of which is in the prefix cache."""
    texts = (f"{time.monotonic_ns()} {floods.prose(8000)}" for _ in range(100))
    bodies = (floods.encoded({"model": BASE, "prompt": text, "max_tokens": 1}) for text in texts)
    kinds = [floods.Flood("ordinary", "POST", "/v1/completions", body) for body in bodies]
    found = beside(site, kinds, site.key, 1, patience=120)
    assert found.statuses == {200}
    return found.chat


@pytest.mark.parametrize("operation", operations(), ids=lambda operation: operation.route)
def test_flood_of_a_route_does_not_hurt_a_neighbour(site, operation):
    key = ADMIN_KEY if operation.key in ("admin", "metrics") else site.key
    rounds = {"wrong heads": [*floods.wrong_heads(operation, site.tenant)]}
    if operation.body:
        wrong = [*floods.wrong_bodies(operation, site.tenant)]
        worst = floods.costliest(operation, wrong)
        rounds |= {"wrong bodies": wrong[1::3], worst.name: [worst]}
    rounds |= {flood.name: [flood] for flood in floods.valid(operation, site.tenant, CONTEXT)}
    ordinary, faults = beside_a_long_prompt(site), []
    for name, kinds in rounds.items():
        found = beside(site, kinds, key, 8)
        figures = (
            f"{operation.route:44} {name:34} {sorted(found.statuses)!s:16} "
            f"chat {1000 * found.chat:4.0f} ms = {found.chat / ordinary:.2f} times, health "
            f"{1000 * found.health:3.0f} ms, peak +{(found.peak - site.memory) // MIB} MiB"
        )
        print(f"\n{figures}", end="")
        faults += [figures] * (found.chat > 3 * ordinary or found.health > 1)
    assert site.lines[0].call(site.key, "POST", "/resume").is_success
    eventually(lambda: site.router.memory_info().rss < site.memory + 300 * MIB)
    print(
        f"\n{operation.route:44} kept +{(site.router.memory_info().rss - site.memory) // MIB} MiB"
    )
    assert site.cluster.replicas("Router") == [site.router]
    assert not faults
