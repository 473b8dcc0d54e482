"""How a stage's memory is divided: by arithmetic at real sizes, and by measurement on a GPU."""

import math
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from lorafleet.cluster.text.largest_image import largest_image
from lorafleet.kernels.layout import PAGE
from lorafleet.registry.errors import SetupError
from lorafleet.registry.limits import GIB, MIB
from lorafleet.replicas.execution import memory, rehearsal
from lorafleet.replicas.execution.kv_split import KvSplit
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import Chunk, Sample, Sampling, Step
from lorafleet.replicas.model.states import state_bytes
from lorafleet.replicas.options import EngineOptions
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHAPES = {
    "gemma4_text": {
        "num_hidden_layers": 60,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
    "gpt_oss": {"num_hidden_layers": 24, "num_local_experts": 32},
    "mistral": {"max_position_embeddings": 32768},
    "qwen3_5_text": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
}


@pytest.fixture
def real(tmp_path, monkeypatch):
    """Deploys a config of real size, without weights, on nine tenths of 80 GiB."""
    monkeypatch.setattr(memory, "_budget", lambda options, device: 72 * GIB)

    def build(family, **more):
        config = transformers.AutoConfig.for_model(family, **SHAPES[family])
        config.save_pretrained(tmp_path)
        return deploy(tmp_path, "bfloat16", max_rank=16, saved_module_slots=0, **more)

    return build


def tokens_in(deployment, gib, **options):
    """Returns the tokens of both pools in so much memory, and the split."""
    options, layers = EngineOptions(**options), deployment.stage_layers[0]
    split = KvSplit(deployment, options, memory.longest_request(deployment, options), True)
    pages = split.most_pages(gib * GIB, layers)
    assert 0.99 * gib * GIB < split.nbytes(pages, layers) <= gib * GIB
    return pages * PAGE, split.window_pages(pages) * PAGE, split


def test_gemma_4_31b_has_room_for_short_requests_unless_long_ones_are_asked_for(real):
    deployment = real("gemma4_text")
    full, sliding, split = tokens_in(deployment, 12)
    assert split.nbytes(0, range(60)) == (1.25 + 12.5) * MIB
    assert full > 39_000 and sliding > 11_000  # one page table would hold 14,000
    full, sliding, _ = tokens_in(deployment, 13, max_model_len=100_000)
    assert full >= 100_000 and sliding >= split.window.least * PAGE


def test_gpt_oss_spends_little_on_its_windows(real):
    full, sliding, split = tokens_in(real("gpt_oss"), 28)
    assert sliding > 256 * split.window.span * PAGE and full > 8 * sliding


def test_model_whose_layers_all_slide_spends_everything_on_window_pages(real):
    full, sliding, _ = tokens_in(real("mistral"), 2)
    assert full > 32_768 and sliding == 2 * GIB // (32 * 2 * 8 * 128 * 2) - PAGE


def test_kv_cache_tokens_holds_for_short_requests_too(real):
    split = KvSplit(real("gemma4_text"), EngineOptions(kv_cache_tokens=16_000), 131_072, True)
    assert split.window_pages(1000) == 1000


def test_large_states_lower_the_default_count_of_lanes_but_no_other(real, caplog):
    deployment = real("qwen3_5_text")
    budget = memory.StageMemory(deployment, 0, EngineOptions(), GPU)
    lanes = budget.options.max_num_seqs
    assert 40 < lanes < 70 and f"runs {lanes} requests at once and not 256" in caplog.text
    assert budget.count_pages(working=2 * GIB) * PAGE > 100_000
    with pytest.raises(SetupError, match=r"weights 50.* 251 recurrent states .*--max-num-seqs"):
        memory.count_pages(deployment, 0, EngineOptions(max_num_seqs=200), GPU)
    with pytest.raises(SetupError, match="321 recurrent states"):
        memory.count_pages(deployment, 0, EngineOptions(exact_num_seqs=True), GPU)


def test_the_default_pool_holds_a_saved_head_wherever_eight_fixed_slots_would_fit(real):
    deployment, tried = replace(real("mistral"), saved_module_slots=1), 0
    for card in range(16 * GIB, 20 * GIB, 64 * MIB):
        fixed, default = (
            memory.StageMemory(deployment, 0, EngineOptions(max_loras=most), GPU, card)
            for most in (8, None)
        )
        if fixed._spare >= 0:
            tried += default.pool < sum(fixed._slots)
            assert default.pool >= fixed._slots[0]
    assert tried


def test_what_is_measured_comes_out_of_the_cache(real, caplog):
    budget = memory.StageMemory(real("mistral"), 0, EngineOptions(max_model_len=4096), GPU)
    most, per_gib = budget.count_pages(), GIB // (2 * MIB)
    assert budget.count_pages(working=2 * GIB, tower=GIB) == most - 3 * per_gib
    assert budget.count_pages(loaded=15 * GIB) == budget.count_pages(loaded=16 * GIB) + per_gib
    assert most / 2 < budget.count_pages(tower=math.inf) < 0.51 * most
    assert "--max-image-pixels" in caplog.text
    with pytest.raises(SetupError, match=r"working space 61\.50"):
        budget.count_pages(working=60 * GIB)


def test_pipeline_runs_as_many_lanes_as_its_tightest_stage_has(model, monkeypatch):
    base, tokens = model("qwen3_5-text"), prompt(20)
    deployment = deploy(base, stages=2, max_rank=1, saved_module_slots=0)
    state = state_bytes(deployment.spec.blocks(deployment.stage_layers[1]))
    budgets = iter([GIB, MIB + 30 * state])
    monkeypatch.setattr(memory, "_budget", lambda options, device: next(budgets))
    with Pipeline(deployment, max_num_seqs=256, max_loras=1, kv_cache_tokens=256) as pipeline:
        first, last = (worker.stage for worker in pipeline.workers)
        limits, answer = pipeline.engine.scheduler.limits, pipeline.ask(tokens)
    assert limits.max_sequences == last.options.max_num_seqs < first.options.max_num_seqs
    assert limits.snapshots == last.snapshots
    oracle.assert_equals_oracle(oracle.load_oracle(base), tokens, answer.tokens, answer.logprobs)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("idefics3", "mistral3", "gemma3", "gemma4", "gemma4_unified")
        ),
    ],
)
def test_rehearsals_run_the_layers_the_sampler_and_the_tower(model, monkeypatch, name):
    peaks, deployment = [3, 5, 9], deploy(model(name))
    monkeypatch.setattr(rehearsal, "peak_bytes", lambda work, _: (work(), peaks.pop(0))[1])
    stage = Stage(deployment, 0, EngineOptions(64, 4, 16, 1, kv_cache_tokens=64), None, CPU)
    stage.has_graphs = True
    with torch.no_grad():
        assert stage._measure(largest_image(deployment, 1 << 12)) == (3 + 5, 9 - 5)
    assert stage.runner.latest[:4].all()  # each lane has drawn a token


class Peak(TorchDispatchMode):
    """Finds the most bytes that the tensors made under it hold at once."""

    held = most = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not operation._schema.returns[0].alias_info:
            self.add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self.add, -result.nbytes)
        return result

    def add(self, nbytes):
        self.held += nbytes
        self.most = max(self.most, self.held)


@pytest.mark.parametrize("greedy", [0, 1])
@pytest.mark.parametrize("shown", [False, True])
def test_no_mix_of_requests_samples_in_more_memory_than_the_rehearsal(model, greedy, shown):
    lanes, deployment = 256, deploy(model("llama"))
    outputs = Stage(deployment, 0, EngineOptions(64, lanes, kv_cache_tokens=64), None, CPU)._outputs
    ops = outputs._sampler._ops  # the twins take memory that Triton's kernels do not
    ops.penalise, ops.cutoff = lambda *given: None, lambda weights, top_k, top_p: top_p
    ops.draw = lambda weights, bar, uniform: bar[:, 0].long()
    warm = Sampling(temperature=1.0, top_p=0.9, logprobs=1, processed=shown, support=shown)
    samples = [Sample(Sampling() if lane < greedy else warm, 0, None) for lane in range(lanes)]
    step = Step([Chunk(lane, 0, 0, [0], sample=own) for lane, own in enumerate(samples)])
    hidden = torch.zeros(lanes, deployment.spec.hidden)
    with Peak() as rehearsed:
        rehearsal.largest_outputs(outputs, lanes, hidden[0])
    with Peak() as served:
        outputs.finish(step, hidden).wait()
    assert served.most <= rehearsed.most


@pytest.mark.gpu
def test_stage_fills_its_share_of_a_card_and_stays_within_it(model, monkeypatch):
    monkeypatch.setattr(memory, "_CUDA_OVERHEAD", 0)  # so that only what torch sees is judged
    deployment, total = deploy(model("qwen3")), torch.cuda.mem_get_info()[1]
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 448, "kv_cache_tokens": None}
    rope = replace(deployment.spec.rope, max_positions=1 << 19)  # or lanes would bound the cache
    deployment = replace(deployment, spec=replace(deployment.spec, rope=rope))
    before = rehearsal.reserved_bytes(GPU)
    with Pipeline(deployment, "cuda", device_share=2 * GIB / (0.9 * total), **sizes) as pipeline:
        asked = [pipeline.submit(prompt(400, i), temperature=1.0, top_p=0.9) for i in range(4)]
        assert all(pipeline.answer(each).tokens for each in asked)
        used = torch.cuda.memory_reserved() - before
    # A tiny model's workspaces for cuBLAS, one for each stream, are larger than its steps.
    assert 1.7 * GIB < used < 2 * GIB + 192 * MIB
