"""When the engine plans a step, on a device that is still busy whenever it is asked."""

import time
from types import SimpleNamespace

import pytest

from lorafleet.replicas import engine, loader, transfers, uploader
from lorafleet.replicas.loader import Loader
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
    base, late, start, fill = model("qwen3"), [], Loader.start, Loader._fill

    def sleep(seconds):
        events.append("sleep")
        if not late:
            late.append(pipeline.submit(prompt(9, 1), ref, max_tokens=2))

    def fill_three_steps_later(*arguments):
        while events.count("wait") < 4:
            time.sleep(0.01)
        events.append("fill")
        return fill(*arguments)

    monkeypatch.setattr(Loader, "start", lambda *given: events.append("load") or start(*given))
    monkeypatch.setattr(Loader, "_fill", fill_three_steps_later)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    with Pipeline(deploy(base)) as pipeline:
        ref = pipeline.add(folder := adapter(base))
        running = pipeline.submit(prompt(9), max_tokens=400)
        pipeline.next_output(running), pipeline.next_output(running)
        answer = pipeline.answer(late[0])
        pipeline.engine.abort(running)
    peft = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(peft, prompt(9, 1), answer.tokens, answer.logprobs)
    began, filled = events.index("load"), events.index("fill")
    assert events[: began + 1] == [1, 1, "wait", "sleep", 1, "load"]
    assert "sleep" not in events[began:filled]
    assert "sleep" in events[filled:]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stages", [1, 2])
def test_only_a_load_on_an_idle_pipeline_takes_all_it_can(
    model, adapter, monkeypatch, stages, device
):
    base, readers, read = model("qwen3"), [], loader.read_share
    monkeypatch.setattr(
        loader, "read_share", lambda *given: readers.append(given[-1]) or read(*given)
    )
    monkeypatch.setattr(uploader, "_PIECE", 1000)
    folders = [adapter(base, r=rank) for rank in (2, 4)]
    with Pipeline(
        deploy(base, stages=stages), device, max_num_seqs=2, enforce_eager=True
    ) as pipeline:
        refs = [pipeline.add(folder) for folder in folders]
        answers = [pipeline.ask(prompt(9), refs[0])]
        running = pipeline.submit(prompt(9), max_tokens=400)
        pipeline.next_output(running)
        answers.append(pipeline.ask(prompt(9), refs[1]))
        pipeline.engine.abort(running)
        for worker in pipeline.workers:
            locked = [worker.stage.loader.cache.get(ref.key).data.is_pinned() for ref in refs]
            assert locked == [device == "cuda", False]
    assert readers == [8] * stages + [2] * stages
    for folder, answer in zip(folders, answers, strict=True):
        peft = oracle.load_oracle(base, folder)
        oracle.assert_equals_oracle(peft, prompt(9), answer.tokens, answer.logprobs)
