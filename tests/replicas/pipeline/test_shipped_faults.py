"""Faults that other servers shipped, at the level of the engine. e2e/ has those of the API."""

import pytest
import torch

from lorafleet.registry.storage.store import packed_folder
from lorafleet.replicas.messages import AdapterRef
from support import oracle
from support.cluster import eventually
from support.models import LAYERS, deploy, prompt
from support.oracle import PROJECTIONS, assert_equals_oracle, load_oracle
from support.pipeline import Pipeline

PROMPT = prompt(40)


@pytest.fixture(scope="module")
def base(model):
    return model("llama")


def check(pipeline, base, folder, tokens=PROMPT, **sampling):
    answer = pipeline.ask(tokens, folder and pipeline.add(folder), **sampling)
    peft = load_oracle(base, folder)
    if folder:
        oracle.assert_has_effect(peft, load_oracle(base), tokens)
    assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)
    return answer


@pytest.mark.parametrize(
    "targets",
    [["q_proj", "v_proj"], ["k_proj"], r".*(0.self_attn.v|1.self_attn.[qk]|3.self_attn.[kv])_proj"],
)
def test_absent_parts_of_a_packed_projection_are_zero(base, adapter, targets):
    with Pipeline(deploy(base, targets=("qkv_proj",))) as pipeline:
        check(pipeline, base, adapter(base, target_modules=targets))


@pytest.mark.parametrize(
    "options", [{"layers_to_transform": LAYERS - 1}, {"target_modules": ["lm_head"]}]
)
def test_adapter_on_the_last_stage_alone(base, adapter, options):
    folder = adapter(base, **options)
    with Pipeline(deploy(base, stages=2)) as pipeline:
        check(pipeline, base, folder)
        ref = pipeline.add(folder)
        assert ref.counts[0] == 0 < ref.counts[1]
        assert pipeline.engine.residency.slots == {ref.key: list(ref.counts)}


def test_one_slot_holds_wide_then_narrow_then_wide_and_nothing_stays_behind(base, adapter):
    wide = adapter(
        base, target_modules=[*PROJECTIONS, "lm_head", "embed_tokens"], r=64, use_dora=True
    )
    low = [adapter(base, target_modules=["k_proj", "up_proj"], r=rank) for rank in (4, 12)]
    with Pipeline(deploy(base, stages=2, max_rank=64), max_loras=1) as pipeline:
        answers = [check(pipeline, base, folder) for folder in (wide, *low, wide)]
    assert answers[0] == answers[-1]


def test_head_adapter_with_a_long_prompt_in_a_mixed_batch(base, adapter):
    folders = [adapter(base, target_modules=["lm_head"], seed=seed) for seed in (1, 2)] + [None]
    prompts = [prompt(400), prompt(3), prompt(90)]
    with Pipeline(deploy(base), max_num_batched_tokens=320) as pipeline:
        refs = [folder and pipeline.add(folder) for folder in folders]
        for scored in (0, None):  # with every row's logits, and with only the last ones
            asked = [
                pipeline.submit(p, ref, prompt_logprobs=scored)
                for p, ref in zip(prompts, refs, strict=True)
            ]
            for folder, tokens, answer in zip(
                folders, prompts, map(pipeline.answer, asked), strict=True
            ):
                expected = oracle.scores(load_oracle(base, folder), tokens + answer.tokens)
                assert answer.logprobs == pytest.approx(
                    expected[-len(answer.logprobs) :].tolist(), abs=oracle.TOLERANCE
                )


def test_prefix_is_reused_only_by_the_same_tenant_on_the_same_weights(base, adapter):
    with Pipeline(deploy(base)) as pipeline:
        first, second = (pipeline.add(adapter(base, seed=seed)) for seed in (1, 2))
        asks = [(first, "a"), (second, "a"), (None, "a"), (None, "b"), (first, "a")]
        answers = [
            pipeline.ask(PROMPT, ref, tenant=tenant, prompt_logprobs=None) for ref, tenant in asks
        ]
    assert [answer.cached for answer in answers] == [0, 0, 0, 0, 32]
    assert answers[-1].logprobs == pytest.approx(answers[0].logprobs, abs=1e-4)


@pytest.mark.parametrize("stages", [1, 2])
def test_overflow_fails_one_request_and_leaves_the_batch_and_its_pages_sound(base, adapter, stages):
    good = adapter(base, seed=1)
    bad = oracle.edit_tensors(
        adapter(base), lambda tensors: [t.fill_(1e25) for t in tensors.values()]
    )
    with Pipeline(
        deploy(base, stages=stages), kv_cache_tokens=192, max_num_batched_tokens=200
    ) as pipeline:
        refs = [pipeline.add(good), pipeline.add(bad), None]
        for _ in range(3):  # the cache is small, so later rounds get the spoilt pages
            asked = [pipeline.submit(PROMPT[: 40 if ref == refs[1] else 35], ref) for ref in refs]
            first, failed, last = map(pipeline.answer, asked)
            assert (failed.failure.code, failed.tokens) == ("non_finite_logits", [])
            assert_equals_oracle(load_oracle(base, good), PROMPT[:35], first.tokens, first.logprobs)
            assert_equals_oracle(load_oracle(base), PROMPT[:35], last.tokens, last.logprobs)
        assert any(cache.isnan().any() for cache in pipeline.engine.stage.decoder.caches.values())


@pytest.mark.parametrize("stages", [1, 2])
def test_preempted_requests_end_as_they_would_have(base, adapter, stages):
    folder = adapter(base)
    with Pipeline(deploy(base, stages=stages), kv_cache_tokens=192) as pipeline:
        ref = pipeline.add(folder)
        asked = [pipeline.submit(prompt(20, seed), ref, max_tokens=70) for seed in range(5)]
        for seed, answer in enumerate(map(pipeline.answer, asked)):
            assert_equals_oracle(
                load_oracle(base, folder), prompt(20, seed), answer.tokens, answer.logprobs
            )
        assert pipeline.engine.scheduler.preemptions > 0


def test_running_ahead_of_the_host_changes_no_answer(base, request):
    """On a GPU the next step is queued before the last one's token is back."""
    sampling = {"max_tokens": 60, "temperature": 1.0, "seed": 5, "frequency_penalty": 0.5}

    def answers():
        with Pipeline(deploy(base), kv_cache_tokens=160) as pipeline:
            asked = [pipeline.submit(prompt(20, seed), **sampling) for seed in range(4)]
            return [answer.tokens for answer in map(pipeline.answer, asked)]

    in_step = answers()
    request.getfixturevalue("ahead")
    assert answers() == in_step


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "miscounted"])
def test_damaged_share_fails_its_own_requests_and_never_falls_back(base, adapter, damage):
    with Pipeline(deploy(base, stages=2), max_loras=1) as pipeline:
        ref = pipeline.add(adapter(base))
        path = (
            pipeline.folder
            / "store"
            / packed_folder(ref.key, pipeline.deployment.fingerprint)
            / "weights.bin"
        )
        data = path.read_bytes()
        if damage == "missing":
            path.unlink()
        elif damage == "miscounted":
            ref = AdapterRef(ref.key, (ref.counts[0], ref.counts[1] + 1))
        else:  # in the second stage's share
            path.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
        answer = pipeline.ask(PROMPT, ref)
        assert (answer.failure.code, answer.tokens) == ("adapter_damaged", [])
        check(pipeline, base, adapter(base, seed=3))


def test_each_stage_holds_only_its_own_layers_and_share(base, adapter):
    with Pipeline(deploy(base, stages=2), max_loras=1, max_cpu_loras=2) as pipeline:
        refs = [pipeline.add(adapter(base, seed=seed)) for seed in range(3)]
        for ref in refs:
            pipeline.ask(PROMPT, ref)
        for worker, layers in zip(pipeline.workers, ([0, 1], [2, 3]), strict=True):
            cache = worker.stage.loader.cache
            assert worker.stage.decoder.layers == layers
            assert cache.keys() == [ref.key for ref in refs[1:]]
            assert sorted({site.layer for site in cache.get(refs[2].key).sites}) == layers
        pipeline.store.remove(refs[1].key)  # so it can only come from the host cache
        assert pipeline.ask(PROMPT, refs[1]).finish == "length"
        for ref in refs:
            pipeline.engine.forget(ref.key)
        eventually(lambda: not any(worker.stage.loader.cache.bytes for worker in pipeline.workers))


def test_batch_launches_only_the_kernels_that_its_adapters_need(base, adapter, monkeypatch):
    from lorafleet.kernels import twins

    calls = []
    for name in ("shrink", "rescale"):
        kernel = getattr(twins, name)
        monkeypatch.setattr(twins, name, lambda *a, n=name, k=kernel: (calls.append(n), k(*a)))
    with Pipeline(deploy(base, targets=("qkv_proj",))) as pipeline:
        dora, plain = pipeline.add(adapter(base, use_dora=True)), pipeline.add(adapter(base))
        for ref, expected in ((dora, ["shrink", "rescale"]), (plain, ["shrink"]), (None, [])):
            calls.clear()
            pipeline.ask([5], ref, max_tokens=1)
            assert calls == expected * LAYERS


def test_pool_that_cannot_fit_stops_the_start_with_the_arithmetic(base):
    from lorafleet.registry.errors import SetupError
    from lorafleet.replicas.execution.memory import count_pages
    from lorafleet.replicas.options import EngineOptions

    with pytest.raises(SetupError, match=r"weights .* \+ 4096 slots of rank 1000000 .* each"):
        count_pages(
            deploy(base, max_rank=10**6), 0, EngineOptions(max_loras=4096), torch.device("cpu")
        )
