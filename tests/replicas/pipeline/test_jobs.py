"""Classifiers, embedders, mixes and activated LoRA, alone and in one batch with generation."""

import copy

import pytest
import torch

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Task
from support import oracle
from support.jobs import CLASSIFIER, EMBEDDER, TRIGGER, Job, every_job, save_mix
from support.models import VOCAB, deploy, prompt, save_model
from support.pipeline import SHARDED, Pipeline

ATTENTION = ["q_proj", "v_proj", "o_proj"]
FAMILIES = {
    "qwen2": [*ATTENTION, "down_proj"],  # dense, with sliding layers
    "mixtral": ATTENTION,
    "qwen3_5-text": ["in_proj_qkv", "out_proj", "up_proj", "q_proj"],
}


@pytest.fixture(scope="module", params=FAMILIES)
def jobs(request, model, tmp_path_factory):
    base = model(request.param)
    return base, *every_job(base, tmp_path_factory.mktemp("jobs"), FAMILIES[request.param])


@pytest.mark.parametrize(
    ("shards", "stages"),
    [(1, 1), (1, 2), *(pytest.param(*layout, marks=pytest.mark.long) for layout in SHARDED)],
)
def test_each_equals_peft_alone_and_together_in_chunks_and_from_the_cache(jobs, shards, stages):
    base, tokens, jobs = jobs
    options = {"max_loras": 8, "max_num_seqs": 128, "tensor_parallel_size": shards}
    with Pipeline(deploy(base, stages=stages), **options) as pipeline:
        for job in jobs.values():
            job.assert_exact(tokens, pipeline.answer(job.submit(pipeline, tokens)))
        longer, steps = tokens + prompt(9, 1), pipeline.engine.scheduler.counters().steps
        refs = {name: job.folder and pipeline.add(job.folder) for name, job in jobs.items()}
        asked = {
            name: pipeline.submit(longer, refs[name], job=job.fields, prompt_logprobs=None)
            for name, job in jobs.items()
        }
        for name, job in jobs.items():
            answer = pipeline.answer(asked[name])
            assert answer.cached == 0 if name == "mean" else answer.cached >= 80, name
            found, expected = job.values(job.peft, longer, answer)
            torch.testing.assert_close(
                found, expected[-len(found) :], atol=oracle.TOLERANCE, rtol=0
            )
        assert pipeline.engine.scheduler.counters().steps - steps < 6 * 5  # five jobs generate


def test_a_mean_counts_each_token_once_however_often_it_is_preempted(model, adapter):
    base = model("llama")
    folder = adapter(base, **EMBEDDER)
    job = Job(
        folder, oracle.load_oracle(base, folder, **EMBEDDER), {"task": Task.EMBED, "pool_from": 0}
    )
    with Pipeline(deploy(base), max_num_batched_tokens=16) as pipeline:
        scheduler, tokens = pipeline.engine.scheduler, prompt(200)
        retire = scheduler.retire

        def retire_and_preempt(result):
            retire(result)
            for sequence in list(scheduler.running):
                if sequence.state.name == "RUNNING" and scheduler.counters().steps % 3 == 0:
                    scheduler._life.preempt(sequence)

        scheduler.retire = retire_and_preempt
        job.assert_exact(tokens, pipeline.answer(job.submit(pipeline, tokens)))
        assert scheduler.preemptions >= 3


def test_a_classifier_that_overflows_fails_alone(model, adapter):
    base = model("llama")
    good, bad = adapter(base, **CLASSIFIER), adapter(base, **CLASSIFIER)
    oracle.edit_tensors(bad, lambda ts: [t.mul_(1e25) for k, t in ts.items() if "lora_" in k])
    jobs = [
        Job(folder, oracle.load_oracle(base, good, **CLASSIFIER), {"task": Task.CLASSIFY})
        for folder in (bad, good)
    ]
    with Pipeline(deploy(base)) as pipeline:
        failed, sound = [pipeline.answer(i) for i in [j.submit(pipeline, prompt(20)) for j in jobs]]
    assert failed.failure.code == "non_finite_logits"
    jobs[1].assert_exact(prompt(20), sound)


@pytest.mark.parametrize(("name", "shards"), [("llama-tied", 1), ("qwen3", 1), ("llama-tied", 2)])
def test_a_classifier_with_a_new_pad_token_needs_no_resized_head(model, adapter, name, shards):
    base, task = model(name), CLASSIFIER | {"vocab": VOCAB + 1}
    folder = adapter(base, modules_to_save=["embed_tokens"], **task)
    job = Job(folder, oracle.load_oracle(base, folder, **task), {"task": Task.CLASSIFY})
    with Pipeline(deploy(base), tensor_parallel_size=shards) as pipeline:
        tokens = [VOCAB, *prompt(20)]
        job.assert_exact(tokens, pipeline.answer(job.submit(pipeline, tokens)))


@pytest.mark.parametrize("shards", [1, 2])
def test_the_largest_head_fits_a_slot_under_any_targets(model, adapter, shards):
    base, task = model("llama"), CLASSIFIER | {"labels": 1024}
    folder = adapter(base, **task)
    job = Job(folder, oracle.load_oracle(base, folder, **task), {"task": Task.CLASSIFY})
    for targets in (("q_proj", "v_proj"), ("q_proj", "v_proj", "lm_head")):
        deployment = deploy(base, targets=targets, max_rank=4, saved_module_slots=0)
        with Pipeline(deployment, tensor_parallel_size=shards) as pipeline:
            job.assert_exact(prompt(9), pipeline.answer(job.submit(pipeline, prompt(9))))


@pytest.mark.parametrize("name", ["llama", "qwen3_5-text"])
def test_after_a_long_conversation_an_activated_adapter_starts_at_its_trigger(tmp_path, name):
    base = save_model(name, tmp_path / "base", max_position_embeddings=4608)
    options = {"target_modules": ["q_proj", "up_proj"], "alora_invocation_tokens": TRIGGER}
    folder = oracle.save_adapter(base, tmp_path / "a", strength=0.2, **options)
    peft, talk = oracle.load_oracle(base, folder), prompt(4000)
    sizes = {"kv_cache_tokens": 16384, "max_num_batched_tokens": 512}
    with Pipeline(deploy(base), **sizes) as pipeline:
        ref = pipeline.add(folder)

        def ask(tokens, ref=None, at=0, **more):
            return pipeline.ask(tokens, ref, job={"active_from": at}, prompt_logprobs=None, **more)

        talk += ask(talk).tokens
        tokens, at = [*talk, *TRIGGER, *prompt(30, 1)], len(talk)
        answer = ask(tokens, ref, at)
        # A recurrent model resumes from its snapshot, at the last border before the prompt's end.
        assert answer.cached == (at // PAGE * PAGE if name == "llama" else 4000 - PAGE)
        expected = oracle.scores(peft, tokens + answer.tokens)[-6:]
        assert (torch.tensor(answer.logprobs) - expected).abs().max() <= oracle.TOLERANCE
        # Nothing that the adapter computed reaches the base, or a later trigger, or a stranger.
        assert ask(tokens).cached <= at
        assert ask(tokens, ref, at + 20).cached <= at + 20
        assert ask(tokens, ref, at, tenant="other").cached == 0


def test_an_activated_adapter_caches_nothing_for_the_base_from_its_trigger_on(model, adapter):
    base = model("llama")
    folder = adapter(base, alora_invocation_tokens=TRIGGER, strength=0.2)
    peft, plain = oracle.load_oracle(base, folder), oracle.load_oracle(base)
    with Pipeline(deploy(base)) as pipeline:
        for seed, at in enumerate([0, 1, PAGE - 1, PAGE, PAGE + 1, 57]):
            tokens = prompt(60, seed)
            tokens[at : at + 3] = TRIGGER
            job = Job(folder, peft, {"active_from": at})
            job.assert_exact(tokens, pipeline.answer(job.submit(pipeline, tokens)))
            after = pipeline.ask(tokens, prompt_logprobs=None)
            expected = oracle.scores(plain, tokens + after.tokens)[-6:]
            assert after.cached == at // PAGE * PAGE
            assert (torch.tensor(after.logprobs) - expected).abs().max() <= oracle.TOLERANCE


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}, {"target_modules": ["lm_head"]}),
        (
            "qwen2",
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
            {
                "target_modules": "all-linear",
                "rank_pattern": {"up_proj": 9},
                "layers_pattern": None,
            },
        ),
        (
            "qwen3-moe",
            {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]},
            {"target_parameters": ["0.mlp.experts.gate_up_proj", "gate.weight"], "r": 3},
        ),
        ("gpt-oss", *[{"target_parameters": ["experts.down_proj"]}] * 2),
        ("qwen3_vl", {"target_modules": "all-linear"}, {"target_modules": ["qkv", "q_proj"]}),
    ],
)
def test_a_mix_adds_the_weighted_changes_of_every_kind_of_site(
    model, adapter, tmp_path, name, first, second
):
    """PEFT's `cat` takes few of these, so the oracle has each adapter's change of the weights."""
    base = model(name)
    weights = {adapter(base, seed=1, **first): 1.5, adapter(base, seed=2, **second): -0.5}
    expected = oracle.load_base(base)
    if expected.config.tie_word_embeddings:
        expected.lm_head.weight = copy.deepcopy(expected.lm_head.weight)
    before = {key: value.clone() for key, value in expected.state_dict().items()}
    for folder, weight in weights.items():
        peft = oracle.load_oracle(base, folder)
        if hasattr(head := peft.base_model.model.lm_head, "base_layer"):
            head.base_layer.weight = copy.deepcopy(head.base_layer.weight)
        for key, value in peft.merge_and_unload().state_dict().items():
            expected.state_dict()[key] += weight * (value - before[key])
    folder, tokens = save_mix(base, weights, tmp_path / "mix"), prompt(30)
    oracle.assert_has_effect(expected, oracle.load_oracle(base), tokens)
    with Pipeline(deploy(base)) as pipeline:
        answer = pipeline.ask(tokens, pipeline.add(folder))
    for model in (expected, oracle.load_oracle(base, folder)):  # PEFT loads the mix's own files too
        oracle.assert_equals_oracle(model, tokens, answer.tokens, answer.logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [1, 2])
def test_in_cuda_graphs_each_errs_at_most_twice_as_much_as_peft_in_bfloat16(jobs, stages):
    base, tokens, jobs = jobs
    texts = [tokens + prompt(20, seed) for seed in range(8)]
    with Pipeline(deploy(base, "bfloat16", stages=stages), "cuda", max_loras=8) as pipeline:
        asked = {name: [job.submit(pipeline, t) for t in texts] for name, job in jobs.items()}
        answers = {name: [pipeline.answer(i) for i in own] for name, own in asked.items()}
    for name, job in jobs.items():
        rounded, errors = copy.deepcopy(job.peft).to("cuda", torch.bfloat16), []
        for text, answer in zip(texts, answers[name], strict=True):
            (ours, exact), (_, theirs) = (job.values(m, text, answer) for m in (job.peft, rounded))
            errors.append((torch.stack([ours, theirs]) - exact).abs())
        ours, theirs = torch.cat(errors, 1).median(1).values
        print(f"{base.name}, {stages} stages, {name}: {ours / theirs:.2f}")
        assert ours <= 2 * theirs, name
