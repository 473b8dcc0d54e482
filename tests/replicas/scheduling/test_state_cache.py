"""Snapshots under random traffic, with a state that is simply the list of all it has been given."""

import random
from collections import Counter

import pytest

from lorafleet.replicas.messages import LATEST, ChunkResult, Request, Sampling, StepResult
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling.kv_pages import PagePool
from lorafleet.replicas.scheduling.scheduler import Scheduler
from lorafleet.replicas.scheduling.slot_table import SlotTable
from support.rig import Rig

SNAPSHOTS = 3


class Stages:
    def __init__(self, draw):
        self.draw, self.seen, self.spoilt = draw, Counter(), set()
        self.lanes, self.snapshots, self.latest = {}, {}, {}

    def run(self, sequence, chunk):
        draw, lane = self.draw, chunk.lane
        self.seen.update(name for name in ("restore", "save", "repeat") if getattr(chunk, name))
        if chunk.restore:
            self.lanes[lane] = self.snapshots[chunk.restore]
        before = self.lanes[lane] if chunk.start or chunk.repeat else [sequence.request.tenant]
        tokens = [self.latest[lane] if token == LATEST else token for token in chunk.tokens]
        state = self.lanes[lane] = before if chunk.repeat else before + tokens
        if None not in before:
            assert len(state) == 1 + chunk.start + len(tokens)
            assert state[0] == sequence.request.tenant
            assert all(a == b for a, b in zip(state[1:], sequence.tokens, strict=False))
        if draw.random() < 0.01:  # an overflow, which stays in the state
            state = self.lanes[lane] = [*state[:-1], None]
            self.seen["overflow"] += 1
            self.spoilt.add(sequence)
        assert None not in state or sequence in self.spoilt
        if chunk.save:
            self.snapshots[chunk.save] = state
        finite, late = None not in state, sequence.sampling.grammar and draw.random() < 0.3
        if not chunk.sample or late:
            return ChunkResult(hidden_finite=finite)
        self.latest[lane] = draw.randrange(2)
        return ChunkResult(finite, self.latest[lane], hidden_finite=finite)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("stages", [1, 2])
def test_every_state_holds_its_own_tokens_once_and_no_snapshot_leaks(stages, reuse):
    draw, results = random.Random(stages), []
    limits = Limits(128, 4, 21, stages, reuse, snapshots=SNAPSHOTS)
    scheduler, model = Scheduler(limits, PagePool(15), SlotTable(1, 1, stages)), Stages(draw)
    for turn in range(4000):
        if turn < 3500 and len(scheduler.unfinished) < 5:
            tokens = [draw.randrange(2)] * draw.randint(1, 70) + [2] * draw.randint(0, 20)
            sampling = Sampling(max_tokens=draw.randint(1, 30), grammar=draw.choice([None, "g"]))
            tenant = draw.choice("ab")
            for choice in range(draw.choice([1, 1, 3])):
                scheduler.submit(Request(f"{turn}-{choice}", tenant, tokens, sampling))
        if scheduler.unfinished and draw.random() < 0.02:
            scheduler.abort(draw.choice(list(scheduler.unfinished)))
        if step := scheduler.schedule():
            results.append(StepResult([model.run(*pair) for pair in scheduler.in_flight[-1]]))
        if len(results) > stages or (results and not step):
            scheduler.retire(results.pop(0))
    assert scheduler.idle and scheduler.preemptions
    assert min(model.seen[name] for name in ("restore", "save", "repeat", "overflow")) > 10
    assert scheduler._cache._snapshots.free == SNAPSHOTS


def chunks_of(rig):
    """Runs until nothing is left, and returns each step's chunks."""
    steps = []
    while not rig.scheduler.idle:
        steps += [step.chunks] if (step := rig.turn(2)) else []
    return steps


def recurrent():
    return Rig(pages=20_000, budget=2048, lanes=256, longest=8192, snapshots=64)


@pytest.mark.parametrize(("length", "saves", "more_steps"), [(256, 0, 0), (600, 256, 1)])
def test_prompts_that_arrive_at_once_fill_the_steps(length, saves, more_steps):
    rig = recurrent()
    for i in range(256):
        rig.submit(None, prompt=[i] * length, tokens=1)
    steps = chunks_of(rig)
    assert sum(bool(chunk.save) for chunks in steps for chunk in chunks) == saves
    assert len(steps) <= 256 * length // 2048 + more_steps


def test_choices_share_even_a_short_prompt():
    rig = recurrent()
    for _ in range(8):
        rig.submit(None, length=256, tokens=1)
    sizes = [[len(chunk.tokens) for chunk in chunks] for chunks in chunks_of(rig)]
    assert sizes == [[240], [16], [16] * 7]


@pytest.mark.parametrize("length", range(1008, 1024))
def test_next_turn_resumes_although_the_template_rewrote_the_end_of_the_prompt(length):
    rig = recurrent()
    rig.until_ended(rig.submit(None, prompt=[1] * (length - 4) + [2] * 4))
    rig.submit(None, prompt=[1] * (length - 4) + [3] * 50)
    assert chunks_of(rig)[0][0].start >= length - 20
