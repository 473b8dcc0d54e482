"""A router whose Redis fails over, stops taking writes, or is frozen."""

import asyncio
import signal
from types import SimpleNamespace

import pytest
from redis import RedisError

from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.deploy import discovery
from lorafleet.cluster.deploy.rendezvous import RedisRendezvous
from lorafleet.cluster.http.app import document
from lorafleet.registry.management import maintainer
from lorafleet.registry.storage import redis_client
from lorafleet.registry.storage.catalogue import Catalogue
from support.bare_router import bare_router, soon
from support.failover import RedisPair
from support.tenants import ADMIN_KEY, OwnRedis, code

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
AWAY = (503, "catalogue_unavailable")


@pytest.fixture
def pair(tmp_path):
    with RedisPair(tmp_path) as servers:
        yield servers


async def many_connections(redis):
    await asyncio.gather(*(redis.ping() for _ in range(12)))


@pytest.mark.parametrize("old", ["demoted", pytest.param("frozen", marks=pytest.mark.long)])
async def test_router_follows_a_failover_on_every_connection(model, pair, tmp_path, old):
    async with bare_router(model("llama"), pair.url, tmp_path) as router:
        key, fleet = await router.new_tenant(), router.fleet
        await many_connections(fleet.registry.catalogue.redis)
        pair.promote()
        pair.move_address()
        if old == "demoted":
            pair.old.follow(pair.new)
        else:
            pair.old.process.send_signal(signal.SIGSTOP)

        async def takes_a_write():
            return (await router.admin("POST", json={"name": "first"})).status_code == 201

        await soon(takes_a_write, 8)
        await asyncio.gather(*(router.new_tenant() for _ in range(12)))
        assert pair.new.client.zcard("lorafleet:accounts") == 14
        assert (await router.call(key, "GET", "/v1/usage")).status_code == 200


async def test_a_stages_clients_follow_a_failover(pair):
    catalogue, store = Catalogue(pair.url), RedisRendezvous(pair.url, "r:")
    await many_connections(catalogue.redis)
    store.set("before", "1")
    pair.promote()
    pair.old.follow(pair.new)
    for _ in range(2):  # on a connection that it has, and on a new one
        with pytest.raises(RedisError, match="replica"):
            await discovery.announce(catalogue.redis, "c", "p")
    pair.move_address()
    await asyncio.gather(*(discovery.announce(catalogue.redis, "c", "p") for _ in range(12)))
    store.set("after", "2")
    assert pair.new.client.mget("r:before", "r:after") == [b"1", b"2"]
    await catalogue.close()


@pytest.mark.parametrize("fault", ["a replica", "out of memory"])
async def test_router_is_not_ready_while_writes_fail(model, pair, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(maintainer, "AWAY_SECONDS", -0.8)  # 0.2 s in place of 61
    async with bare_router(model("llama"), pair.url, tmp_path) as router:

        async def ready_says(*expected):
            return code(await router.call(None, "GET", "/ready")) == expected

        assert await ready_says(503, "no_pipeline")  # the check that comes after Redis's
        pair.promote()
        if fault == "a replica":
            pair.old.follow(pair.new)
        else:
            pair.old.client.config_set("maxmemory", 1)
        await soon(lambda: ready_says(*AWAY), 5)
        pair.old.client.config_set("maxmemory", 0)
        pair.move_address()
        await soon(lambda: ready_says(503, "no_pipeline"), 5)


async def test_change_whose_reply_is_lost_is_not_made_twice(anyio_backend):
    with OwnRedis() as server:
        catalogue, runs = Catalogue(server.url), []

        async def change(record):
            runs.append(record.last_version)
            record.last_version += 1
            if len(runs) == 1:  # Redis then holds the transaction back, and with it the reply
                server.client.execute_command("CLIENT PAUSE", 600, "WRITE")

        with redis_client.waiting(lambda: 0.5), pytest.raises(RedisError):
            await catalogue.update("default", "a", change)
        assert runs == [0]
        await catalogue.close()


async def test_every_route_answers_within_two_seconds_of_a_freeze(model, tmp_path):
    """They are asked just after the freeze, while the router still takes Redis to be there."""
    messages, load = [{"role": "user", "content": "a"}], {"lora_name": "a", "lora_path": "/a"}
    bodies = {
        "/v1/completions": {"model": "a", "prompt": "a"},
        "/v1/chat/completions": {"model": "a", "messages": messages},
        "/v1/responses": {"model": "a", "input": "a"},
        "/v1/messages": {"model": "a", "messages": messages, "max_tokens": 1},
        "/v1/messages/count_tokens": {"model": "a", "messages": messages},
        "/inference/v1/generate": {"model": "a", "token_ids": [5]},
        "/generate": {"lora_path": "a", "text": "a"},
        "/skyrl/v1/load_lora_adapter": load,
        "/classify": {"model": "a", "input": "a"},
        "/v1/embeddings": {"model": "a", "input": "a"},
        "/tokenize": {"model": "a", "prompt": "a"},
        "/detokenize": {"model": "a", "tokens": [5]},
        "/v1/load_lora_adapter": load,
        "/load_lora_adapter": load,
        "/v1/unload_lora_adapter": {"lora_name": "a"},
        "/unload_lora_adapter": {"lora_name": "a"},
    }
    without_redis = {"/", "/health", "/ui", "/ui/{file}", "/docs", "/openapi.json", "/metrics"}
    without_redis |= {"/ready", "/v1/deployment", "/server_info", "/version", "/get_world_size"}
    without_redis |= {"/admin/cluster"}
    routes = [(method.upper(), path) for path, own in document()["paths"].items() for method in own]
    with OwnRedis() as server:
        async with bare_router(model("llama"), server.url, tmp_path) as router:
            key, clock = await router.new_tenant(name="t"), asyncio.get_running_loop().time

            async def ask(method, route):
                path = route.format(name="a", model="a", tenant="t", key="k", file="x")
                operator = route.startswith(("/admin", "/metrics"))
                own, began = ADMIN_KEY if operator else key, clock()
                response = await router.call(own, method, path, json=bodies.get(route, {}))
                return SimpleNamespace(route=route, response=response, seconds=clock() - began)

            await asyncio.gather(*(ask(*route) for route in routes if route[0] == "GET"))
            ended = UsageTally("t", None, None, 0, outcome=OK)
            with server.frozen():
                router.fleet.ledger.add("t", ended)  # so that a periodic flush waits for Redis too
                answers = await asyncio.gather(*(ask(*route) for route in routes))
    assert [a.route for a in answers if a.seconds > 3] == []  # 1.8 s, and a busy machine's margin
    assert {code(a.response) for a in answers if a.route not in without_redis} == {AWAY}
