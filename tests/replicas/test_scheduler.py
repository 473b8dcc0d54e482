"""The scheduler on plain data: no weights, and a clock that the test moves."""

import random
import subprocess
import sys

import pytest

from lorafleet.replicas.messages import (
    AdapterRef,
    ChunkResult,
    Load,
    Loaded,
    Request,
    Sampling,
    StepResult,
)
from lorafleet.replicas.pages import PagePool
from lorafleet.replicas.scheduler import Limits, Scheduler
from lorafleet.replicas.slots import SlotTable


class Rig:
    def __init__(self, slots=1, pages=65, stages=1, budget=32):
        self.now, self.count, self.loads, self.ended = 0.0, 0, [], {}
        limits = Limits(64, 8, budget, stages)
        self.scheduler = Scheduler(
            limits, PagePool(pages), SlotTable(slots, 1, stages), lambda: self.now
        )

    def submit(self, key, length=4, wide=False, tokens=5):
        self.count += 1
        adapter = key and AdapterRef(key, (1,), wide)
        request = Request(str(self.count), "t", [7] * length, Sampling(max_tokens=tokens), adapter)
        self.scheduler.submit(request)
        return request.id

    def turn(self, depth=1):
        self.now += 0.1
        scheduler = self.scheduler
        step = scheduler.schedule()
        orders, scheduler.slots.orders = scheduler.slots.orders, []
        for load in (order for order in orders if isinstance(order, Load)):
            assert all(
                chunk.slot != load.slot for flight in scheduler.in_flight for _, chunk in flight
            )
            self.loads.append((load.slot, load.adapter.key))
            for stage in range(scheduler.limits.stages):
                scheduler.confirm(Loaded(load.slot, stage, 1))
        if len(scheduler.in_flight) >= depth or (scheduler.in_flight and not step):
            scheduler.retire(StepResult([ChunkResult(token=9) for _ in scheduler.in_flight[0]]))
        self.ended |= {o.id: self.now for o in scheduler.outputs if o.finish or o.failure}
        scheduler.outputs.clear()
        return step

    def until_ended(self, request_id):
        for _ in range(500):
            self.turn()
            if request_id in self.ended:
                return
        pytest.fail("the request never ended")


def test_it_imports_no_torch():
    code = "import sys, lorafleet.replicas.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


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


def test_slot_used_least_recently_goes_first_and_wide_adapters_get_the_wide_slot():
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


@pytest.mark.parametrize("seed", range(40))
def test_every_way_out_returns_each_lease_page_and_lane(seed):
    draw = random.Random(seed)
    rig = Rig(slots=2, pages=draw.choice([5, 8, 30]), stages=draw.choice([1, 1, 3]))
    scheduler, depth, aborted = rig.scheduler, draw.choice([1, 2]), set()
    for turn in range(6000):
        if turn < 200 and draw.random() < 0.3:
            rig.submit(
                draw.choice([None, *"abcd"]), draw.randint(1, 34), tokens=draw.randint(0, 30)
            )
        if turn < 200 and draw.random() < 0.1:
            aborted.add(victim := str(draw.randint(0, rig.count)))
            scheduler.abort(victim)
        rig.turn(depth)
        growing = [s.pages[-1] for s in scheduler.running if s.published < len(s.pages)]
        assert len(set(growing)) == len(growing)
    assert rig.ended.keys() | aborted >= {str(i + 1) for i in range(rig.count)}
    assert scheduler.pages.free == scheduler.pages.capacity
    assert [slot.leases for slot in scheduler.slots.slots] == [0, 0]
    assert not (scheduler.running or scheduler.waiting or scheduler.in_flight)
