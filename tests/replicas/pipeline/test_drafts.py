"""Drafts change how many steps an answer takes, and nothing in it."""

import json
import random

import msgspec
import pytest
import torch
from llguidance import LLMatcher

from lorafleet.replicas.sampling import grammar_masks
from lorafleet.replicas.sampling.grammar_matcher import GrammarSpec
from support import oracle, vision
from support.models import deploy, prompt, tokenizer
from support.pipeline import Pipeline

LENGTH = 45
SCHEMA = {"type": "array", "items": {"enum": ["the user", "many tenants", 12]}, "minItems": 30}
GRAMMAR = msgspec.json.encode(GrammarSpec("t", LLMatcher.grammar_from_json_schema(SCHEMA))).decode()
WARM = {"temperature": 0.9, "seed": 5}
WAYS = {
    "greedy": {},
    "sampled": WARM | {"top_p": 0.9, "top_k": 40, "logprobs": 3, "processed": True},
    "penalised": {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -3.0},
    "under a grammar": WARM | {"grammar": GRAMMAR, "frequency_penalty": 0.2},
    "with stops": WARM | {"stop_ids": tuple(range(3, 320, 9)), "min_tokens": 20},
    "biased": {"logit_bias": {7: 2.0, 9: 2.5}, "allowed": tuple(range(5, 30))},
}


def spoilt(tokens, seed):
    """A prediction that is right but for a token changed, lost or added here and there."""
    draw, result = random.Random(seed), []
    for token in tokens:
        result += draw.choices([[token], [4], [], [token, 6]], [22, 1, 1, 1])[0]
    return result


def assert_same(found, expected, name=None):
    assert (found.tokens, found.finish, found.failure) == (
        expected.tokens,
        expected.finish,
        None,
    ), name
    torch.testing.assert_close(found.logprobs, expected.logprobs, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def _masks_come_in_time(monkeypatch):
    monkeypatch.setattr(grammar_masks, "PATIENCE", 5.0)


def every_way(base, folder, stages, device="cpu", **options):
    """Returns the answers without drafts and with, and the counters of the second pipeline."""
    answers = []
    for drafts in (0, 4):
        deployment = deploy(base, stages=stages)
        with Pipeline(deployment, device, speculative_tokens=drafts, **options) as pipeline:
            ref, asked = pipeline.add(folder), {}
            for i, (name, way) in enumerate(WAYS.items()):
                job = {"prediction": spoilt(answers[0][name].tokens, i)} if drafts else {}
                own = ref if i % 3 else None
                asked[name] = pipeline.submit(
                    prompt(11 + i, i), own, job=job, max_tokens=LENGTH, **way
                )
            answers.append({name: pipeline.answer(request) for name, request in asked.items()})
            counters = pipeline.engine.scheduler.counters()
    for name in WAYS:
        assert_same(answers[1][name], answers[0][name], name)
    assert answers[0]["with stops"].finish == "stop"
    assert counters.generated_tokens == sum(len(own.tokens) for own in answers[0].values())
    assert counters.generated_tokens / 3 < counters.accepted_drafts < counters.draft_tokens
    return counters


@pytest.mark.parametrize(
    ("name", "stages"),
    [("llama", 1), ("qwen2", 2), ("gemma4-text", 1), ("deepseek-v3", 2), ("mistral", 1)],
)
def test_answers_are_the_same_in_every_way_of_sampling(model, adapter, ahead, name, stages):
    folder = adapter(model(name), target_modules=["o_proj", "lm_head"])
    every_way(model(name), folder, stages)


@pytest.mark.long
@pytest.mark.parametrize("stages", [1, 2])
def test_and_in_shards(model, adapter, ahead, stages):
    folder = adapter(model("llama"), target_modules=["o_proj", "lm_head"])
    every_way(model("llama"), folder, stages, tensor_parallel_size=2)


def test_and_where_pages_run_out(model, adapter):
    base = model("llama")
    assert every_way(base, adapter(base), 1, kv_cache_tokens=160, max_model_len=80).preemptions


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen2", "deepseek-v3"])
def test_and_in_cuda_graphs(model, adapter, name):
    every_way(model(name), adapter(model(name), target_modules=["o_proj"]), 1, "cuda")


@pytest.mark.parametrize("way", WAYS)
def test_a_right_prediction_gives_five_tokens_a_step(model, way):
    with Pipeline(deploy(model("llama")), speculative_tokens=4) as pipeline:
        options = {"max_tokens": 41} | WAYS[way]
        first = pipeline.ask(prompt(20), **options)
        steps = pipeline.engine.scheduler.counters().steps
        second = pipeline.ask(prompt(20), job={"prediction": first.tokens}, **options)
        assert_same(second, first)
        assert pipeline.engine.scheduler.counters().steps - steps == 1 + -(
            -(len(first.tokens) - 1) // 5
        )


def test_late_masks_lose_no_token(model, monkeypatch):
    with Pipeline(deploy(model("llama")), speculative_tokens=4) as pipeline:
        options = {"max_tokens": 60} | WAYS["under a grammar"]
        first = pipeline.ask(prompt(20), **options)
        monkeypatch.setattr(grammar_masks, "PATIENCE", 0)
        job = {"prediction": first.tokens}
        for request in [pipeline.submit(prompt(20), job=job, **options) for _ in range(4)]:
            assert_same(pipeline.answer(request), first)
    assert json.loads(tokenizer().decode(first.tokens).rpartition(",")[0] + "]")


def test_wrong_drafts_leave_nothing_in_the_prefix_cache(model):
    base = model("qwen2")
    with Pipeline(deploy(base), speculative_tokens=8) as pipeline:
        first = pipeline.ask(prompt(20), tenant="other", max_tokens=60)
        job = {"prediction": spoilt(first.tokens, 1)}
        longer = prompt(20) + pipeline.ask(prompt(20), job=job, max_tokens=60).tokens + [5]
        answer = pipeline.ask(longer, prompt_logprobs=None)
    expected = oracle.scores(oracle.load_oracle(base), longer + answer.tokens)[-6:]
    assert answer.cached == 64
    assert (torch.tensor(answer.logprobs) - expected).abs().max() <= oracle.TOLERANCE


@pytest.mark.parametrize("way", ["penalised", "under a grammar"])
def test_a_wrong_draft_that_overflows_does_not_fail_the_request(model, way):
    with Pipeline(deploy(model("llama")), speculative_tokens=4) as pipeline:
        options = {"max_tokens": 20} | WAYS[way]
        first = pipeline.ask(prompt(20), tenant="other", **options)
        unused = next(token for token in range(5, 300) if token not in prompt(20) + first.tokens)
        pipeline.engine.stage.decoder.weights.embedding[unused] = torch.inf
        job = {"prediction": [*first.tokens[:8], unused, *first.tokens[9:]]}
        assert_same(pipeline.ask(prompt(20), job=job, **options), first)
        assert pipeline.ask([5, unused]).failure.code == "non_finite_logits"


def test_an_answer_with_images_is_the_same(model):
    deployment = deploy(model("qwen3_vl"))
    shown = vision.place(deployment, [*prompt(5), vision.IMAGE, 9], [vision.picture(1)])
    with Pipeline(deployment, speculative_tokens=4) as pipeline:
        first = pipeline.ask(shown.tokens, shown=shown, max_tokens=20, **WARM)
        job = {"prediction": first.tokens}
        assert_same(pipeline.ask(shown.tokens, shown=shown, job=job, max_tokens=20, **WARM), first)
        assert pipeline.engine.scheduler.counters().accepted_drafts >= 12


def test_habits_serve_only_their_own_tenant_version_and_salt(model, adapter):
    base = model("llama")
    with Pipeline(deploy(base), speculative_tokens=4) as pipeline:
        ref = pipeline.add(adapter(base, strength=1e-6))  # it answers as the base does

        def accepted(*arguments, **options):
            before = pipeline.engine.scheduler.counters().accepted_drafts
            pipeline.ask(prompt(9), *arguments, max_tokens=41, temperature=2.0, **options)
            return pipeline.engine.scheduler.counters().accepted_drafts - before

        fresh = accepted()
        others = [accepted(ref), accepted(tenant="b"), accepted(job={"cache_salt": "s"})]
        assert others == [fresh] * 3 and fresh <= 2 and accepted() >= 20


def test_drafts_that_keep_failing_stop_and_begin_again_when_they_would_not(model):
    with Pipeline(deploy(model("llama")), speculative_tokens=4) as pipeline:
        counters = pipeline.engine.scheduler.counters
        wild = {"max_tokens": 200, "temperature": 50.0}
        pipeline.ask(prompt(300), seed=1, **wild)
        tried = counters().draft_tokens
        pipeline.ask(prompt(300), seed=2, **wild)
        assert 0 < tried < 60 and counters().draft_tokens - tried < 20
        pipeline.ask(prompt(9), max_tokens=200, allowed=(7,))
        assert counters().accepted_drafts > 100
