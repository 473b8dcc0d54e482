"""At real sizes, no tenant's long prompt, probes, queue or hung load holds up another tenant."""

import itertools
import random
import time

import pytest

from lorafleet.replicas.messages import Task
from support.rig import Clients, Rig, run

LONG = pytest.mark.long
LARGE = {"slots": 64, "lanes": 256, "pages": 16_000, "budget": 2048, "longest": 65_536}


def steps_to_first_token(rig, request_id, depth):
    """Counts the steps that end from now on, those in flight too, up to that of its first token."""
    scheduler = rig.scheduler
    ended = scheduler.counters().steps - len(scheduler.in_flight)
    while request_id not in rig.first:
        rig.turn(depth)
    return scheduler.counters().steps - len(scheduler.in_flight) - ended


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("before", ["nothing", "together", "three", "served", "streaming", "heavy"])
def test_short_prompt_behind_60_000_tokens_starts_within_stages_plus_2_steps(stages, before):
    rig, depth = Rig(stages=stages, **LARGE), stages + 1
    if before in ("served", "streaming"):  # what it had while it was alone is no debt
        rig.submit(None, tokens=2000, tenant="b" if before == "streaming" else "c")
        rig.until_ended(rig.submit("b/x", length=60_000, tenant="b"), depth)
    weight = 10 if before == "heavy" else 1
    for i in range(3 if before == "three" else 1):
        long = rig.submit("a/x", prompt=[i] * 60_000, tenant="a", weight=weight)
    run(rig, 0 if before == "together" else 6, depth=depth)
    short = rig.submit(None, length=3, tenant="b")
    assert steps_to_first_token(rig, short, depth) <= stages + 2
    assert long not in rig.first


@pytest.mark.parametrize("stages", [2, 4])
def test_3_tokens_do_not_wait_for_2000_under_a_small_budget(stages):
    rig = Rig(stages=stages, pages=200, budget=48, longest=2048)
    rig.submit(None, length=2000, tenant="a")
    run(rig, 3, depth=stages + 1)
    short = [rig.submit(None, length=3, tenant=tenant) for tenant in "bcd"]
    assert steps_to_first_token(rig, short[-1], stages + 1) <= stages + 2


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(("count", "length"), [(64, 20), (8, 300), (1, 60_000)])
def test_every_stage_has_a_step_to_work_on(stages, count, length):
    rig = Rig(stages=stages, **LARGE)
    for i in range(count):
        rig.submit(None, prompt=[i] * length, tokens=100, tenant=f"t{i % 3}")
    for turn in range(25):
        rig.turn(depth=stages)
        assert turn < stages or len(rig.scheduler.in_flight) == stages - 1  # one has just ended


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_tenants_with_long_prompts_share_by_weight_on_any_number_of_stages(stages):
    rig = Rig(stages=stages, **LARGE | {"budget": 256})
    sent = [rig.submit(None, length=60_000, tenant=f"t{w}", weight=w) for w in (1, 3)]
    run(rig, 100, depth=stages + 1)
    light, heavy = (rig.scheduler.unfinished[each].scheduled for each in sent)
    assert heavy / light == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("probers", ["p", "pqrs"])
@pytest.mark.parametrize("asked", [{"task": Task.PROBE}, {"probe": True}], ids=["task", "flag"])
def test_four_open_verify_calls_cost_the_others_little(stages, probers, asked):
    rig, tenants = Rig(stages=stages, **LARGE), itertools.cycle(probers)
    streams = [rig.submit(None, tokens=1000, tenant="user") for _ in range(stages)]
    probes = Clients(rig, 8, lambda: rig.submit(None, 10, tokens=0, tenant=next(tenants), **asked))
    for _ in range(400):
        run(rig, 1, probes, depth=stages + 1)
        assert all(len(f) == 1 for f in rig.scheduler.in_flight if any(s.alone for s, _ in f))
    done = sum(each in rig.ended for each in probes.sent)
    assert done == pytest.approx(rig.scheduler.counters().steps / 16, abs=2)
    assert sum(rig.tokens[each] for each in streams) >= 0.9 * rig.scheduler.counters().steps


def test_probe_is_charged_for_its_whole_step():
    rig = Rig(**LARGE)
    probe = rig.submit(None, length=10, tokens=0, task=Task.PROBE)
    account = rig.scheduler.unfinished[probe].account
    rig.until_ended(probe)
    assert account.served == LARGE["budget"]


def test_score_task_gives_no_token():
    rig = Rig()
    rig.until_ended(rig.submit(None, tokens=5, task=Task.SCORE))
    assert (rig.last.finish, rig.tokens.total()) == ("length", 0)


def schedule_seconds(short_of, tenants, waiters):
    """Yields the CPU time of 25 steps' scheduling, while about one request ends in each."""
    sizes = {"slots": {}, "lanes": {"lanes": 64}, "pages": {"pages": 330, "longest": 200}}
    rig = Rig(tick=0.01, **LARGE | sizes[short_of])
    draw, ids, spent, schedule = random.Random(0), itertools.count(), [], rig.scheduler.schedule

    def timed():
        began, step = time.thread_time(), schedule()
        spent.append(time.thread_time() - began)
        return step

    rig.scheduler.schedule = timed
    while True:
        spent.clear()
        for _ in range(25):
            while rig.count - len(rig.ended) < 64 + waiters:
                tenant = f"t{(i := next(ids)) % tenants}"
                key = f"{tenant}/{i}" if short_of == "slots" else None
                rig.submit(key, prompt=[i] * 20, tokens=draw.randint(8, 120), tenant=tenant)
            rig.turn(2)
        assert len(rig.scheduler.waiting) > 0.95 * waiters - 10
        yield sum(spent)


@pytest.mark.parametrize(
    "tenants", [pytest.param(1, marks=LONG), 40, pytest.param(1264, marks=LONG)]
)
@pytest.mark.parametrize("short_of", ["slots", "lanes", "pages"])
def test_1200_waiting_requests_at_most_double_the_cost_of_scheduling(short_of, tenants):
    runs = [schedule_seconds(short_of, tenants, waiters) for waiters in (0, 1200)]
    rounds = list(itertools.islice(zip(*runs, strict=True), 5, 14))  # once the waiters have aged
    assert sorted(crowded / free for free, crowded in rounds)[4] <= 2


@pytest.mark.parametrize("stages", [1, 2])
def test_load_that_never_answers_fails_its_requests_and_frees_its_slot(stages):
    rig = Rig(stages=stages, lag=2, tick=1)
    rig.hung.add("a")
    hung, other = [rig.submit("a"), rig.submit("a")], rig.submit("b", tenant="u")
    rig.until_ended(hung[0])
    assert rig.failures == dict.fromkeys(hung, "adapter_unavailable")
    assert f"stage {stages - 1} timed out after 60 s" in rig.last.failure.message
    assert rig.loads == [(1, "a"), (1, "b")]

    rig.scheduler.confirm(rig.unanswered.pop())  # must not count for the slot's new load
    assert rig.scheduler.slots.slots[0].unconfirmed == stages
    rig.until_ended(other)
    assert rig.tokens[other] == 5
    failed = [stage.failed_loads for stage in rig.scheduler.counters().stages]
    assert failed == [0] * (stages - 1) + [1]


def test_slot_comes_back_although_its_only_request_has_gone():
    rig = Rig(tick=1)
    rig.hung.add("a")
    gone = rig.submit("a")
    rig.turn()
    rig.scheduler.abort(gone)
    assert not rig.scheduler.idle
    run(rig, 61)
    assert rig.scheduler.idle and rig.scheduler.counters().slots_filled == 0


@pytest.mark.parametrize(("lanes", "tenants"), [(32, 8), (32, 64), (32, 200), (256, 200)])
def test_waiting_tenants_do_not_keep_taking_each_others_slots(lanes, tenants):
    rig = Rig(tick=0.01, **LARGE | {"lanes": lanes})
    draw, ids = random.Random(0), itertools.count()

    def send():
        tenant = f"t{(i := next(ids)) % tenants}"
        return rig.submit(f"{tenant}/{i}", tokens=draw.randint(8, 120), tenant=tenant)

    run(rig, 600, Clients(rig, 1232, send))
    assert len(rig.loads) <= 1.1 * (len(rig.ended) + 64)
    assert rig.scheduler.preemptions <= 0.05 * len(rig.ended)
