"""Grammars in the engine: the tokens that PEFT would choose, and no wait for a slow one."""

import re
import threading

import msgspec
import pytest
import torch
from llguidance import grammar_from

from lorafleet.replicas.sampling import grammar_masks
from lorafleet.replicas.sampling.grammar_matcher import GrammarMatcher, GrammarSpec
from support import oracle
from support.models import deploy, prompt, tokenizer
from support.pipeline import Pipeline

END = 2


def guided(pattern, tenant="default"):
    grammar = msgspec.json.encode(GrammarSpec(tenant, grammar_from("regex", pattern))).decode()
    return {"grammar": grammar, "stop_ids": (END,), "max_tokens": 60, "tenant": tenant}


def peft_digits(model, start, count, penalty):
    digits, tokens = torch.tensor(tokenizer().convert_tokens_to_ids([*"0123456789"])), []
    for _ in range(count):
        seen = torch.tensor([tokens.count(digit) for digit in digits.tolist()])
        scores = oracle.logprobs(model, start + tokens)[-1, digits] - penalty * seen
        tokens.append(digits[scores.argmax()].item())
    return [*tokens, END]


@pytest.mark.parametrize(
    ("device", "stages", "shards"),
    [
        *(("cpu", stages, 1) for stages in (1, 2)),
        *(pytest.param("cuda", stages, 1, marks=pytest.mark.gpu) for stages in (1, 2)),
        ("cpu", 1, 2),
        pytest.param("cpu", 2, 2, marks=pytest.mark.long),
    ],
)
def test_mixed_batch_under_preemption_equals_peft(model, adapter, device, stages, shards):
    base = model("llama")
    folder, starts = adapter(base), [prompt(14, seed) for seed in range(3)]
    options = {"kv_cache_tokens": 96, "tensor_parallel_size": shards}
    with Pipeline(deploy(base, stages=stages), device, **options) as pipeline:
        ref = pipeline.add(folder)
        free = pipeline.submit(prompt(14, 9), ref, max_tokens=24)
        asked = [
            pipeline.submit(s, ref, frequency_penalty=1.0, **guided("[0-9]{24}")) for s in starts
        ]
        free, answers = pipeline.answer(free), [pipeline.answer(each) for each in asked]
        drawn = pipeline.ask(starts[0], ref, temperature=1.0, top_p=0.9, **guided("[0-9]{8}"))
        assert re.fullmatch("[0-9]{8}", tokenizer().decode(drawn.tokens[:-1]))
        assert pipeline.engine.scheduler.preemptions
    peft = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(peft, prompt(14, 9), free.tokens, free.logprobs)
    for start, answer in zip(starts, answers, strict=True):
        assert (answer.tokens, answer.finish) == (peft_digits(peft, start, 24, 1.0), "stop")
        raw = oracle.scores(peft, start + answer.tokens).tolist()
        assert answer.logprobs == pytest.approx(raw, abs=oracle.TOLERANCE)


@pytest.mark.parametrize("stages", [1, 2])
def test_stuck_or_failed_grammar_holds_up_no_other_tenant(model, monkeypatch, stages):
    go_on, advance = threading.Event(), GrammarMatcher.advance

    def slowly(guide, tokens):
        if 0 in guide._stop_ids:
            assert go_on.wait(60)
        return advance(guide, tokens)

    monkeypatch.setattr(GrammarMatcher, "advance", slowly)
    with Pipeline(deploy(model("llama"), stages=stages)) as pipeline:
        slow = guided("[0-9]{4}", "slow") | {"stop_ids": (0,), "repetition_penalty": 3.0}
        stuck = [pipeline.submit(prompt(9), **slow) for _ in range(4)]
        assert pipeline.ask(prompt(9), **guided("a{1000000}")).failure.code == "grammar_failed"
        assert len(pipeline.ask(prompt(9), max_tokens=8).tokens) == 8
        other = pipeline.ask(prompt(9), **guided("[a-c]{5}"))
        assert re.fullmatch("[a-c]{5}", tokenizer().decode(other.tokens[:-1]))
        go_on.set()
        late, on_time = [pipeline.answer(each) for each in stuck], pipeline.ask(prompt(9), **slow)
    assert [answer.tokens for answer in late] == [on_time.tokens] * 4
    assert late[0].logprobs == pytest.approx(on_time.logprobs, abs=oracle.TOLERANCE)


def test_deep_grammar_does_not_overflow_a_small_stack(model):
    rules = "".join(f'A{i}: A{i + 1} "a"\n' for i in range(2000))
    grammar = msgspec.json.encode(GrammarSpec("default", f'start: A0\n{rules}A2000: "b"')).decode()
    with Pipeline(deploy(model("llama"))) as pipeline:
        usual = threading.stack_size(128 << 10)
        try:
            answer = pipeline.ask(prompt(9), grammar=grammar, max_tokens=1)
        finally:
            threading.stack_size(usual)
    assert answer.tokens == tokenizer().encode("b")


def test_request_whose_mask_never_comes_is_ended(model, monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(GrammarMatcher, "advance", lambda *_: never.wait(60))
    monkeypatch.setattr(grammar_masks, "GIVE_UP_SECONDS", 0.1)
    with Pipeline(deploy(model("llama"))) as pipeline:
        assert "no answer" in pipeline.ask(prompt(9), **guided("a")).failure.message
    never.set()
