"""The choice of a pipeline and of their number, on plain data and real schedulers."""

import random
from collections import Counter

import pytest

from lorafleet.cluster.deploy.autoscaling import pipelines_wanted, stats
from lorafleet.cluster.dispatch.pipeline_server import has_room
from lorafleet.cluster.dispatch.routing import PipelineLoad, route
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import AdapterRef, Residency
from support.rig import Rig
from support.traffic import zipf

A = AdapterRef("a", (1,))


def standing(load=0, slots=(), host=(), lanes=256, **more):
    residency = Residency({key: [1] for key in slots}, set(host))
    counters = Counters(lanes=lanes)
    return PipelineLoad(load=load, residency=residency, counters=counters, **more)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (standing(2, slots="a"), standing(0, host="a")),
        (standing(1, host="a"), standing(0)),
        (standing(0), standing(12, slots="a")),
        (standing(170), standing(240, slots="a")),
        (standing(200, slots="a"), standing(185, host="a")),
        (standing(0, lanes=4), standing(6, slots="a", lanes=4)),
        (standing(8), standing(8, host="a", loss=None)),
        (standing(4, loss=1), standing(4, host="a", loss=20)),
        (standing(0, host="a", loss=20, recent=150), standing(0)),
        (standing(4, recent=80), standing(3, recent=120)),
    ],
)
def test_slot_then_host_then_store_weighed_against_load(better, worse):
    assert route([worse, better], A) is better


def serve(keys, choose, at_once=8):
    """On two pipelines of 8 slots. Returns the slot loads, and each pipeline's tokens."""
    rigs = [Rig(slots=8, lanes=64, pages=400, lag=1, tick=0.01) for _ in range(2)]
    keys, draw = list(reversed(keys)), random.Random(0)
    views = [standing(), standing()]

    while keys or any(rig.count > len(rig.ended) for rig in rigs):
        while keys and sum(rig.count - len(rig.ended) for rig in rigs) < at_once:
            for rig, view in zip(rigs, views, strict=True):
                table = rig.scheduler.slots
                view.load, view.loss = rig.count - len(rig.ended), table.loss()
                view.residency.slots = {slot.key: [1] for slot in table.slots}
            chosen = choose(views, AdapterRef(key := keys.pop(), (1,)))
            chosen.residency.host.add(key)
            rig = rigs[views.index(chosen)]
            rig.submit(key, tokens=draw.randint(2, 6))
        for rig in rigs:
            rig.turn()
    return sum(len(rig.loads) for rig in rigs), [rig.tokens.total() for rig in rigs]


def test_zipf_traffic_needs_30_percent_fewer_loads_than_random_routing():
    random.seed(0)
    keys = zipf([f"a{i}" for i in range(64)], 2000)
    loads, tokens = serve(keys, route)
    random_loads, _ = serve(keys, lambda views, adapter: random.choice(views))
    assert loads <= 0.7 * random_loads
    assert max(tokens) <= 0.6 * sum(tokens)


def test_hot_adapter_spreads():
    loads, tokens = serve(["a"] * 400, route, at_once=16)
    assert (loads, max(tokens) <= 0.6 * sum(tokens)) == (2, True)


def test_floods_are_bounded_and_leave_room_for_a_newcomer():
    unfinished = Counter()
    for flooders in ("a", "ab", "abcdefgh"):
        for tenant in flooders * 200:
            unfinished[tenant] += has_room(unfinished, tenant, 1, 100)
        assert unfinished["a"] == 100
        assert unfinished.total() < 200
        assert has_room(unfinished, "new", 1, 100)


def test_call_larger_than_the_allowance_is_taken_only_as_a_tenants_only_one():
    assert has_room(Counter(other=5), "a", 1000, 100)
    assert not has_room(Counter(a=1), "a", 1000, 100)
    assert has_room(Counter(a=1000), "other", 1, 100)


@pytest.mark.parametrize(
    ("each", "count", "target", "wanted"),
    [
        ({}, 3, 3, 1),
        ({"running": 16, "waiting": 100}, 2, 2, 4),
        ({"running": 16, "waiting": 100}, 1, 2, 2),  # the second is still starting
        ({"running": 16, "waiting": 8}, 4, 4, 6),
        ({"running": 2, "waiting": 9, "slots_leased": 4}, 1, 1, 2),
        ({"running": 16, "waiting": 1}, 2, 2, 2),
        ({"running": 6}, 2, 2, 2),  # one alone would be too full
        ({"running": 4}, 2, 2, 1),
        ({"running": 1, "pages_held": 50}, 2, 2, 2),
        ({}, 0, 3, 3),  # all are restarting, so nothing is known
    ],
)
def test_pipelines_follow_queued_work(each, count, target, wanted):
    one = stats(Counters(lanes=16, slots=4, pages=100, **each))
    assert pipelines_wanted({name: n * count for name, n in one.items()}, target) == wanted
