"""No site is listed but dead: an adapter on each kind alone changes the output, as PEFT does."""

import pytest
import torch

from support import oracle, vision
from support.models import EXPERT_MODELS, MORE_MODELS, deploy, prompt, save_model
from support.pipeline import SHARDED, Pipeline
from support.site_kinds import save_on, site_kinds
from support.vision import IMAGE, MORE_VISION_MODELS, VISION_MODELS

PICTURES = [vision.picture(1), vision.picture(2, 24, 40)]
MORE = [*MORE_MODELS, *MORE_VISION_MODELS, *vision.GEMMA_VISION_MODELS]


class Walk:
    """One adapter for each kind of site, and the base, each asked with text and with pictures."""

    def __init__(self, base, folder, length=30, texts=1):
        self.base, kinds = base, site_kinds(base)
        self.folders = {
            kind: save_on(base, sites, folder / str(i))
            for i, (kind, sites) in enumerate(kinds.items())
        }
        self.asks = [(prompt(length, seed), None, {}) for seed in range(texts)]
        if deploy(base).spec.vision:
            shown = vision.place(
                deploy(base), [*prompt(5), IMAGE, 9, IMAGE, *prompt(length, 1)], PICTURES
            )
            self.asks.insert(0, (shown.tokens, shown, vision.picture_inputs(base, PICTURES)))
        self.oracles = {
            kind: oracle.load_oracle(base, f) for kind, f in (self.folders | {"base": None}).items()
        }
        for kind in kinds:
            oracle.assert_has_effect(
                self.oracles[kind], self.oracles["base"], self.asks[0][0], **self.asks[0][2]
            )

    def answers(self, stages, dtype="float32", device="cpu", max_tokens=4, shards=1):
        deployment = deploy(self.base, dtype, stages=stages)
        step = vision.small_step(deployment, 48)
        sizes = {"max_loras": 6, "max_num_seqs": 8, "max_num_batched_tokens": step}
        with Pipeline(deployment, device, tensor_parallel_size=shards, **sizes) as pipeline:
            refs = {kind: pipeline.add(folder) for kind, folder in self.folders.items()} | {
                "base": None
            }
            asked = [
                (
                    kind,
                    tokens,
                    inputs,
                    pipeline.submit(tokens, ref, shown=shown, max_tokens=max_tokens),
                )
                for kind, ref in refs.items()
                for tokens, shown, inputs in self.asks
            ]
            return [(*ask, pipeline.answer(request)) for *ask, request in asked]

    def assert_exact(self, stages, device="cpu", shards=1):
        for kind, tokens, inputs, answer in self.answers(stages, device=device, shards=shards):
            try:
                oracle.assert_equals_oracle(
                    self.oracles[kind], tokens, answer.tokens, answer.logprobs, **inputs
                )
            except AssertionError as error:
                error.add_note(f"on {kind}")
                raise

    def bfloat16_errors(self, stages, device):
        """By kind: our errors and PEFT's in bfloat16, against PEFT in float32."""
        errors, folders = {}, self.folders | {"base": None}
        in_bfloat16 = {
            k: oracle.load_oracle(self.base, f, torch.bfloat16) for k, f in folders.items()
        }
        for kind, tokens, inputs, answer in self.answers(stages, "bfloat16", device, 32):
            rounded = in_bfloat16[kind].to(device)
            exact, theirs = (
                oracle.scores(m, tokens + answer.tokens, **inputs)
                for m in (self.oracles[kind], rounded)
            )
            errors.setdefault(kind, []).append(
                (torch.stack([torch.tensor(answer.logprobs), theirs]) - exact).abs()
            )
        return {kind: torch.cat(each, 1) for kind, each in errors.items()}


QUICK = {"qwen2", "qwen3-moe", "granite", "deepseek-v3", "qwen3_vl"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.long)
        for name in ("llama", "mistral", "qwen2", "qwen3", *EXPERT_MODELS, *VISION_MODELS, *MORE)
    ],
)
def test_each_kind_of_site_in_prefill_and_decode(model, tmp_path, name):
    walk = Walk(model(name), tmp_path)
    for stages in (1, 2):
        walk.assert_exact(stages)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["llama", "mistral", "qwen2", "qwen3", *EXPERT_MODELS, *VISION_MODELS, *MORE]
)
def test_each_kind_of_site_in_shards(model, tmp_path, name):
    walk = Walk(model(name), tmp_path)
    for shards, stages in SHARDED:
        walk.assert_exact(stages, shards=shards)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EXPERT_MODELS, *VISION_MODELS, *MORE])
def test_each_kind_of_site_in_cuda_graphs_in_float32(model, tmp_path, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    Walk(model(name), tmp_path).assert_exact(1, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EXPERT_MODELS, *VISION_MODELS, *MORE])
def test_each_kind_of_site_in_cuda_graphs_in_bfloat16(model, tmp_path, name):
    """By medians for each kind, since rounding now and then chooses another expert."""
    walk = Walk(model(name), tmp_path, 60, texts=6)
    for stages in (1, 2):
        errors = walk.bfloat16_errors(stages, "cuda")
        medians = {
            kind: (both[0].median() / both[1].median()).item() for kind, both in errors.items()
        }
        ours, theirs = torch.cat([*errors.values()], 1).mean(1)
        worst = max(medians, key=medians.get)
        print(f"{name}, {stages} stages, {len(errors)} kinds: mean {ours / theirs:.2f}", end=", ")
        print(f"worst median {medians[worst]:.2f} on {worst}")
        assert ours <= 2 * theirs
        assert max(medians.values()) <= 2, medians


REAL_SIZES = {
    "qwen3_5-text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gemma3-text": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma4-text": {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
    "gemma4-moe-text": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8},
    "gpt-oss": {"head_dim": 64, "num_attention_heads": 16, "swiglu_limit": 7.0},
    "nemotron-h": {"head_dim": 128, "mamba_head_dim": 64, "ssm_state_size": 128},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_SIZES)
def test_heads_of_the_real_sizes_in_bfloat16(tmp_path, name):
    """Over several texts, since another expert early in one text moves all of it."""
    base = save_model(name, tmp_path / "base", hidden_size=256, **REAL_SIZES[name])
    errors = Walk(base, tmp_path, 300, texts=4).bfloat16_errors(1, "cuda")
    ours, theirs = torch.cat([*errors.values()], 1).mean(1)
    means = {kind: (both[0].mean() / both[1].mean()).item() for kind, both in errors.items()}
    print(f"{name}, real sizes: mean {ours / theirs:.2f}, worst kind {max(means.values()):.2f}")
    assert max(means.values()) <= 2, means
