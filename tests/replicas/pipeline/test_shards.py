"""A stage's shards act as one: in what they hold, in loading, and in failing."""

import threading

import pytest
import torch

from lorafleet.kernels.ops import Ops
from lorafleet.registry.limits import GIB, MIB
from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.shard_view import shard_view
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.execution import memory, rehearsal
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.lora import loader
from lorafleet.replicas.model.states import state_bytes
from lorafleet.replicas.options import EngineOptions
from support import oracle
from support.forms import ENDS
from support.models import VOCAB, deploy, prompt, save_model
from support.pipeline import Pipeline

PROMPT = prompt(20)
TWO, FOUR = ({"tensor_parallel_size": shards} for shards in (2, 4))


def assert_as_peft(answer, base, folder, tokens=PROMPT, **options):
    peft = oracle.load_oracle(base, folder, **options)
    oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)


def test_each_shard_holds_its_part_of_weights_cache_and_adapter(model, adapter):
    base, held = model("llama"), {}
    folder = adapter(base, target_modules=oracle.PROJECTIONS, modules_to_save=ENDS, r=32)
    for shards in (1, 2):
        with Pipeline(deploy(base), tensor_parallel_size=shards, max_loras=1) as pipeline:
            pipeline.ask(PROMPT, ref := pipeline.add(folder))
            assert pipeline.engine.residency.slots == {ref.key: [30]} and ref.counts == (30,)
            held[shards] = [
                (
                    stage.decoder.weights.nbytes,
                    sum(cache.nbytes for cache in stage.decoder.caches.values()),
                    stage.pool.contents[1].nbytes,
                    stage.loader.cache.bytes,
                )
                for stage in (worker.stage for worker in pipeline.workers)
            ]
    (whole,), parts = held[1], held[2]
    assert [first + second for first, second in zip(*parts, strict=True)][:2] == [*whole[:2]]
    # Of each pair of factors, the one on the residual stream's side is needed whole.
    whole_factors = 4 * 7 * 32 * 64 * 4
    assert parts[0][2] + parts[1][2] == whole[2] + whole_factors
    assert all(0.45 < part[0] / whole[0] < 0.55 and part[3] == part[2] for part in parts)


def test_a_step_has_the_same_collectives_with_and_without_adapters(model, adapter, monkeypatch):
    base, calls, in_place = model("llama"), [], Collectives._in_place

    def counted(collectives, name, options, x):
        if collectives.shard.index == 0:
            calls.append((name, x.shape))
        return in_place(collectives, name, options, x)

    monkeypatch.setattr(Collectives, "_in_place", counted)
    folder = adapter(base, target_modules=[*oracle.PROJECTIONS, *ENDS], use_dora=True)
    with Pipeline(deploy(base), enable_prefix_caching=False, **TWO) as pipeline:
        calls.clear()  # of the links' proof
        for ref in (None, pipeline.add(folder)):
            pipeline.ask(PROMPT, ref, max_tokens=1, prompt_logprobs=None)
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    assert [name for name, _ in calls].count("allreduce") == 2 * (1 + 2 * 4)


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_load_that_one_shard_cannot_do_fails_its_request_alone(
    model, adapter, monkeypatch, fault
):
    base, go_on, cut = model("llama"), threading.Event(), loader.cut_share
    folders = [adapter(base, seed=seed) for seed in (1, 2)]

    def cut_share(share, view):
        if view.part.shard.index == 1 and faulty:
            faulty.pop()
            if fault == "fails":
                raise MemoryError
            go_on.wait(60)
        return cut(share, view)

    faulty = [True]
    monkeypatch.setattr(loader, "cut_share", cut_share)
    with Pipeline(deploy(base), max_loras=1, lora_load_timeout=1.5, **TWO) as pipeline:
        first, second = map(pipeline.add, folders)
        failure = pipeline.ask(PROMPT, first).failure
        assert failure.code == "adapter_unavailable"
        assert ("MemoryError" if fault == "fails" else "stage 0 timed out") in failure.message
        other = pipeline.ask(PROMPT, second)
        go_on.set()
        retried = pipeline.ask(PROMPT, first)
    assert_as_peft(retried, base, folders[0])
    assert_as_peft(other, base, folders[1])


def test_an_overflow_in_one_shards_logits_fails_only_its_own_request(model, adapter):
    base = model("llama")
    bad = adapter(base, target_modules=["lm_head"], save_embedding_layers=False)

    def overflow(tensors):
        for key, tensor in tensors.items():
            (tensor[-1] if "lora_B" in key else tensor).mul_(1e25)

    with Pipeline(deploy(base), **TWO) as pipeline:
        refs = pipeline.add(oracle.edit_tensors(bad, overflow)), None
        failed, sound = map(pipeline.answer, [pipeline.submit(PROMPT, ref) for ref in refs])
    assert failed.failure.code == "non_finite_logits"
    assert_as_peft(sound, base, None)


@pytest.mark.parametrize("vocab", [VOCAB // 2 - 5, VOCAB + 200])
def test_a_vocabulary_may_end_before_a_shard_or_long_after_the_last(model, adapter, vocab):
    base, tokens = model("llama"), [vocab - 1, *prompt(20, vocab=min(vocab, VOCAB))]
    folder = adapter(base, vocab=vocab, trainable_token_indices=[5, vocab - 1])
    with Pipeline(deploy(base), **FOUR) as pipeline:
        answer = pipeline.ask(tokens, ref := pipeline.add(folder))
        probed = pipeline.next_output(
            pipeline.submit(tokens, ref, probe=True, prompt_logprobs=None)
        )
    assert_as_peft(answer, base, folder, tokens, vocab=vocab)
    logits = torch.frombuffer(bytearray(probed.logits), dtype=torch.float32)
    assert len(logits) == max(vocab, VOCAB) and logits.isfinite().sum() == vocab


def test_the_other_shards_hear_of_a_token_that_has_not_reached_the_host(model, monkeypatch):
    """With CUDA graphs, a lone stage plans each step before the last one's token is known."""
    base, seen = model("llama"), []
    monkeypatch.setattr("lorafleet.replicas.transfers.Pending.ready", lambda pending: False)
    with Pipeline(deploy(base), **TWO) as pipeline:
        pipeline.engine._pacer.depth, stage = 2, pipeline.workers[1].stage
        run = stage.run
        stage.run = lambda step, *rest: (seen.extend(step.chunks[0].tokens), run(step, *rest))[1]
        answer = pipeline.ask(PROMPT, max_tokens=12)
    assert seen.count(-1) >= 10
    assert_as_peft(answer, base, None)


def test_shards_run_as_many_lanes_as_the_tightest_has(model, monkeypatch):
    deployment = deploy(model("qwen3_5-text"), max_rank=1, saved_module_slots=0)
    state = state_bytes(shard_view(deployment, Shard(0, 2)).spec.blocks())
    budgets = iter([MIB + 30 * state])
    monkeypatch.setattr(memory, "_budget", lambda options, device: next(budgets, GIB))
    with Pipeline(
        deployment, max_num_seqs=256, max_loras=1, kv_cache_tokens=256, **TWO
    ) as pipeline:
        (lanes,) = {worker.stage.options.max_num_seqs for worker in pipeline.workers}
        assert pipeline.engine.scheduler.limits.max_sequences == lanes < 256
        assert_as_peft(pipeline.ask(PROMPT), model("qwen3_5-text"), None)


@pytest.mark.parametrize("index", [0, 1])
def test_a_shard_rehearses_its_largest_step_alone(model, monkeypatch, index):
    """As on a GPU, where it measures its memory so."""
    monkeypatch.setattr(rehearsal, "peak_bytes", lambda work, _: (work(), 1)[1])
    options = EngineOptions(64, 4, 16, 1, kv_cache_tokens=64, **TWO)
    collectives = Collectives(Shard(index, 2))
    stage = Stage(
        deploy(model("qwen3_5")), 0, options, None, torch.device("cpu"), collectives=collectives
    )
    collectives.gloo = collectives.tell = "would raise if it were used"
    with collectives.left_out():
        working, tower = stage._measure(None)
    assert (working, tower > 0, stage.tower is None) == (1, index == 0, index == 1)


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5-moe-text", "nemotron-h", "deepseek-v3"])
def test_interpreted_kernels_compute_each_shards_part(tmp_path, adapter, name):
    layers = {
        "qwen3_5-moe-text": {"layer_types": ["linear_attention", "full_attention"]},
        "nemotron-h": {"hybrid_override_pattern": "M*"},
    }
    base = save_model(name, tmp_path, num_hidden_layers=2, **layers.get(name, {}))
    targets = ["o_proj", "v_proj", "kv_b_proj", "in_proj", "out_proj", "lm_head"]
    folder = adapter(
        base, target_modules=targets, use_dora=True, trainable_token_indices=PROMPT[:2]
    )
    ops, turn = Ops(triton=True), threading.Lock()  # the interpreter's state is the process's

    def in_turn(kernel):
        def run(*arguments):
            with turn:
                return kernel(*arguments)

        return run

    vars(ops).update({name: in_turn(kernel) for name, kernel in vars(ops).items()})
    with Pipeline(deploy(base), ops=ops, **FOUR) as pipeline:
        answer = pipeline.ask(PROMPT[:4], pipeline.add(folder), max_tokens=2)
    assert_as_peft(answer, base, folder, PROMPT[:4])
