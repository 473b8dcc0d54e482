"""Fairness, routing and autoscaling, measured through HTTP. `-s` shows the figures."""

import contextlib
import itertools
import json
import random
import socket
import statistics
import time
from collections import Counter

import pytest

from support.cluster import BASE, Cluster, eventually
from support.models import prompt, save_model
from support.tenants import ADMIN_KEY, Line, variant
from support.traffic import Traffic, zipf

pytestmark = pytest.mark.long


def register(cluster, key, prefix, count, folder):
    line, names = Line(cluster.url), [f"{prefix}{i}" for i in range(count)]
    with line.http:
        for i, name in enumerate(names):
            assert line.put(key, name, variant(folder, i)).status_code == 201
    return names


def all_ok(*traffics):
    return {call.outcome for traffic in traffics for call in traffic.calls} == {"ok"}


def test_flood_does_not_hold_up_a_second_tenant(base, adapter, tmp_path):
    folder, draw, seconds = adapter(base), random.Random(0), 10
    flags = ["--device", "cpu", "--max-loras", 8, "--admin-key", ADMIN_KEY]
    with Cluster(base, tmp_path, *flags, key=ADMIN_KEY) as cluster:
        keys = [
            cluster.call("POST", "/admin/tenants", json={"name": name}).json()["api_key"]
            for name in ("flooder", "second")
        ]
        many = register(cluster, keys[0], "many", 32, folder)
        cold = iter(register(cluster, keys[1], "cold", 80, folder))
        asks = ((cluster.url, draw.choice(many), prompt(32, i)) for i in itertools.count())

        def generated():
            return sum(len(call.tokens) for call in flood.calls)

        alone, beside, seconds_beside, flooded, second = 0, 0, 0, [], []
        with Traffic(asks, 64, keys[0], max_tokens=64) as flood:
            time.sleep(5)
            for _ in range(2):  # in turns, since the machine's speed drifts
                before = generated()
                time.sleep(seconds)
                alone += generated() - before
                before, began, first = generated(), time.monotonic(), len(flood.calls)
                own = ((cluster.url, name, prompt(32)) for name in itertools.islice(cold, 40))
                with Traffic(own, 1, keys[1], max_tokens=16) as light:
                    light.join(seconds)
                beside += generated() - before
                seconds_beside += time.monotonic() - began
                flooded += flood.calls[first:]
                second += light.calls
        cluster.assert_nothing_held()

    assert all_ok(flood) and {call.outcome for call in second} == {"ok"}
    p95 = statistics.quantiles([c.first - c.sent for c in second], n=20, method="inclusive")[-1]
    median = statistics.median(call.first - call.sent for call in flooded)
    rates = alone / (2 * seconds), beside / seconds_beside
    print(
        f"\nThe second's p95 {p95:.3f} s of {len(second)}, the "
        f"flooder's median {median:.3f} s; tokens/s {rates[0]:.0f} alone, {rates[1]:.0f} beside"
    )
    assert p95 <= median / 4
    assert rates[1] >= 0.7 * rates[0]


def loads_and_tokens(base, folder, state, *sizes):
    """Of each pipeline, under Zipf traffic that is dealt at random to clusters of these sizes."""
    draw, clusters = random.Random(0), []
    with contextlib.ExitStack() as stack:
        for i, size in enumerate(sizes):
            flags = ["--device", "cpu", "--max-loras", 8, "--pipelines", size]
            clusters.append(stack.enter_context(Cluster(base, state / str(i), *flags)))
            names = register(clusters[-1], None, "a", 64, folder)
        asks = ((draw.choice(clusters).url, name, prompt(16)) for name in zipf(names, 3000))
        with Traffic(asks, 8, max_tokens=8) as traffic:
            traffic.join()
        assert all_ok(traffic)
        for cluster in clusters:
            cluster.assert_nothing_held()
        return [
            [n for cluster in clusters for n in cluster.metric(f"lorafleet_{name}_total")]
            for name in ("slot_loads", "engine_generated_tokens")
        ]


def test_routing_saves_slot_loads_and_keeps_the_balance(base, adapter, tmp_path):
    folder = adapter(base)
    loads, tokens = loads_and_tokens(base, folder, tmp_path / "routed", 2)
    random_loads, _ = loads_and_tokens(base, folder, tmp_path / "random", 1, 1)
    print(f"\nslot loads {loads} routed, {random_loads} at random; tokens {tokens}")
    assert sum(loads) <= 0.7 * sum(random_loads)
    assert max(tokens) <= 0.6 * sum(tokens)


@pytest.mark.parametrize("stages", [1, 2])
def test_pipelines_are_added_for_a_queue_and_drained_without_loss(base, tmp_path, stages):
    flags = ["--device", "cpu", "--pipeline-parallel-size", stages, "--max-num-seqs", 8]
    with Cluster(base, tmp_path, *flags, "--max-pipelines", 2, "--scale-down-seconds", 5) as c:

        def asks():
            return ((c.url, BASE, prompt(16, i)) for i in itertools.count())

        def ready():
            return c.call("GET", "/ready").json()["pipelines"]

        with Traffic(asks(), 3, max_tokens=480) as steady:
            time.sleep(15)
            assert len(c.replicas("StageReplica")) == stages
            began = time.monotonic()
            with Traffic(asks(), 32, max_tokens=32) as flood:
                eventually(lambda: ready() == 2, 120, 0.5)
                up = time.monotonic()
                eventually(lambda: min(c.metric("lorafleet_requests_running")) > 0)
                assert len(c.replicas("StageReplica")) == 2 * stages
                time.sleep(8)
            quiet = time.monotonic()
            eventually(lambda: len(c.replicas("StageReplica")) == stages, 120, 0.5)
            print(f"\nup after {up - began:.0f} s, down after {time.monotonic() - quiet:.0f} s")
        assert all_ok(steady, flood), Counter(call.outcome for call in steady.calls + flood.calls)
        assert ready() == 1
        c.assert_nothing_held()


def test_client_that_stops_reading_frees_its_work(tmp_path):
    model = save_model("qwen2", tmp_path / "model", max_position_embeddings=1 << 16)
    body = {"model": BASE, "prompt": [5], "max_tokens": 60_000, "ignore_eos": True, "n": 4}
    body = json.dumps(body | {"stream": True, "logprobs": 20}).encode()
    with Cluster(model, tmp_path / "state", "--device", "cpu") as cluster:
        host, port = cluster.url.removeprefix("http://").split(":")
        with socket.create_connection((host, int(port))) as client:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body)}"
            client.sendall(f"{head}\r\n\r\n".encode() + body)
            eventually(lambda: cluster.metric("lorafleet_requests_running") == [4])
            eventually(lambda: cluster.metric("lorafleet_requests_running") == [0], 60, 1)
            cluster.assert_nothing_held()
            assert cluster.metric("lorafleet_engine_generated_tokens_total")[0] < 4 * 60_000
