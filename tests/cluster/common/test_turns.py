"""Tenants' work takes turns, on the event loop and in threads."""

import asyncio
import threading
import time

from lorafleet.cluster.common.turns import Room, Turns, in_thread, pause, room


def burn(seconds):
    began = time.thread_time()
    while time.thread_time() < began + seconds:
        pass


async def idle():
    pass


def test_tenant_has_one_thread_even_if_its_clients_hang_up_and_others_have_their_own():
    started, gate = [], threading.Event()

    def job(name):
        started.append(name)
        gate.wait(20 if name == "a" else 0)

    async def race():
        turns = Turns()
        for _ in range(20):  # more than there are threads
            call = asyncio.create_task(turns.serve("a", lambda: in_thread(job, "a")))
            await asyncio.sleep(0.002)
            call.cancel()
        await turns.serve("b", lambda: in_thread(job, "b"))
        assert sorted(started) == ["a", "b"]
        gate.set()
        await turns.serve("a", lambda: in_thread(job, "a"))

    asyncio.run(race())


def test_eight_long_loops_of_a_tenant_take_one_slice_in_each_round_of_the_event_loop():
    slices = []

    async def long_loop():
        for _ in range(6):
            burn(0.005)
            slices.append(1)
            await pause()

    async def race():
        turns, counts = Turns(), []
        calls = asyncio.gather(*(turns.serve("a", long_loop) for _ in range(8)))
        await asyncio.sleep(0)  # each has its first slice at once
        while not calls.done():
            before = len(slices)
            await asyncio.sleep(0)
            counts.append(len(slices) - before)
        assert (max(counts), len(slices)) == (1, 48)

    asyncio.run(race())


def test_route_that_never_pauses_makes_its_own_tenant_rest_and_only_beside_others():
    async def careless():
        burn(0.2)

    async def must_rest(turns, name):
        call = asyncio.create_task(turns.serve(name, idle))
        await asyncio.sleep(0)
        resting = not call.done()
        call.cancel()
        return resting

    async def race():
        turns = Turns()
        await turns.serve("a", careless)
        assert not await must_rest(turns, "a")
        neighbour = asyncio.create_task(turns.serve("b", asyncio.Event().wait))
        await asyncio.sleep(0)
        await turns.serve("a", careless)
        assert (await must_rest(turns, "a"), await must_rest(turns, "b")) == (True, False)
        neighbour.cancel()

    asyncio.run(race())


def test_room_is_held_until_the_call_ends_however_it_ends():
    kind, entered = Room("things", 10), []

    async def holder():
        async with room(kind) as hold:
            hold(6)
        entered.append(1)
        await asyncio.Event().wait()

    async def race():
        turns = Turns()
        calls = [asyncio.create_task(turns.serve("a", holder)) for _ in range(4)]
        await asyncio.sleep(0.01)
        assert len(entered) == 2
        calls[2].cancel()
        calls[0].cancel()
        await asyncio.sleep(0.01)
        assert len(entered) == 3

    asyncio.run(race())
