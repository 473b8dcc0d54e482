"""In a pool by bytes, small adapters are many, large ones get in, and tenants share by bytes."""

import itertools
import random
import time

import pytest

from lorafleet.cluster.deploy.autoscaling import stats
from lorafleet.replicas.options import MOST_SLOTS
from support.rig import Clients, Rig, run


def pooled(pool=100, slots=MOST_SLOTS, **sizes):
    return Rig(slots, **{"pool": pool, "pages": 2000, "lanes": 128, "budget": 512} | sizes)


def resident(rig):
    return {slot.key for slot in rig.scheduler.slots.slots if slot.key}


def ask(rig, key, size, **more):
    rig.until_ended(rig.submit(key, size=size, **more))


def crowd(rig, count, tenant, size, names=1000, tokens=30):
    numbers = itertools.cycle(range(names))

    def send():
        return rig.submit(f"{tenant}/{next(numbers)}", tenant=tenant, size=size, tokens=tokens)

    return Clients(rig, count, send)


@pytest.mark.parametrize(("slots", "held"), [(MOST_SLOTS, 512), (40, 40)])
def test_as_many_are_resident_as_bytes_and_max_loras_allow(slots, held):
    rig = pooled(512 * 87, slots)
    for i in range(600):
        ask(rig, f"a{i}", 87, tokens=1)
    counters = rig.scheduler.counters()
    assert (counters.slots_filled, counters.evictions) == (held, 600 - held)
    assert (counters.pool_filled, counters.pool_leased) == (held * 87, 0)


def test_a_load_evicts_only_what_it_needs_and_what_is_least_used_for_its_size():
    rig = pooled()
    for key, size, uses in (("small", 5, 1), ("large", 50, 3), ("loved", 40, 9)):
        for _ in range(uses):
            ask(rig, key, size)
    ask(rig, "new", 30)
    assert resident(rig) == {"small", "loved", "new"}


def test_each_stage_counts_its_own_bytes():
    rig = pooled(stages=2)
    for key, size in (("early", (90, 0)), ("late", (0, 90)), ("both", (10, 10))):
        ask(rig, key, size)
    assert resident(rig) == {"early", "late", "both"}
    ask(rig, "too large", (1, 101))
    assert [*rig.failures.values()] == ["too_large"]


@pytest.mark.parametrize("tenants", [1, 25])
@pytest.mark.parametrize("size", [40, 100])
def test_a_large_adapter_gets_in_among_endless_small_ones(tenants, size):
    rig = pooled()
    crowds = [crowd(rig, 100 // tenants, f"t{i}", 2) for i in range(tenants)]
    run(rig, 50, *crowds)
    large = rig.submit("large", tenant="other", size=size)
    run(rig, 60, *crowds)  # a second's patience, and then one request's length
    assert large in rig.first and not rig.failures
    before = [own.tokens for own in crowds]
    run(rig, 200, *crowds)
    assert all(own.tokens > tokens for own, tokens in zip(crowds, before, strict=True))


def test_a_table_that_once_held_thousands_makes_nobody_wait_longer():
    rig = pooled()
    for _ in range(MOST_SLOTS):
        rig.scheduler.slots._add_slot()
    busy = [crowd(rig, 1, tenant, 45, names=1, tokens=n) for tenant in "ab" for n in (23, 29, 31)]
    run(rig, 15, *busy)
    waiting = rig.submit("waiting", tenant="c", size=45)
    run(rig, 120, *busy)
    assert waiting in rig.first


def test_a_large_adapter_shuts_out_nobody_whose_bytes_it_will_not_need():
    rig = pooled(longest=512)
    rig.submit("slow", tenant="slow", size=40, tokens=400)
    crowds = [crowd(rig, 2, f"t{i}", 2, names=1, tokens=5) for i in range(5)]
    run(rig, 10, *crowds)
    large = rig.submit("large", tenant="large", size=70)
    run(rig, 50, *crowds)
    before = [own.tokens for own in crowds]
    run(rig, 100, *crowds)
    assert large not in rig.first
    assert min(own.tokens - tokens for own, tokens in zip(crowds, before, strict=True)) > 100
    run(rig, 300, *crowds)
    assert large in rig.ended


def test_large_adapters_of_several_tenants_take_turns():
    rig = pooled()
    crowds = [crowd(rig, 2, tenant, 70, names=3) for tenant in "abc"] + [crowd(rig, 20, "d", 3)]
    run(rig, 2000, *crowds)
    assert min(own.tokens for own in crowds) > 300 and not rig.failures


def test_tenants_share_bytes_and_not_counts():
    rig = pooled()
    large, small = crowd(rig, 20, "large", 10), crowd(rig, 100, "small", 1)
    run(rig, 20, large)
    held = []
    for _ in range(600):
        run(rig, 1, large, small)
        busy = [slot for slot in rig.scheduler.slots.slots if slot.leases]
        held.append(sum(slot.sizes[0] for slot in busy if slot.key.startswith("small")))
    assert 30 <= sum(held) / len(held) <= 70


def test_pins_take_half_and_give_way_only_to_an_adapter_that_needs_more():
    rig = pooled()
    for key in ("p", "q"):
        ask(rig, key, 30, pinned=True)
    for i in range(20):
        ask(rig, f"a{i}", 50)
    assert [slot.key for slot in rig.scheduler.slots.slots if slot.pinned] == ["p"]
    ask(rig, "giant", 90)
    ask(rig, "p", 30, pinned=True)
    assert rig.scheduler.counters().slots_pinned == 1 and not rig.failures


def test_only_as_many_pins_give_way_as_an_adapter_needs():
    rig = pooled()
    for key in "ppq":
        ask(rig, key, 20, pinned=True)
    for _ in range(9):
        ask(rig, "loved", 55)
    ask(rig, "fits beside both", 60)
    assert resident(rig) == {"p", "q", "fits beside both"}
    assert rig.scheduler.counters().slots_pinned == 2
    ask(rig, "fits beside one", 80)
    assert [slot.key for slot in rig.scheduler.slots.slots if slot.pinned] == ["p"]


def test_a_pin_comes_back_once_the_adapter_that_it_gave_way_to_has_gone():
    rig = pooled()
    held = rig.submit("p", size=30, pinned=True, tokens=40)
    run(rig, 2)
    giant = rig.submit("giant", size=90)
    run(rig, 2)
    assert rig.scheduler.counters().slots_pinned == 0
    rig.scheduler.abort(giant)
    rig.until_ended(held)
    rig.scheduler.pin("p", True)
    assert rig.scheduler.counters().slots_pinned == 1


def test_routers_and_the_autoscaler_are_told_of_bytes():
    rig = pooled()
    ask(rig, "a", 45)
    assert rig.scheduler.slots.loss() == 0
    rig.submit("b", size=45, tokens=50)
    rig.turn()
    assert rig.scheduler.slots.loss() > 0 and stats(rig.scheduler.counters())["used"] == 0.45
    rig.submit("a", size=45, tokens=50)
    rig.turn()
    assert rig.scheduler.slots.loss() is None


@pytest.mark.long
def test_a_step_among_two_thousand_adapters_is_planned_quickly():
    """With 128 requests at a time, and a pool for a quarter of the adapters. Run with -s."""
    seconds = {}
    for name, weights in {
        "five": [1] * 5,
        "Zipf": [1 / k for k in range(1, 2001)],
        "even": [1] * 2000,
    }.items():
        rig = pooled(500 * 15, tick=0.01, longest=512, pages=8000, lag=1)
        keys = iter(random.Random(0).choices(range(len(weights)), weights, k=10_000))
        lengths = random.Random(1)

        def send(rig=rig, keys=keys, lengths=lengths):
            return rig.submit(f"a{next(keys)}", size=15, tokens=lengths.randint(64, 192))

        clients, spent, schedule = Clients(rig, 128, send), [], rig.scheduler.schedule

        def timed(schedule=schedule, spent=spent):
            began = time.thread_time()
            step = schedule()
            spent.append(time.thread_time() - began)
            return step

        run(rig, 1500, clients)
        rig.scheduler.schedule = timed
        run(rig, 1000, clients)
        seconds[name] = sum(spent) / len(spent)
    print({name: f"{1000 * own:.2f} ms" for name, own in seconds.items()})
    assert max(seconds.values()) < 0.003  # the lead by which a step is planned ahead
