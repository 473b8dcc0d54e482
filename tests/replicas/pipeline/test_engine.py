"""When the engine plans steps and loads adapters, on a device that is busy whenever it is asked."""

import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from lorafleet.replicas import transfers
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.lora import gpu_copy, loader
from lorafleet.replicas.lora.loader import Loader
from lorafleet.replicas.pipeline import engine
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
def test_pages_are_locked_only_while_the_pipeline_is_idle(
    model, adapter, monkeypatch, stages, device
):
    base, readers, read, locked = model("qwen3"), [], loader.read_share, set()

    def lock(data):
        if device == "cuda":
            gpu_copy.lock_pages(data)
            assert data.is_pinned()
        locked.add(data.data_ptr())

    def locks_of(ref):
        shares = [worker.stage.loader.cache.get(ref.key) for worker in pipeline.workers]
        return sum(share.data.data_ptr() in locked for share in shares)

    monkeypatch.setattr(loader, "read_share", lambda *all_: readers.append(all_[-1]) or read(*all_))
    monkeypatch.setattr(loader, "lock_pages", lock)
    monkeypatch.setattr(gpu_copy, "_PIECE", 1000)
    folders, options = [adapter(base, r=2), adapter(base, r=4)], {"enforce_eager": True}
    with Pipeline(deploy(base, stages=stages), device, max_num_seqs=2, **options) as pipeline:
        for each in (worker.stage.loader for worker in pipeline.workers if device == "cpu"):
            each._uploader = Mock(copying=lambda: nullcontext(torch.Tensor.copy_))
        alone, beside = (pipeline.add(folder) for folder in folders)
        answers = [pipeline.ask(prompt(9), alone)]
        assert locks_of(alone) == stages
        with monkeypatch.context() as no_rest:  # on a busy machine, a step can look like one
            no_rest.setattr(Loader, "rest", lambda _: None)
            running = pipeline.submit(prompt(9), max_tokens=400)
            pipeline.next_output(running)
            answers.append(pipeline.ask(prompt(9), beside))
            assert locks_of(beside) == 0
            pipeline.engine.abort(running)
        deadline = time.monotonic() + 30
        while locks_of(beside) < stages and time.monotonic() < deadline:
            time.sleep(0.05)
        assert locks_of(beside) == stages
    assert readers == [8] * stages + [2] * stages
    for folder, answer in zip(folders, answers, strict=True):
        peft = oracle.load_oracle(base, folder)
        oracle.assert_equals_oracle(peft, prompt(9), answer.tokens, answer.logprobs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_adapter_whose_pages_cannot_be_locked_still_loads(
    model, adapter, monkeypatch, caplog, device
):
    base = model("qwen3")
    folder = adapter(base, r=4)
    with Pipeline(deploy(base), device, max_num_seqs=2, enforce_eager=True) as pipeline:
        if device == "cuda":
            runtime, unknown_flag = torch.cuda.cudart(), 1 << 20
            register = runtime.cudaHostRegister
            monkeypatch.setattr(
                runtime, "cudaHostRegister", lambda at, size, _: register(at, size, unknown_flag)
            )
        else:
            own = pipeline.engine.stage.loader
            own._uploader = Mock(copying=lambda: nullcontext(torch.Tensor.copy_))
            monkeypatch.setattr(loader, "lock_pages", Mock(side_effect=RuntimeError("no room")))
        answer = pipeline.ask(prompt(9), pipeline.add(folder))
    assert caplog.text.count("cannot lock an adapter's pages") == 1
    peft = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(peft, prompt(9), answer.tokens, answer.logprobs)


def test_locking_stops_when_a_request_comes(model, monkeypatch):
    locked = []

    def lock(data):
        locked.append(data)
        pipeline.ask(prompt(9), max_tokens=1)
        pipeline.engine.stop()  # or it would rest again

    monkeypatch.setattr(Loader, "close", lambda _: None)
    monkeypatch.setattr(loader, "lock_pages", lock)
    with Pipeline(deploy(model("qwen3"))) as pipeline:
        own, shares = pipeline.engine.stage.loader, [Mock(), Mock()]
        own.to_lock = set(shares)
        pipeline.engine.join(30)
        own._ahead.shutdown()
    assert len(locked) == len(own.to_lock) == 1
