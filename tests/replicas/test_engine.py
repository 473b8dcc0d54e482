"""When the engine plans a step, on a device that is still busy whenever it is asked."""

import time
from types import SimpleNamespace

import pytest

from lorafleet.replicas import engine, transfers
from lorafleet.replicas.stage import Stage
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline


@pytest.fixture
def events(monkeypatch):
    """Each launch as its count of requests, and each wait for the device."""
    events, run, wait = [], Stage.run, transfers.Pending.wait

    def launch(stage, step, *more):
        events.append(len(step.chunks))
        return run(stage, step, *more)

    monkeypatch.setattr(Stage, "run", launch)
    monkeypatch.setattr(transfers.Pending, "ready", lambda _: False)
    monkeypatch.setattr(transfers.Pending, "wait", lambda own: events.append("wait") or wait(own))
    return events


def test_a_request_that_comes_during_a_step_is_in_the_next(model, events, monkeypatch):
    base, late, pauses = model("qwen3"), [], []

    def prepare(stage, pages, prepare=Stage.prepare):
        prepare(stage, pages)
        stage.has_graphs, stage.runner.time_smallest = True, lambda: 60

    def sleep(seconds):
        pauses.append((seconds, len(pipeline.engine.scheduler.outputs)))
        if not late:
            late.append(pipeline.submit(prompt(9, 1), max_tokens=1))

    monkeypatch.setattr(Stage, "prepare", prepare)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    with Pipeline(deploy(base)) as pipeline:
        answer = pipeline.ask(prompt(9), max_tokens=4)
        assert pipeline.answer(late[0]).finish == "length"
    oracle.assert_equals_oracle(oracle.load_oracle(base), prompt(9), answer.tokens, answer.logprobs)
    assert events == [1, 1, "wait", 2, "wait", 1, "wait", "wait"]
    seconds, unsent = pauses[0]
    assert 30 < seconds < 60
    assert not unsent


def test_without_graphs_no_token_waits_for_the_next_launch(model, events):
    with Pipeline(deploy(model("qwen3"))) as pipeline:
        pipeline.ask(prompt(9), max_tokens=3)
    assert events == [1, "wait"] * 3
