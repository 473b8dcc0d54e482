"""A recurrent model in the engine: every token goes through its request's state exactly once."""

import threading

import pytest
import torch
from llguidance import grammar_from
from msgspec import json

from lorafleet.replicas.messages import Request, Sampling
from lorafleet.replicas.sampling.grammar_matcher import GrammarMatcher, GrammarSpec
from support import oracle, vision
from support.models import deploy, prompt
from support.pipeline import Pipeline

UNSCORED = {"prompt_logprobs": None}  # a prompt that is scored is never taken from the cache


@pytest.fixture(
    scope="module", params=["qwen3_5-text", pytest.param("nemotron-h", marks=pytest.mark.long)]
)
def trained(request, model, tmp_path_factory):
    """The base's folder, an adapter's folder, and PEFT's model of the two."""
    base, folder = model(request.param), tmp_path_factory.mktemp("adapter")
    mamba = ["in_proj", "q_proj", "v_proj", "up_proj"]  # PEFT refuses its out_proj
    targets = mamba if request.param == "nemotron-h" else "all-linear"
    oracle.save_adapter(base, folder, target_modules=targets)
    return base, folder, oracle.load_oracle(base, folder)


@pytest.fixture(
    params=[
        ("cpu", 1, 1),
        ("cpu", 2, 1),
        pytest.param(("cpu", 1, 2), marks=pytest.mark.long),
        pytest.param(("cuda", 1, 1), marks=pytest.mark.gpu),
        pytest.param(("cuda", 2, 1), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def serve(request, trained):
    """Starts a pipeline whose states are all NaN, as a failed request may leave them."""

    def start(**options):
        device, stages, shards = request.param
        options = {"max_num_seqs": 4, "tensor_parallel_size": shards} | options
        pipeline = Pipeline(deploy(trained[0], stages=stages), device, **options)
        for worker in pipeline.workers:
            worker.stage.decoder.states.rows.fill_(torch.nan)
        return pipeline

    return start


def assert_exact(peft, tokens, answer, **pictures):
    expected = oracle.scores(peft, tokens + answer.tokens, **pictures)[-len(answer.logprobs) :]
    assert answer.tokens and answer.logprobs == pytest.approx(
        expected.tolist(), abs=oracle.TOLERANCE
    )


def test_steps_may_cut_a_prompt_anywhere_in_recycled_lanes(serve, trained):
    prompts = [prompt(length, length) for length in (1, 2, 3, 4, 17, 23)]
    with serve(max_num_batched_tokens=3, max_num_seqs=2) as pipeline:
        ref = pipeline.add(trained[1])
        asked = [pipeline.submit(tokens, ref, max_tokens=3) for tokens in prompts]
        for tokens, request in zip(prompts, asked, strict=True):
            assert_exact(trained[2], tokens, pipeline.answer(request))


def test_prefix_is_resumed_from_a_prompts_end_or_from_where_prompts_part(serve, trained):
    system, first = prompt(37), prompt(37) + prompt(32, 1)
    turns = [
        (first, 0),
        (first, 64),
        (first + prompt(20, 2), 64),
        (system + prompt(30, 3), 0),  # its pages are cached, but no state was kept there
        (system + prompt(30, 4), 32),
    ]
    with serve() as pipeline:
        ref = pipeline.add(trained[1])
        for tokens, cached in turns:
            answer = pipeline.ask(tokens, ref, max_tokens=2, **UNSCORED)
            assert answer.cached == cached
            assert_exact(trained[2], tokens, answer)
        assert pipeline.ask([*system, 5], None, **UNSCORED).cached == 0
        assert pipeline.ask([*system, 5], ref, tenant="other", **UNSCORED).cached == 0
        for seed in range(5, 9):  # as many as there are snapshots
            pipeline.ask(prompt(21, seed), ref, max_tokens=1)
        again = pipeline.ask(first, ref, max_tokens=2, **UNSCORED)
    assert again.cached == 0
    assert_exact(trained[2], first, again)


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_share_their_prompt_and_then_part(serve, trained, reuse):
    tokens = prompt(40)
    with serve(enable_prefix_caching=reuse) as pipeline:
        ref, names = pipeline.add(trained[1]), ["a", "b", "c"]
        samplings = [Sampling(max_tokens=4, temperature=1.0, seed=i, logprobs=0) for i in range(3)]
        pipeline.engine.submit(
            *(Request(n, "default", tokens, s, ref) for n, s in zip(names, samplings, strict=True))
        )
        answers = [pipeline.answer(name) for name in names]
    assert [answer.cached for answer in answers] == [0, 32, 32]
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    for answer in answers:
        assert_exact(trained[2], tokens, answer)


def test_preempted_request_goes_on_as_if_nothing_had_happened(serve, trained):
    prompts = [prompt(18, seed) for seed in range(2)]
    with serve(kv_cache_tokens=80) as pipeline:
        ref = pipeline.add(trained[1])
        asked = [pipeline.submit(tokens, ref, max_tokens=34) for tokens in prompts]
        for tokens, request in zip(prompts, asked, strict=True):
            assert_exact(trained[2], tokens, pipeline.answer(request))
        assert pipeline.engine.scheduler.preemptions


def test_token_that_waits_for_its_grammar_enters_the_state_once(serve, trained, monkeypatch):
    repeated, advance = threading.Event(), GrammarMatcher.advance

    def late(matcher, tokens):
        repeated.clear()
        assert repeated.wait(60)
        return advance(matcher, tokens)

    monkeypatch.setattr(GrammarMatcher, "advance", late)
    grammar = json.encode(GrammarSpec("default", grammar_from("regex", "[0-9]{9}"))).decode()
    with serve() as pipeline:
        run = pipeline.engine.stage.run

        def watched(step, *rest):
            if any(chunk.repeat for chunk in step.chunks):
                repeated.set()
            return run(step, *rest)

        monkeypatch.setattr(pipeline.engine.stage, "run", watched)
        ref = pipeline.add(trained[1])
        beside = pipeline.submit(prompt(5, 1), ref, max_tokens=8)
        answer = pipeline.ask(prompt(17), ref, grammar=grammar, stop_ids=(2,), max_tokens=4)
        assert_exact(trained[2], prompt(5, 1), pipeline.answer(beside))
    assert len(answer.tokens) == 4
    assert_exact(trained[2], prompt(17), answer)


def test_snapshot_inside_an_image_serves_that_image_alone(model):
    base, peft = model("qwen3_5"), oracle.load_oracle(model("qwen3_5"))
    with Pipeline(deploy(base)) as pipeline:
        for seed, cached in ((1, 0), (1, 16), (2, 0)):
            pictures = [vision.picture(seed)]
            shown = vision.place(deploy(base), [7, vision.IMAGE, 9], pictures)
            answer = pipeline.ask(shown.tokens, shown=shown, max_tokens=2, **UNSCORED)
            assert answer.cached == cached
            assert_exact(peft, shown.tokens, answer, **vision.picture_inputs(base, pictures))
