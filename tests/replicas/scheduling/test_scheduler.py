"""The scheduler on plain data: no weights, and a clock that the test moves."""

import random
import subprocess
import sys

import pytest

from lorafleet.replicas.messages import (
    AdapterRef,
    ChunkResult,
    Loaded,
    Request,
    Sampling,
    StepResult,
)
from support.rig import Rig


def test_it_imports_no_torch():
    code = "import sys, lorafleet.replicas.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_base_is_served_with_no_slots_at_all():
    rig = Rig(slots=0)
    rig.until_ended(rig.submit(None))
    assert rig.scheduler.counters().generated_tokens == 5


def test_no_busy_slot_is_taken():
    rig = Rig(slots=2)
    first, second = rig.submit("a", tokens=30), rig.submit("b", tokens=50)
    third = rig.submit("c")
    rig.until_ended(first)
    assert [key for _, key in rig.loads] == ["a", "b"]
    rig.until_ended(third)
    assert rig.loads[2] == (rig.loads[0][0], "c")
    assert second not in rig.ended


def test_endless_traffic_for_one_adapter_does_not_starve_another():
    rig = Rig()
    rig.submit("a")
    rig.turn()
    other = rig.submit("b")
    for _ in range(100):
        rig.submit("a")
        rig.turn()
    # Patience, then the 5 steps of A's last request, a load, and its own 5.
    assert rig.ended[other] <= rig.scheduler.limits.slot_patience + 1.5


def test_slot_used_least_goes_first_and_wide_adapters_get_the_wide_slot():
    rig = Rig(slots=3)
    for key in "abcad":
        rig.until_ended(rig.submit(key))
    rig.until_ended(rig.submit("e", wide=True))
    assert rig.loads == [(2, "a"), (3, "b"), (1, "c"), (3, "d"), (1, "e")]


def test_adapter_is_scheduled_only_when_every_stage_has_confirmed_it():
    scheduler = Rig(stages=2).scheduler
    scheduler.submit(Request("r", "t", [1], Sampling(), AdapterRef("a", (1, 1))))
    for stage in (0, 1):
        assert scheduler.schedule() is None
        scheduler.confirm(Loaded(1, stage, 1))
    assert scheduler.schedule()


def test_long_prompt_is_chunked_and_holds_up_no_decoding():
    rig = Rig(budget=16)
    rig.submit(None, tokens=20)
    rig.turn()
    rig.submit(None, length=40)
    assert [[len(c.tokens) for c in rig.turn().chunks] for _ in range(3)] == [
        [1, 15],
        [1, 15],
        [1, 10],
    ]


def test_request_that_can_never_fit_is_refused_at_once():
    rig = Rig()
    rig.submit(None, length=60, tokens=5)
    assert rig.scheduler.outputs[0].failure.code == "context_length_exceeded"


def test_request_that_waits_past_its_deadline_fails():
    rig = Rig(lanes=1)
    first, second = rig.submit(None, tokens=50), rig.submit(None)
    rig.turn()
    rig.now += rig.scheduler.limits.queue_seconds
    rig.until_ended(first)
    assert rig.failures == {second: "queue_timeout"}


def test_grammar_runs_no_step_ahead_and_a_step_without_a_token_is_run_again():
    scheduler = Rig().scheduler
    scheduler.submit(Request("r", "t", [1, 2], Sampling(grammar="start: /a+/")))
    (chunk,) = scheduler.schedule().chunks
    assert (chunk.sample.sampling.grammar, chunk.sample.history) == ("start: /a+/", ([1, 2], []))
    assert scheduler.schedule() is None
    scheduler.retire(StepResult([ChunkResult()]))
    (chunk,) = scheduler.schedule().chunks
    assert (chunk.start, chunk.tokens, chunk.sample.index) == (1, [2], 0)
    assert (chunk.sample.sampling.grammar, scheduler.outputs) == ("", [])


def test_counters_tell_what_was_done_and_what_is_held():
    rig = Rig(lag=2)
    for key in "aab":
        rig.until_ended(rig.submit(key, length=20))
    rig.submit("b")
    rig.turn()
    seen = rig.scheduler.counters()
    assert (seen.slot_loads, seen.slot_hits, seen.evictions) == (2, 2, 1)
    assert (seen.prompt_tokens, seen.cached_tokens, seen.generated_tokens) == (64, 16, 16)
    assert (seen.running, seen.waiting, seen.leases, seen.pages_held) == (1, 0, 1, 1)
    assert sum(seen.slot_wait.counts) == sum(seen.queue_wait.counts) == 4
    assert seen.slot_wait.seconds == pytest.approx(0.3 + 0.1 + 0.3 + 0.1)
    assert sum(seen.stages[0].store_loads.counts) == 2


@pytest.mark.parametrize("seed", range(250))
def test_every_way_out_returns_each_lease_page_and_lane(seed):
    draw = random.Random(seed)
    slots, tenants = draw.choice([1, 2, 4]), draw.choice(["t", "tu", "tuv"])
    rig = Rig(slots, draw.choice([5, 8, 30]), draw.choice([1, 1, 3]), lag=draw.choice([0, 3]))
    scheduler, depth, aborted = rig.scheduler, draw.choice([1, 2]), set()
    for turn in range(6000):
        if turn < 200 and draw.random() < 0.3:
            tenant, key = draw.choice(tenants), draw.choice([None, *"abcd"])
            rig.submit(
                key and tenant + key,
                draw.randint(1, 34),
                tokens=draw.randint(0, 30),
                tenant=tenant,
                weight=1 + 2 * tenants.index(tenant),
                wide=key == "c",
                pinned=key == "d",
            )
        if turn < 200 and draw.random() < 0.1:
            aborted.add(victim := str(draw.randint(0, rig.count)))
            scheduler.abort(victim)
        if turn > 200 and not (scheduler.running or scheduler.waiting or rig.loading):
            break
        rig.turn(depth)
        growing = [s.cache.pages[-1] for s in scheduler.running if s.cache.committed < s.cache.room]
        assert len(set(growing)) == len(growing)
    assert rig.ended.keys() | aborted >= {str(i + 1) for i in range(rig.count)}
    assert scheduler.pages.free == scheduler.pages.capacity
    assert [slot.leases for slot in scheduler.slots.slots] == [0] * slots
    assert not rig.failures
    assert all(rig.tokens[i] == rig.wanted[i] for i in rig.ended)
    assert not (scheduler.running or scheduler.waiting or scheduler.in_flight)
