"""Tenants against each other, on the scheduler alone."""

import itertools
import random
import statistics

import pytest

from support.rig import Clients, Rig, run


@pytest.mark.parametrize("short_of", [{"lanes": 8}, {"budget": 8}, {"pages": 25}, {"slots": 4}])
def test_tenants_share_tokens_by_weight(short_of):
    rig, keys = Rig(**{"lanes": 64, "pages": 400, "budget": 128} | short_of), itertools.count()

    def crowd(tenant, weight):
        def send():
            key = f"{next(keys)}" if "slots" in short_of else None
            return rig.submit(key, tokens=20, tenant=tenant, weight=weight)

        return Clients(rig, 32, send)

    light, heavy = crowd("light", 1), crowd("heavy", 3)
    run(rig, 2000, light, heavy)
    assert heavy.tokens / light.tokens == pytest.approx(3, rel=0.15)


def test_prompt_tokens_count_too():
    rig = Rig(lanes=8, pages=400, budget=64)
    rig.scheduler.pages.publish = lambda page, digest: None  # the rig's prompts are all alike
    long = Clients(rig, 16, lambda: rig.submit(None, length=50, tokens=10, tenant="long"))
    short = Clients(rig, 16, lambda: rig.submit(None, length=10, tokens=10, tenant="short"))
    run(rig, 2000, long, short)
    assert short.tokens / long.tokens == pytest.approx(3, rel=0.15)


def test_time_alone_is_neither_owed_nor_saved_up():
    rig = Rig(lanes=8)
    old = Clients(rig, 16, lambda: rig.submit(None, tenant="old"))
    run(rig, 1000, old)
    before, new = old.tokens, Clients(rig, 16, lambda: rig.submit(None, tenant="new"))
    run(rig, 200, old, new)
    assert new.tokens == pytest.approx(old.tokens - before, rel=0.1)


@pytest.mark.parametrize(
    "sizes",
    [{}, {"stages": 2}, {"slots": 8}, {"lanes": 8}, {"budget": 16}, {"pages": 40}],
    ids=str,
)
def test_flood_over_many_adapters_does_not_hold_up_a_second_tenant(sizes):
    def flooded():
        sized = {"slots": 4, "lanes": 64, "pages": 400, "budget": 256, "lag": 1, "tick": 0.01}
        rig, draw = Rig(**sized | sizes), random.Random(0)
        return rig, Clients(rig, 64, lambda: rig.submit(f"f{draw.randrange(24)}", tokens=48))

    rig, alone = flooded()
    run(rig, 2000, alone)
    (rig, flood), cold = flooded(), itertools.count()
    second = Clients(rig, 1, lambda: rig.submit(f"c{next(cold)}", tokens=16, tenant="second"))
    run(rig, 2000, flood, second)
    assert len(second.sent) > 20
    assert rig.waits(second.sent)[-1] <= statistics.median(rig.waits(flood.sent)) / 4
    assert flood.tokens >= 0.7 * alone.tokens
    assert all(i in rig.ended for i in flood.sent[:-200])  # nor does the flood starve itself


def test_more_tenants_than_slots_take_turns_without_preemption():
    rig = Rig(slots=2, lanes=16)
    crowds = [Clients(rig, 4, lambda t=t: rig.submit(t, tokens=8, tenant=t)) for t in "abcde"]
    run(rig, 2000, *crowds)
    assert min(c.tokens for c in crowds) > 0.8 * max(c.tokens for c in crowds)
    assert rig.scheduler.preemptions == 0


def test_adapter_that_waits_for_a_slot_is_read_ahead_once():
    rig = Rig()
    rig.submit("a", tokens=30)
    rig.until_ended(rig.submit("b"))
    assert rig.fetched == ["b"]


def test_pinned_adapter_keeps_its_slot_until_it_is_unpinned():
    rig = Rig(slots=2)
    rig.until_ended(rig.submit("pin", pinned=True))
    for key in "aabbcc":
        rig.until_ended(rig.submit(key))
    assert rig.scheduler.slots.holds("pin")
    rig.scheduler.pin("pin", False)
    rig.until_ended(rig.submit("d"))
    assert not rig.scheduler.slots.holds("pin")


def test_pinned_adapter_leaves_the_only_wide_slot_for_one_that_it_can_keep():
    rig = Rig(slots=2)
    for key, pinned in (("a", False), ("b", False), ("b", True), ("c", False), ("d", False)):
        rig.until_ended(rig.submit(key, pinned=pinned))
    assert rig.loads == [(2, "a"), (1, "b"), (2, "b"), (1, "c"), (1, "d")]


def test_pin_on_a_slot_that_is_being_drained_sends_the_waiting_request_to_another():
    rig = Rig(slots=2)
    rig.submit("a", tokens=25)
    rig.submit("b", tokens=50)
    waiting = rig.submit("c")
    run(rig, 15)
    rig.scheduler.pin("a", True)
    rig.until_ended(rig.submit("a"))
    rig.until_ended(waiting)
    assert rig.loads == [(2, "a"), (1, "b"), (1, "c")]


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("wide", [False, True])
def test_pins_never_take_the_last_slot_nor_the_last_wide_one(slots, wide):
    rig = Rig(slots=slots)
    for key in "abcd":
        rig.until_ended(rig.submit(key, pinned=True, wide=wide))
    assert rig.scheduler.counters().slots_pinned == (0 if wide else slots - 1)
    rig.until_ended(rig.submit("other", wide=True))


@pytest.mark.parametrize("neighbour", ["same", "other"])
@pytest.mark.parametrize("scored", [False, True])
def test_costly_prompt_tokens_shorten_only_the_steps_that_another_tenant_shares(neighbour, scored):
    rig, sizes = Rig(lanes=8, pages=2000, budget=512, longest=20_000), {}
    rig.submit(None, tokens=500, tenant=neighbour)
    scoring = {"prompt_logprobs": 0} if scored else {}
    rig.submit(None, length=16_000, tokens=1, tenant="same", **scoring)
    compute = rig.compute

    def watch(sequence, chunk):
        if len(sequence.request.prompt) > 1000:
            sizes[chunk.start // 2048] = max(sizes.get(chunk.start // 2048, 0), len(chunk.tokens))
        return compute(sequence, chunk)

    rig.compute = watch
    for _ in range(300):
        rig.turn()
    weights = [1] * 8 if neighbour == "same" else [8] * 8 if scored else range(1, 9)
    assert [*sizes.values()] == [511 // weight for weight in weights]


@pytest.mark.parametrize(("neighbour", "most"), [("same", 20), ("other", 8)])
def test_few_scored_answers_share_a_step_with_another_tenant(neighbour, most):
    rig = Rig(lanes=32, pages=2000, budget=64, longest=500)
    rig.submit(None, tokens=400, tenant=neighbour)
    ids = [rig.submit(None, prompt=[i], tokens=30, tenant="same", logprobs=0) for i in range(20)]
    steps = [rig.turn() for _ in range(200)]
    scored = [sum(c.sample.sampling.logprobs is not None for c in step.chunks) for step in steps]
    assert max(scored) == most and [rig.tokens[one] for one in ids] == [30] * 20


@pytest.mark.parametrize(("neighbour", "most"), [("same", 12), ("other", 3)])
def test_a_short_chunk_pays_for_its_long_context_beside_another_tenant(neighbour, most):
    rig = Rig(lanes=16, pages=2000, budget=512, longest=20_000)
    rig.submit(None, tokens=500, tenant=neighbour)
    rig.until_ended(rig.submit(None, length=4112, tokens=1, tenant="same"))
    ids = [rig.submit(None, prompt=[7] * 4112 + [i, i], tokens=1, tenant="same") for i in range(12)]
    steps = [rig.turn() for _ in range(20)]
    assert max(sum(chunk.start == 4112 for chunk in step.chunks) for step in steps) == most
    assert [rig.tokens[one] for one in ids] == [1] * 12
