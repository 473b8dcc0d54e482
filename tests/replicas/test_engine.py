"""When the engine plans a step, on a device that is still busy whenever it is asked."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from lorafleet.replicas import engine, transfers
from lorafleet.replicas.loader import Loader
from lorafleet.replicas.lulls import Lulls
from lorafleet.replicas.stage import Stage
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline


@pytest.fixture
def events(monkeypatch):
    """Each launch as its count of requests, and each wait for the device."""
    events, run, read = [], Stage.run, transfers.Pending.wait

    def launch(stage, step, *more):
        events.append(len(step.chunks))
        return run(stage, step, *more)

    monkeypatch.setattr(Stage, "run", launch)
    monkeypatch.setattr(transfers.Pending, "ready", lambda _: False)
    monkeypatch.setattr(transfers.Pending, "wait", lambda own: events.append("wait") or read(own))
    return events


@pytest.fixture
def slow_graphs(monkeypatch):
    def prepare(stage, pages, prepare=Stage.prepare):
        prepare(stage, pages)
        stage.has_graphs, stage.runner.time_smallest = True, lambda: 60

    monkeypatch.setattr(Stage, "prepare", prepare)


def test_a_request_that_comes_during_a_step_is_in_the_next(model, events, slow_graphs, monkeypatch):
    base, late, pauses = model("qwen3"), [], []

    def sleep(seconds):
        pauses.append((seconds, len(pipeline.engine.scheduler.outputs)))
        if not late:
            late.append(pipeline.submit(prompt(9, 1), max_tokens=1))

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


def test_a_load_keeps_out_of_the_way_of_launches(model, adapter, events, slow_graphs, monkeypatch):
    base, late, start, await_lull = model("qwen3"), [], Loader.start, Lulls.wait

    def sleep(seconds):
        events.append("sleep")
        if not late:
            late.append(pipeline.submit(prompt(9, 1), ref, max_tokens=2))

    def lull(lulls):
        ahead = lulls._ahead
        await_lull(lulls)
        events.append(("lock", ahead))

    monkeypatch.setattr(Loader, "start", lambda *all: events.append("load") or start(*all))
    monkeypatch.setattr(Lulls, "wait", lull)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    with Pipeline(deploy(base)) as pipeline:
        ref = pipeline.add(folder := adapter(base))
        running = pipeline.submit(prompt(9), max_tokens=400)
        pipeline.next_output(running), pipeline.next_output(running)
        answer = pipeline.answer(late[0])
        pipeline.engine.abort(running)
    peft = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(peft, prompt(9, 1), answer.tokens, answer.logprobs)
    began, locked = events.index("load"), events.index(("lock", True))
    assert events[: began + 1] == [1, 1, "wait", "sleep", 1, "load"]
    assert "sleep" not in events[began:locked]
    assert "sleep" in events[locked:]


def test_a_lull_has_room_for_one_loader_and_an_idle_stage_for_all():
    lulls = Lulls()
    lulls.begin(ahead=True)
    with ThreadPoolExecutor(3) as threads:
        loaders = [threads.submit(lulls.wait) for _ in range(3)]
        passed = [len(wait(loaders, 0.5).done)]
        for ahead in (True, False):
            lulls.begin(ahead)
            passed.append(len(wait(loaders, 0.5).done))
        passed.append(len(wait([threads.submit(lulls.wait)], 5).done))
    assert passed == [0, 1, 3, 1]


def test_a_stage_that_stops_leaves_no_loader_waiting(model):
    with Pipeline(deploy(model("qwen3"))) as pipeline:
        loader = pipeline.engine.stage.loader
    loader.lulls.begin(ahead=True)
    waiter = threading.Thread(target=loader.lulls.wait, daemon=True)
    waiter.start()
    loader.close()
    waiter.join(5)
    assert not waiter.is_alive()
