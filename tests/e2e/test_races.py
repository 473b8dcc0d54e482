"""Uploads, rollbacks, deletes and collections that race through two routers."""

import asyncio
import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorafleet.registry.management import maintenance
from lorafleet.registry.management.service import Registry
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.store import Store
from support import oracle
from support.cluster import Cluster, eventually
from support.history import Call, is_linearizable
from support.models import deploy, prompt
from support.tenants import Line, code, lines_to_each

NAMES = ("a", "b")
ACTIONS = {"upload": 8, "roll_back": 4, "delete_version": 3, "delete": 1, "keep": 1, "read": 3}


def read(line, key, name):
    entries = line.call(key, "GET", "/v1/adapters").json()["data"]
    for entry in (entry for entry in entries if entry["name"] == name):
        return tuple((v["version"], v["digest"]) for v in entry["versions"]), entry["version"]
    return (), None


def act(line, key, name, action, argument, contents):
    if action == "read":
        return read(line, key, name)
    if action == "upload":
        response = line.put(key, name, contents[argument])
        return response.status_code, response.json().get("version", response.text)
    if action == "roll_back":
        return line.patch(key, name, traffic={argument: 100}).status_code
    if action == "keep":
        return line.patch(key, name, keep_versions=argument).status_code
    reference = name if action == "delete" else f"{name}@{argument}"
    return line.call(key, "DELETE", f"/v1/adapters/{reference}").status_code


def test_model_refuses_a_lost_write_and_a_stale_read():
    first = Call(0, 1, "upload", "x", (201, 1))
    assert is_linearizable([first, Call(0.5, 2, "read", None, ((), None))])
    assert not is_linearizable([first, Call(1.5, 2, "read", None, ((), None))])
    assert not is_linearizable([first, Call(0, 1, "upload", "y", (201, 1))])


@pytest.mark.parametrize("calls", [48, pytest.param(400, marks=pytest.mark.long)])
def test_racing_calls_fit_a_sequential_model(guarded, base, files, s3, tmp_path, calls):
    histories, newest = collections.defaultdict(list), dict.fromkeys(NAMES, 1)

    def race(seed, line):
        draw = random.Random(seed)
        for _ in range(calls // 8):
            name, (action,) = draw.choice(NAMES), draw.choices([*ACTIONS], [*ACTIONS.values()])
            choices = {"upload": [*contents], "keep": [None, 2, 3]}
            argument = draw.choice(choices.get(action) or range(1, newest[name] + 1)[-3:])
            began = time.monotonic()
            answer = act(line, key, name, action, argument, contents)
            histories[name].append(Call(began, time.monotonic(), action, argument, answer))
            if action == "upload" and answer[0] == 201:
                newest[name] = max(newest[name], answer[1])

    async def collect(racers):
        """With no grace at all, where the routers' own collectors wait for 5 s."""
        own = Catalogue(guarded.redis.url), Store("s3://bucket/store"), tmp_path
        registry = Registry(deploy(base), *own)
        while True:
            last = all(racer.done() for racer in racers)
            await maintenance.collect(registry, grace=0)
            if last:
                return await registry.close()
            await asyncio.sleep(0.02)

    with lines_to_each(guarded, 4) as lines, ThreadPoolExecutor(8) as threads:
        tenant, key = lines[0].new_tenant()
        contents = {
            lines[0].put(key, "a", files(i), dry_run=True).json()["digest"]: files(i)
            for i in range(5)
        }
        racers = [threads.submit(race, *entry) for entry in enumerate(lines)]
        asyncio.run(collect(racers))
        for racer in racers:
            racer.result()
        everything = [call for history in histories.values() for call in history]
        print(collections.Counter(call.action for call in everything))
        assert any(a.began < b.began < a.ended for a in everything for b in everything)

        kept = set()
        for name in NAMES:
            versions, _ = last = read(lines[0], key, name)
            now = time.monotonic()
            assert is_linearizable([*histories[name], Call(now, now, "read", None, last)])
            for number, digest in versions:
                kept.add(digest.removeprefix("sha256:"))
                assert lines[1].served(key, f"{name}@{number}") == f"{name}@{number}"
    top = f"bucket/store/adapters/{tenant}"
    eventually(lambda: {path.split("/")[4] for path in s3.find(f"{top}/")} == kept)


@pytest.mark.long
def test_two_deployments_with_other_targets_share_one_redis(guarded, base, adapter, tmp_path):
    """`guarded` leaves down_proj out, and the second serves nothing else."""
    shared = "--redis-url", guarded.redis.url, "--store", "s3://bucket/store"
    flags = "--lora-target-modules", "down_proj", "--api-key", "secret", "--device", "cpu"
    folders = {name: adapter(base, target_modules=[name]) for name in ("q_proj", "down_proj")}

    def assert_serves(cluster, name):
        peft = oracle.load_oracle(base, folders[name])
        oracle.assert_equals_oracle(peft, prompt(20), *cluster.score(name, prompt(20)))

    guarded.add("q_proj", folders["q_proj"])
    with Cluster(base, tmp_path, *shared, *flags, key="secret") as second:
        second.add("down_proj", folders["down_proj"])
        for cluster, own, other in ((guarded, *folders), (second, *reversed(folders))):
            assert code(cluster.complete(other, [5])) == (409, "applies_nowhere")
            assert_serves(cluster, own)
        assert [c.call("GET", "/ready").json()["pipelines"] for c in (guarded, second)] == [2, 1]

        here, there = Line(guarded.url), Line(second.url)
        tenant, key = here.new_tenant()
        assert there.complete(key, "base").status_code == 200
        here.admin("DELETE", f"/{tenant}")
        assert there.complete(key, "base").status_code == 401
    assert_serves(guarded, "q_proj")
