"""In a real engine: choices share a prompt, a bad image fails alone, and an idle stage sleeps."""

import queue
import time

import pytest
import torch

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import Request, Sampling, Task
from lorafleet.replicas.model.vision import VisionTower
from lorafleet.replicas.pipeline.worker import Worker
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline
from support.vision import IMAGE, picture, place


@pytest.fixture
def rows(monkeypatch):
    """The count of rows in each step of stage 0."""
    counts, run = [], Stage.run

    def counted(stage, step, *more):
        if stage.index == 0:
            counts.append(sum(len(chunk.tokens) for chunk in step.chunks))
        return run(stage, step, *more)

    monkeypatch.setattr(Stage, "run", counted)
    return counts


def choices(pipeline, count, tokens, adapter=None, shown=None):
    """Submits them as one call, each for 3 tokens and the scores of the prompt."""
    more = (shown.images, shown.coordinates) if shown else ()
    asked = {"max_tokens": 3, "logprobs": 0, "prompt_logprobs": 0}
    asked["logit_bias"] = {IMAGE: -100} if shown else {}
    ids = [f"choice {i}" for i in range(count)]
    pipeline._queues |= {each: queue.SimpleQueue() for each in ids}
    pipeline.engine.submit(
        *(Request(i, "t", tokens, Sampling(**asked), adapter, *more) for i in ids)
    )
    return ids


@pytest.mark.parametrize(("stages", "caching"), [(1, True), (2, False)])
def test_16_choices_compute_their_prompt_once_and_equal_peft(model, adapter, rows, stages, caching):
    base, tokens = model("llama"), prompt(200)
    with Pipeline(deploy(base, stages=stages), enable_prefix_caching=caching) as pipeline:
        ids = choices(pipeline, 16, tokens, pipeline.add(folder := adapter(base)))
        answers = [pipeline.answer(each) for each in ids]
    assert sum(rows) == 200 + 15 * (200 % PAGE) + 16 * 2
    peft = oracle.load_oracle(base, folder)
    for answer in answers:
        oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)


def test_choices_carry_on_from_the_chunks_of_an_aborted_first_one(model, rows):
    base, tokens = model("llama"), prompt(400)
    with Pipeline(deploy(base), enable_prefix_caching=False) as pipeline:
        first, second = choices(pipeline, 2, tokens)
        for _ in range(3):
            pipeline.next_output(first)
        pipeline.engine.abort(first)
        answer = pipeline.answer(second)
    assert sum(rows) <= 400 + PAGE + 2 * 2
    oracle.assert_equals_oracle(oracle.load_oracle(base), tokens, answer.tokens, answer.logprobs)


def test_choices_encode_an_image_once_though_it_ends_in_their_last_page(model, monkeypatch):
    deployment, encoded, encode = deploy(model("qwen3_vl")), [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda *a: encoded.append(a) or encode(*a))
    shown = place(deployment, [*prompt(20), IMAGE, 5], [picture()])
    assert shown.images[0].positions[0] < 32 <= shown.images[0].positions[-1] < 47
    with Pipeline(deployment) as pipeline:
        first, *others = map(pipeline.answer, choices(pipeline, 4, shown.tokens, shown=shown))
    assert len(encoded) == 1
    for answer in others:
        assert (answer.tokens, answer.cached) == (first.tokens, 32)
        assert answer.logprobs == pytest.approx(first.logprobs, abs=oracle.TOLERANCE)


@pytest.mark.parametrize("stages", [1, 2])
def test_image_that_exhausts_the_tower_fails_alone_and_leaves_no_pages(model, monkeypatch, stages):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    deployment = deploy(model("qwen3_vl"), stages=stages)
    shown = place(deployment, [5, IMAGE, *prompt(70)], [picture()])
    asked = {"shown": shown, "prompt_logprobs": None}
    with Pipeline(deployment) as pipeline:
        expected = pipeline.ask(prompt(9), max_tokens=20)
        with monkeypatch.context() as patch:
            patch.setattr(VisionTower, "encode", exhausted)
            neighbour = pipeline.submit(prompt(9), tenant="other", max_tokens=20)
            failure = pipeline.ask(shown.tokens, **asked).failure
            assert pipeline.answer(neighbour).tokens == expected.tokens
        assert (failure.code, "ran out of memory" in failure.message) == ("image_failed", True)
        again = pipeline.ask(shown.tokens, **asked)
        assert (again.finish, again.cached) == ("length", 0)


def test_probe_task_and_the_older_flag_give_the_same_logits(model):
    with Pipeline(deploy(model("llama"))) as pipeline:
        pipeline._queues["task"] = queue.SimpleQueue()
        pipeline.engine.submit(Request("task", "t", prompt(9), Sampling(0), task=Task.PROBE))
        flag = pipeline.submit(prompt(9), max_tokens=0, probe=True, prompt_logprobs=None)
        logits = [pipeline.next_output(each).logits for each in ("task", flag)]
    assert logits[0] and logits[0] == logits[1]


def test_idle_stages_sleep_and_do_not_look_stalled(model, monkeypatch):
    wakes, wait = [], Worker._next
    monkeypatch.setattr(Worker, "_next", lambda *given: wakes.append(given) or wait(*given))
    with Pipeline(deploy(model("llama"), stages=2)) as pipeline:
        pipeline.ask(prompt(9), max_tokens=1)
        wakes.clear()
        time.sleep(1.5)
        assert len(wakes) <= 4  # each rests once, and then sleeps
        assert pipeline.engine.stalled_seconds == 0
        assert pipeline.ask(prompt(9), max_tokens=1).finish == "length"
