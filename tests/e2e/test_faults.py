"""Steady traffic and uploads on two nodes, while each kind of process is killed or frozen."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter

import pytest
import requests
import torch

from support import oracle
from support.cluster import alive, eventually, replicas_among
from support.models import prompt
from support.own_ray import OwnRay, family
from support.tenants import OwnRedis, variant
from support.traffic import Traffic

pytestmark = pytest.mark.long

RECOVERY_SECONDS, QUIET_SECONDS, REDIS_AWAY_SECONDS = 60, 6, 15


@contextlib.contextmanager
def uploading(cluster, seeds, folder, accepted):
    """A new adapter every other second. Those that get a 201 are added to `accepted`."""
    stop = threading.Event()

    def upload():
        for i in itertools.count():
            if stop.wait(2):
                return
            (own := folder / f"late-{i}").mkdir()
            for name, content in variant(seeds[i % len(seeds)], 1000 * (i + 1)).items():
                (own / name).write_bytes(content)
            with contextlib.suppress(requests.ConnectionError):  # its router was killed
                if cluster.put(own.name, own).status_code == 201:
                    accepted[own.name] = own

    (thread := threading.Thread(target=upload)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def is_whole(ray, cluster):
    routers = ray.replicas("Router")
    listening = [r for r in routers if any(is_public(c, cluster) for c in r.net_connections())]
    if len(listening) != 2 or len(ray.replicas("StageReplica")) != 4:
        return False
    with contextlib.suppress(requests.ConnectionError):  # each connection finds a router anew
        close = {"Connection": "close"}
        seen = (cluster.call("GET", "/ready", headers=close).json() for _ in range(12))
        return all(ready.get("pipelines") == 2 for ready in seen)


def is_public(connection, cluster):
    return connection.status == "LISTEN" and cluster.url.endswith(f":{connection.laddr.port}")


def files_leased(redis):
    return redis.client.zrangebyscore("lorafleet:leases", time.time(), "inf")


def assert_equal_oracle(base, folders, calls, afterwards):
    for name, folder in folders.items():
        peft = oracle.load_oracle(base, folder)
        oracle.assert_equals_oracle(peft, prompt(20), *afterwards[name])
        for call in (call for call in calls if call.model == name):
            expected = oracle.logprobs(peft, call.prompt + call.tokens)[len(call.prompt) - 1 : -1]
            own = expected.gather(1, torch.tensor(call.tokens)[:, None])[:, 0]
            assert len(own) == 12
            for other in (torch.tensor(call.logprobs), expected.amax(1)):
                assert (own - other).abs().max() <= oracle.TOLERANCE


def test_cluster_recovers_from_each_fault_and_answers_exactly(base, adapter, tmp_path):
    seeds = [adapter(base, seed=seed) for seed in range(6)]
    folders = {f"first-{i}": folder for i, folder in enumerate(seeds)}
    draw, windows = random.Random(0), {}

    with contextlib.ExitStack() as stack:
        redis, ray = stack.enter_context(OwnRedis()), stack.enter_context(OwnRay())
        node = ray.add_node()
        eventually(lambda: ray.count_nodes() == 2, 120)
        flags = ["--pipelines", 2, "--pipeline-parallel-size", 2, "--routers", 2, "--max-loras", 4]
        cluster = stack.enter_context(ray.serve(base, tmp_path, "--redis-url", redis.url, *flags))
        for name, folder in folders.items():
            cluster.add(name, folder)

        def kill_node():
            assert replicas_among(family(node), "StageReplica")
            killed = ray.kill(node)
            ray.add_node()
            return killed

        def hit(name, index, how):
            getattr(victim := ray.replicas(name)[index], how)()
            return [victim]

        def freeze(lead):
            def leads(stage):  # only stage 0 has links to the routers' own processes
                near = {c.laddr for r in ray.replicas("Router") for c in r.net_connections()}
                return sum(c.raddr in near for c in stage.net_connections())

            (victim := (max if lead else min)(ray.replicas("StageReplica"), key=leads)).suspend()
            return [victim]

        def kill_redis():
            with redis.killed():
                time.sleep(REDIS_AWAY_SECONDS)
            return []

        faults = {
            "node killed": kill_node,
            "stage killed": lambda: hit("StageReplica", 0, "kill"),
            "router killed": lambda: hit("Router", 0, "kill"),
            "Redis killed": kill_redis,
            "first stage frozen": lambda: freeze(lead=True),
            "second stage frozen": lambda: freeze(lead=False),
        }
        asks = (
            (cluster.url, draw.choice([*folders]), prompt(20, draw.randrange(4)))
            for _ in itertools.count()
        )
        traffic = Traffic(asks, 6, pause=0.3, max_tokens=12, logprobs=0)
        with traffic, uploading(cluster, seeds, tmp_path, folders):
            for name, fault in faults.items():
                time.sleep(QUIET_SECONDS)
                began, victims = time.monotonic(), fault()
                eventually(lambda v=victims: not alive(v) and is_whole(ray, cluster), 150, 1)
                windows[name] = began, time.monotonic()
                print(f"{name}: whole again after {windows[name][1] - began:.0f} s", flush=True)
            time.sleep(QUIET_SECONDS)
            assert files_leased(redis)

        afterwards = {name: cluster.score(name, prompt(20)) for name in folders}
        cluster.assert_nothing_held()
        eventually(lambda: not files_leased(redis), 90)

    calls, outside = traffic.calls, traffic.calls
    for name, (began, ended) in windows.items():
        during = [call for call in calls if call.ended >= began and call.sent <= ended]
        outside = [call for call in outside if call.ended < began or call.sent > ended]
        longest = max(call.ended - call.sent for call in during)
        print(f"{name}: {dict(Counter(call.outcome for call in during))}, longest {longest:.0f} s")
    outcomes = Counter(call.outcome for call in outside)
    print(f"outside: {dict(outcomes)}; {len(folders) - len(seeds)} uploads accepted")
    assert_equal_oracle(base, folders, [call for call in calls if call.outcome == "ok"], afterwards)
    assert not {"hung", "quiet_cut"} & {call.outcome for call in calls}
    assert outcomes["ok"] >= 0.99 * len(outside) > 0
    assert len(folders) > len(seeds)
    assert all(ended - began <= RECOVERY_SECONDS for began, ended in windows.values())
