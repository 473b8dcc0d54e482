"""The kernels compile for each kind of card, and fit its shared memory. No card is needed."""

import dataclasses

import pytest
import torch

from lorafleet.kernels import attention, hopper_attention, layout
from support.compiling import SHARED_KIB, Case, compiled
from support.kernels import PADDED, assert_same, both, random, written

TENSOR_MEMORY_COLUMNS = 512  # on Blackwell
# Between them they have every kernel, heads of 64 to 512, and groups of up to 16 heads.
CASES = [
    Case("qwen3-8b"),
    Case("qwen3-8b", max_rank=256),
    Case("qwen3-8b", quantize="fp8"),
    Case("qwen3-8b", quantize="nf4"),
    Case("qwen3-8b-w4a16"),
    Case("qwen3-30b-a3b"),
    Case("deepseek-v2-lite", layers=2),
    Case("gemma-4-31b", layers=6),
    Case("google/gemma-4-12B-it", layers=6),
    Case("gpt-oss-20b-mxfp4", layers=2),
    Case("qwen3.5-9b", layers=4),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", layers=6),
    Case("nvidia/Nemotron-H-56B-Base-8K"),
]
FP8_CACHES = [
    dataclasses.replace(case, kv_cache_dtype="fp8")
    for case in (Case("qwen3-8b"), Case("deepseek-v2-lite"), Case("gemma-4-31b", layers=6))
]


def assert_fit(capability, dtype, cases):
    """Returns the names of the kernels."""
    kernels, most = compiled(capability, dtype, cases), SHARED_KIB[capability] << 10
    assert [k for k in kernels if k[2] > most or k[3] > TENSOR_MEMORY_COLUMNS] == []
    print(f"{len(kernels)} kernels; the largest takes {max(k[2] for k in kernels) >> 10} KiB")
    return {name for name, *_ in kernels}


def test_attention_fits_a_t4():
    assert "attention._attend" in assert_fit(75, "float16", [Case("qwen3-8b", only="_attend")])


def test_this_tritons_gluon_compiles_the_attention_for_hopper():
    cases = [Case(model, only="hopper") for model in ("qwen3-8b", "deepseek-v2-lite")]
    names = assert_fit(90, "bfloat16", cases)
    assert names == {"hopper_attention._grouped", "hopper_attention._latent"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, "float16"), *((card, "bfloat16") for card in (80, 86, 89, 90, 100))]
    + [(card, "float32") for card in (75, 86)],  # those with the least room
)
def test_every_kernel_fits(capability, dtype):
    names = assert_fit(capability, dtype, CASES + FP8_CACHES * (capability >= 89))
    files = {"attention", "delta_net", "embedding", "expand", "experts", "fused", "latent"}
    files |= {"mamba", "quantized", "recurrent", "sampling", "shrink"}
    files |= {"hopper_attention"} if capability == 90 else set()
    files |= {"fp8"} if capability >= 89 else set()
    assert {name.partition(".")[0] for name in names} == files


@pytest.fixture
def card(monkeypatch):
    """Has attention take the tiles of the card with a capability."""

    def choose(capability):
        monkeypatch.setattr(attention, "shared_bytes", lambda device: SHARED_KIB[capability] << 10)
        monkeypatch.setattr(hopper_attention, "LAUNCHES", {})
        attention._launch_for.cache_clear()

    yield choose
    attention._launch_for.cache_clear()


def test_an_h100_keeps_the_tiles_that_it_was_measured_with(card):
    card(90)
    found = [attention._launch_for(size, torch.bfloat16) for size in (64, 128, 256, 512)]
    assert found == [(128, 64, 8, 3, 32)] * 2 + [(128, 64, 8, 2, 16), (64, 32, 8, 2, 16)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "dtype", "heads", "head_dim"),
    [
        *((75, torch.float16, *own) for own in ((3, 64), (4, 128), (2, 256), (3, 512), (16, 512))),
        *((86, torch.float32, 8, head_dim) for head_dim in (256, 512)),
    ],
)
def test_small_tiles_equal_the_twins(card, capability, dtype, heads, head_dim):
    card(capability)
    torch.manual_seed(0)
    q, cache = random(PADDED, heads, head_dim, dtype=dtype), written(1, head_dim, dtype)
    assert_same(*both(lambda ops, rows: ops.attend(q, cache, rows, 0), heads, head_dim, dtype))
    if head_dim == 512:
        turned, joined = random(PADDED, heads, 64, dtype=dtype), written(1, 576, dtype)[0, :, 0]

        def latent(ops, rows):
            return ops.attend_latent(q, turned, joined, rows, 576**-0.5)

        assert_same(*both(latent, layout.latent_group(heads), head_dim, dtype))
