"""Routers and real engines, joined by real links, without Ray."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import socket
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from lorafleet.cluster.dispatch import protocol
from lorafleet.cluster.dispatch.pipeline_client import PipelineClient
from lorafleet.cluster.dispatch.pipeline_server import PipelineServer
from lorafleet.cluster.host import locks
from lorafleet.replicas.messages import Image, Request, Sampling
from support.models import deploy, prompt
from support.pipeline import Pipeline

IDS = itertools.count()


class Served(Pipeline):
    async def open(self, most_queued):
        self._loop, self.server = (
            asyncio.get_running_loop(),
            PipelineServer(self.engine, most_queued),
        )
        self.address = await self.server.open("127.0.0.1")

    def _emit(self, outputs):
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.server.distribute, outputs)

    def held(self):
        seen = self.server.counters()
        return seen.running + seen.waiting + seen.leases + seen.pages_held

    def freeze(self):
        """Its links stay open, and nothing more comes over them."""
        self.server._tell = lambda *anything: None


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def linked(model):
    @contextlib.asynccontextmanager
    async def start(count, most_queued=None, **options):
        async def address(name):
            return served[name].address

        async with contextlib.AsyncExitStack() as stack:
            served = {}
            for name in "ab"[:count]:
                served[name] = stack.enter_context(Served(deploy(model("qwen2")), **options))
                await served[name].open(most_queued)
                stack.callback(served[name].server.close)
            router = PipelineClient(SimpleNamespace(address=SimpleNamespace(remote=address)))
            stack.push_async_callback(router.close)
            router.meet(served)
            await until(lambda: len(router.ready) == count)
            async with asyncio.timeout(60):
                yield router, *served.values()

    return start


def in_loop(test):
    def run(linked, adapter, model, monkeypatch):
        tools = SimpleNamespace(save=lambda: adapter(model("qwen2")), patch=monkeypatch.setattr)
        asyncio.run(test(linked, tools))

    return run


def ask(router, to="a", tenant="t", adapter=None, length=8, **sampling):
    request = Request(str(next(IDS)), tenant, prompt(length), Sampling(**sampling), adapter)
    return router.submit(next(p for p in router.ready if p.id == to), [request])


async def rest(ticket):
    outputs = await ticket.outputs()
    while not (outputs[-1].finish or outputs[-1].failure):
        outputs += await ticket.outputs()
    return outputs


async def ending(ticket):
    last = (await rest(ticket))[-1]
    return last.finish or last.failure.code


@in_loop
async def test_request_is_retried_elsewhere_before_its_first_token_and_fails_after(linked, _):
    async with linked(2, max_num_seqs=1) as (router, a, b):
        expected = [output.token for output in await rest(ask(router))]
        begun, queued = ask(router, max_tokens=500), ask(router)
        await begun.outputs()
        a.engine.stop()
        assert await ending(begun) == "pipeline_down"
        assert [output.token for output in await rest(queued)] == expected
        assert router.retries == 1

        b.engine.stop()  # both still take requests, and fail them
        assert await ending(ask(router)) == "pipeline_down"
        assert router.retries == 2


@in_loop
async def test_scores_of_a_prompt_come_once_if_it_is_retried_midway(linked, _):
    async with linked(2, max_num_batched_tokens=4) as (router, a, _):
        ticket = ask(router, length=400, max_tokens=1, prompt_logprobs=0)
        await until(lambda: a.server.counters().steps > 5)
        a.server.close()
        assert sum(len(output.prompt_scores) for output in await rest(ticket)) == 399
        assert router.retries == 1
        await until(lambda: not a.held())


@in_loop
async def test_silent_pipeline_is_avoided_then_given_up_and_met_again_unaided(linked, tools):
    tools.patch("lorafleet.cluster.dispatch.pipeline_client._DOUBT_SECONDS", 0.5)
    tools.patch(protocol, "SILENCE_SECONDS", 1.5)
    async with linked(2) as (router, a, _):
        a.freeze()
        ticket = ask(router)
        await until(lambda: {router.choose(None).id for _ in range(20)} == {"b"})
        assert await ending(ticket) == "length"
        assert ([p.id for p in router.ready], router.retries) == (["b"], 1)
        del a.server._tell
        await until(lambda: len(router.ready) == 2)


@in_loop
async def test_full_queue_refuses_its_tenant_at_once_and_no_other(linked, _):
    async with linked(1, most_queued=2, max_num_seqs=1) as (router, a):
        tickets = [ask(router, max_tokens=500) for _ in range(3)]
        assert await ending(ask(router)) == "queue_full"
        tickets += [ask(router, tenant=tenant, max_tokens=500) for tenant in "uv"]
        assert await ending(ask(router, tenant="w")) == "overloaded"
        seen = a.server.counters()
        assert (seen.refusals, seen.generated_tokens < 500) == (2, True)
        for ticket in tickets:
            ticket.close()
        await until(lambda: not a.held())
        assert await ending(ask(router)) == "length"
        assert a.server.counters().generated_tokens < 500


@in_loop
async def test_draining_pipeline_finishes_its_requests_and_gets_no_more(linked, _):
    async with linked(2) as (router, a, b):
        chosen = next(p for p in router.ready if p.id == "a")
        kept, dropped = ask(router, max_tokens=300), ask(router, max_tokens=500)
        await kept.outputs()
        draining = asyncio.create_task(a.server.drain(60))
        await until(lambda: not chosen.open)
        dropped.close()
        assert await ending(router.submit(chosen, [Request("late", "t", [5], Sampling())]))
        assert b.server.counters().generated_tokens == 16
        assert await ending(kept) == "length"
        await draining
        await until(lambda: not a.held())


@in_loop
async def test_router_knows_where_an_adapter_is_and_can_unpin_and_free_it(linked, tools):
    async with linked(1) as (router, a):
        ref, (seen,) = replace(a.add(tools.save()), pinned=True), router.ready
        ticket = ask(router, adapter=ref)
        assert seen.holds(ref.key)  # the next request follows it, though it is not loaded yet
        await rest(ticket)
        where = seen.residency
        assert ([*where.slots], where.host, where.pinned) == ([ref.key], {ref.key}, [ref.key])
        await router.keep_pinned(set())
        await until(lambda: not seen.residency.pinned)
        await router.keep_pinned({ref.key, "absent"})
        await until(lambda: seen.residency.pinned == [ref.key])
        await router.forget({ref.key})
        await until(lambda: not seen.residency.slots and not seen.residency.host)


@in_loop
async def test_wrong_secret_gets_nothing_and_a_malformed_request_fails_alone(linked, _):
    async with linked(1) as (router, a):
        wrong = dataclasses.replace(a.address, secret=bytes(32))
        reader, writer = await asyncio.open_connection(wrong.host, wrong.port)
        writer.write(wrong.secret)
        assert await reader.read() == b""
        writer.close()
        running = ask(router, max_tokens=50)
        assert await ending(ask(router, top_k=0.5)) == "internal_error"
        assert await ending(running) == "length"


@in_loop
async def test_small_call_passes_a_large_one_whose_choices_share_one_copy(linked, tools):
    async with linked(1) as (router, a):
        (pipeline,), arrived, written = router.ready, [], []
        real = protocol.send
        tools.patch(a.engine, "submit", lambda *requests: arrived.append(requests))
        tools.patch(protocol, "send", lambda *given: written.append(given[1]) or real(*given))
        image = Image(b"digest", [0], os.urandom(1 << 20) * 38, (1,))
        tokens, bias = prompt(12_000), dict.fromkeys(range(300), 1.0)
        images = [image]
        large = [
            Request(f"large {i}", "t", tokens, Sampling(seed=i, logit_bias=bias), images=images)
            for i in range(4)
        ]
        router.submit(pipeline, [replace(large[0], id="left")]).close()
        kept = router.submit(pipeline, large)
        await until(lambda: any(isinstance(sent, protocol.Fragment) for sent in written))
        kept.abort("large 3")
        router.submit(pipeline, [Request("small", "other", [5], Sampling())])
        await until(lambda: len(arrived) == 2)
        assert (arrived[0][0].id, [*arrived[1]]) == ("small", large)
        assert arrived[1][3].prompt is arrived[1][0].prompt
        sizes = [len(sent.data) for sent in written if isinstance(sent, protocol.Fragment)]
        assert sum(sizes) < len(image.pixels) + 50_000
        await until(lambda: a.server._unfinished["t"] == 3)
        assert not any(each.uploads for each in a.server._routers)


@in_loop
async def test_call_whose_outputs_are_not_taken_is_ended(linked, tools):
    tools.patch("lorafleet.cluster.dispatch.pipeline_client._MOST_UNREAD", 20)
    async with linked(1) as (router, a):
        ticket = ask(router, max_tokens=400)
        await until(lambda: not router.ready[0].tickets)
        assert await ending(ticket) == "client_too_slow"
        await until(lambda: not a.held())


def test_client_that_stops_reading_is_disconnected(monkeypatch):
    monkeypatch.setattr(locks, "UNREAD_SECONDS", 0.5)
    with locks.bind("127.0.0.1", 0, shared=True) as listener:
        listener.listen()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as served:
            served.settimeout(20)
            began = time.monotonic()
            with pytest.raises(TimeoutError):
                served.sendall(bytes(64 << 20))
            assert time.monotonic() - began < 10


def test_delete_frees_the_later_stages_after_stage_0_has_evicted_it(model, adapter):
    async def run(served):
        async def address(_):
            return served.address

        await served.open(None)
        router = PipelineClient(SimpleNamespace(address=SimpleNamespace(remote=address)))
        router.meet("a")
        await until(lambda: router.ready)
        first, last = (worker.stage.loader.cache for worker in served.workers)
        deleted, kept = (served.add(adapter(base, seed=seed)) for seed in (1, 2))
        for ref in (deleted, kept):
            await rest(ask(router, adapter=ref))
        first.drop(deleted.key)  # as it would with a larger share, or less memory
        await until(lambda: router.ready[0].residency.host == {kept.key})
        assert last.keys() == [deleted.key, kept.key]
        await router.forget({deleted.key})
        await until(lambda: last.keys() == [kept.key])
        await router.close()
        served.server.close()

    with Served(deploy(base := model("qwen2"), stages=2), max_loras=1) as served:
        asyncio.run(run(served))
