"""Random traffic, with every way to fail, against a toy model that checks each page it reads."""

import random
from collections import Counter

import pytest

from lorafleet.replicas.messages import Request, Residency, Sampling, Task
from lorafleet.replicas.options import Window
from lorafleet.replicas.scheduling.byte_pool import BytePool
from lorafleet.replicas.scheduling.fairness import TenantAccount, priority
from lorafleet.replicas.scheduling.queues import FairQueue
from lorafleet.replicas.scheduling.sequence import Sequence, State
from support.paged_rig import OVERFLOWS, PagedRig, answer


def check_books(scheduler):
    running, waiting = scheduler.running, scheduler.waiting
    assert all(State.RUNNING <= s.state <= State.ENDING for s in running)
    assert len({s.lane for s in running} - {None}) == len(running)
    assert all(s.state < State.RUNNING and s.lane is None and not s.cache.room for s in waiting)
    leases = Counter(s.slot for s in running + waiting if s.slot)
    assert all(slot.leases == leases[slot] for slot in scheduler.slots.slots)
    if isinstance(table := scheduler.slots, BytePool):
        for stage, pool in enumerate(table.pools):
            held = [(slot.sizes[stage], slot.pinned) for slot in table.slots if slot.key]
            assert 0 <= table._free[stage] == pool - sum(size for size, _ in held)
            assert table._pinned[stage] == sum(size for size, pin in held if pin) <= pool / 2
    for s in running + waiting:
        assert (s.slot is None) == (s.state is State.NEEDS_SLOT or s.request.adapter is None)
        assert (s.state is State.LOADING) == bool(s.slot and not s.slot.ready)
        assert s.state is not State.FOLLOWING or s.prompt.leader in running
    for s in running:
        assert s.cache.committed <= s.sound <= s.scheduled <= s.cache.room
        assert s.in_flight or s.state is State.RUNNING
    held = {page for s in running for page in s.cache.pages}
    assert len(held) == scheduler.pages.capacity - scheduler.pages.free
    if window := scheduler.limits.window:
        pool, holds = scheduler._cache._windows, [s.cache.window for s in running]
        assert pool.promised == sum(hold.promised for hold in holds) and pool.free >= 0
        held = {page for hold in holds for page in hold.pages}
        assert len(held) + pool.promised == pool.capacity - pool.free
        assert all(len(hold.pages) + hold.promised <= window.least + 1 for hold in holds)


def predictor(draw):
    """Returns a function that predicts a request's answer, with a token wrong here and there."""

    def predict(request):
        tokens, wrong = answer(request, request.sampling.max_tokens)[1], (1, 2, OVERFLOWS)
        return [token if draw.random() < 0.85 else draw.choice(wrong) for token in tokens]

    return predict


def play(seed, slides=False, by_bytes=False, drafts=False):
    draw = random.Random(seed)
    stages, tenants = draw.choice([1, 1, 2, 4]), draw.choice(["t", "tu", "tuvwxyz"])
    sizes = {"slots": [1, 2, 4, 20], "pages": [9, 14, 200], "budget": [7, 32, 200], "lag": [0, 3]}
    sizes |= {"lanes": [1, 3, 16], "reuse_prefixes": [True, False], "tick": [0.01, 0.1]}
    chosen = {name: draw.choice(values) for name, values in sizes.items()}
    if slides:  # whose promise may be for fewer steps than are in flight
        window = Window(draw.choice([2, 17, 18, 40]), chosen["budget"] * draw.choice([1, 3]))
        chosen |= {"window": window, "window_pages": window.least + draw.choice([1, 5, 100])}
    bytes_of = {}
    if by_bytes:
        chosen["pool"], amounts = 100, [0, 1, 3, 10, 10, 30, 45, 70, 100]
        bytes_of = {name: tuple(draw.choices(amounts, k=stages)) for name in "acdefgwphb"}
    if drafts:
        chosen["drafts"] = draw.choice([1, 4, 16])
    chosen["late"] = lambda: draw.random() < 0.3
    rig = PagedRig(stages=stages, longest=128, load_seconds=1, queue_seconds=1e9, **chosen)
    rig.hung, rig.broken = ({f"{tenant}/{key}" for tenant in tenants} for key in "hb")
    scheduler, depth = rig.scheduler, stages + draw.choice([0, 1])
    stem, expected, aborted = [draw.randrange(500) for _ in range(90)], {}, set()
    told = Residency()  # as a router has it
    for _ in range(120):
        if draw.random() < 0.25:
            tenant, name = draw.choice(tenants), draw.choice([None, *"aacdefgwphb"])
            prompt = stem[: draw.randint(0, 60)] + draw.choices(range(500), k=draw.randint(1, 30))
            failure = {"h": "adapter_unavailable", "b": "adapter_damaged"}.get(name)
            if draw.random() < 0.1:
                prompt[draw.randrange(len(prompt))] = OVERFLOWS
                failure = failure or "non_finite_logits"
            asked = {"tenant": tenant, "weight": 1 + tenants.index(tenant), "prompt": prompt}
            asked |= {"wide": name == "w", "pinned": name == "p", "size": bytes_of.get(name, 0)}
            asked |= {"prompt_logprobs": draw.choice([None, 0])}
            asked["task"] = draw.choice([Task.GENERATE] * 9 + [Task.PROBE])
            asked["grammar"] = draw.choice([None, None, "g"])
            asked["predict"] = predictor(draw) if drafts else None
            if draw.random() < 0.3:
                asked["images"] = [(at, at + 7) for at in range(3, len(prompt) - 6, 9)]
            for _ in range(draw.choice([1, 1, 4])):
                sent = rig.submit(name and f"{tenant}/{name}", tokens=draw.randint(0, 30), **asked)
                expected[sent] = failure
        if draw.random() < 0.1:
            aborted.add(victim := str(draw.randint(max(0, rig.count - 8), rig.count)))
            scheduler.abort(victim)
        if draw.random() < 0.05:
            key = f"{draw.choice(tenants)}/{draw.choice('acp')}"
            draw.choice([scheduler.slots.forget, lambda k: scheduler.pin(k, draw.random() < 0.5)])(
                key
            )
        if rig.unanswered and not scheduler.slots.expects(rig.unanswered[0]):
            scheduler.confirm(rig.unanswered.pop(0))  # too late
        rig.turn(depth)
        check_books(scheduler)
        told = told.after([*scheduler.slots.news])
        scheduler.slots.news.clear()
        held = scheduler.slots.residency()
        assert (told.slots, {*told.pinned}) == (held.slots, {*held.pinned})
        assert not rig.spoilt_pages_on_offer()
    rig.drain(depth)
    for sent in expected.keys() - aborted:
        assert sent in rig.ended and rig.failures.get(sent) == expected[sent]
        if not expected[sent]:
            rig.check(sent)
    return scheduler.counters()


@pytest.mark.parametrize("seed", range(30))
def test_every_request_gets_its_own_answer_or_its_own_failure(seed):
    play(seed)


@pytest.mark.parametrize("seed", range(30))
def test_every_request_gets_its_own_window(seed):
    play(seed, slides=True)


@pytest.mark.parametrize("seed", range(60))
def test_every_request_gets_room_in_a_pool_by_bytes(seed):
    play(seed, by_bytes=True)


def test_drafts_change_no_answer_and_leave_nothing_behind():
    played = [play(seed, seed % 2, seed % 3 == 0, drafts=True) for seed in range(12)]
    assert sum(counters.accepted_drafts for counters in played) > 500


@pytest.mark.long
def test_every_request_gets_its_own_answer_with_many_more_seeds():
    for seed in range(30, 1000):
        play(seed)
        play(seed, slides=True)
        play(seed, by_bytes=True)
        play(seed, seed % 2, seed % 3 == 0, drafts=True)


def test_request_cannot_skip_a_state():
    sequence = Sequence(Request("r", "t", [1], Sampling()), TenantAccount(), 0)
    with pytest.raises(RuntimeError, match="cannot go from NEW to RUNNING"):
        sequence.move(State.RUNNING)


def test_queue_keeps_the_order_of_priority_while_tenants_are_served():
    draw, queue, inside = random.Random(0), FairQueue(), []
    accounts = [TenantAccount() for _ in range(12)]
    for order in draw.sample(range(600), 600):
        inside.append(Sequence(Request("", "", [1], Sampling()), draw.choice(accounts), 0, order))
        queue.add(inside[-1])
        draw.choice(accounts).served += draw.randint(1, 9)
        if draw.random() < 0.9:
            queue.remove(inside.pop(draw.randrange(len(inside))))
        assert queue.first() is min(inside, key=priority, default=None)
    heads = [line[0] for line in queue.lines()]
    assert len(heads) > 5 and heads == sorted(heads, key=priority)
