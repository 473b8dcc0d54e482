"""The kernels for quantised weights, FP8 activations and an FP8 cache equal their twins."""

import pytest
import torch

from lorafleet.kernels import quantized, quantized_twins
from lorafleet.kernels.layout import PAGE, Norm, Rounded, Routing
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.quantization.rounding import to_nearest
from support.kernels import (
    CHUNKS,
    DEVICE,
    GPU,
    LONG_IF_INTERPRETED,
    PADDED,
    TOKENS,
    assert_same,
    both,
    make_pool,
    random,
)

TRITON, TWINS = Ops(triton=True), Ops(triton=False)
FP8 = torch.float8_e4m3fn
FORMS = [
    ("int4", 128),
    ("int4", 0),
    ("nf4", 64),
    ("e2m1", 16),
    ("e2m1", 32),
    ("fp8", 0),
    ("fp8", 128),
]
HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture(params=[pytest.param(torch.float32, marks=LONG_IF_INTERPRETED), *HALVES])
def dtype(request):
    torch.manual_seed(0)
    return request.param


def matrix_of(code, group, dtype, *shape, shuffled=False):
    """Rows and groups differ in size, so that a wrong scale shows."""
    weight = random(*shape, dtype=torch.float32) * shape[-1] ** -0.5
    weight *= torch.rand(*shape[:-1], 1, device=DEVICE) + 0.5
    q, order = to_nearest(weight, code, group), None
    scales = q.scales * (torch.rand_like(q.scales) + 0.5)
    zeros = None if q.zeros is None else torch.randint_like(q.zeros, 5, 12)
    if shuffled:
        order = torch.rand(*shape[:-2], shape[-1], device=DEVICE).argsort(-1)
    return quantized_twins.arrange(code, q.codes, scales, zeros, q.group, order, dtype)


def room(rows, width):
    return Rounded(
        torch.zeros(rows, width, device=DEVICE).to(FP8), torch.zeros(rows, device=DEVICE)
    )


@pytest.mark.parametrize(("code", "group"), FORMS)
def test_every_code_is_decoded(dtype, code, group):
    count = 256 if code == "fp8" else 16
    codes = torch.randint(count, (70, 416), dtype=torch.uint8, device=DEVICE)
    codes[codes & 127 == 127] = 0  # FP8's NaN
    group = group or 416
    scales = (torch.rand(70, -(-416 // group), device=DEVICE) + 0.5) / (
        1 << 14 if code == "fp8" else 8
    )
    zeros = torch.randint_like(scales, 16).byte() if code == "int4" else None
    matrix = quantized_twins.arrange(code, codes, scales, zeros, group, None, dtype)
    expected = quantized_twins.decode(code, codes, scales, zeros, group, None)
    for ops in (TRITON, TWINS):
        found = ops.dequantize(matrix, dtype)[0].float()
        torch.testing.assert_close(found, expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize(("code", "group"), FORMS)
def test_product_whether_split_or_tiled_or_dequantised_first(dtype, code, group, monkeypatch):
    monkeypatch.setattr(quantized, "MOST_ROWS", 40)
    matrix = matrix_of(code, group, dtype, 136, 608 if group != 16 else 80, shuffled=group == 128)
    for rows in (3, 3, 37, 41):  # twice, since the counters must come back to zero
        x, bias = random(rows, matrix.inputs, dtype=dtype), random(136, dtype=dtype)
        assert_same(*(ops.quantized_matmul(x, matrix, bias) for ops in (TRITON, TWINS)))


@pytest.mark.parametrize(("code", "group"), [("int4", 32), ("e2m1", 32), ("fp8", 0)])
def test_experts(dtype, code, group):
    matrix = matrix_of(code, group, dtype, 5, 72, 96, shuffled=code == "int4")
    x, bias, logits = (
        random(*shape, dtype=dtype) for shape in ((PADDED, 96), (5, 72), (PADDED, 5))
    )

    def compute(ops, rows):
        routes = TWINS.route(logits, None, Routing(2, True, 1.0, 1, 1, None), rows)
        return ops.quantized_matmul(x, matrix, bias, routes).view(PADDED, -1)

    assert_same(*both(compute))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("rows", [1, 20, 150])
def test_fp8_product(dtype, group, rows):
    matrix, rounded = matrix_of("fp8", group, dtype, 144, 608), room(rows, 608)
    TWINS.round_rows(random(rows, 608, dtype=dtype), rounded)
    bias = random(144, dtype=dtype)
    for _ in range(2):
        found, expected = (ops.fp8_matmul(rounded, matrix, bias, dtype) for ops in (TRITON, TWINS))
        torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)


def test_a_row_is_rounded_alike_by_each_kernel_and_whatever_its_neighbours_hold(dtype):
    x, pool = random(PADDED, 600, dtype=dtype), make_pool({}, dtype)
    x[1], x[2, 5], x[3] = 1e4, torch.nan, 0
    norm = Norm(random(600, dtype=dtype), 1e-6)

    def compute(ops, rows):
        normed, gated, alone = room(PADDED, 600), room(PADDED, 300), room(PADDED, 600)
        results = [
            ops.add_norm(x.clone(), None, None, norm, rows, pool, 1.0, None, None, normed),
            ops.silu_mul(x / 100, None, "silu", gated),
            x,
        ]
        ops.round_rows(x, alone)
        for result, rounded in zip(results, (normed, gated, alone), strict=True):
            sound, values = torch.arange(PADDED) != 2, result.float()
            again = rounded.codes.float() * rounded.scales[:, None]
            most = values.abs().amax(1, keepdim=True)
            step = values.abs() / (16 if GPU or ops is TWINS else 1) + most / (1 << 16)
            assert ((again - values).abs() <= step * 1.001)[sound].all()
            torch.testing.assert_close(
                rounded.scales[sound], most[sound, 0] / 448, atol=1e-19, rtol=1e-5
            )
            assert not GPU or again[2].isnan().any()

    both(compute)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_attention_on_an_fp8_cache(dtype, head_dim):
    shape = (2, (10 * len(CHUNKS) + 1) * PAGE, 2, head_dim)
    cache, pool = random(*shape, dtype=torch.float32).to(FP8), make_pool({}, dtype)
    qkv, q = random(PADDED, 8 * head_dim, dtype=dtype), random(PADDED, 4, head_dim, dtype=dtype)
    rotations = torch.rand(PADDED, 2, head_dim // 2, device=DEVICE)
    qkv[0, -1] = 1000 if GPU else 384

    def store(ops, rows):
        ops.rope_store(qkv, None, None, rotations, own := cache.clone(), rows, pool)
        return own[:, PAGE:].float()

    found, expected = both(store, 2, head_dim, dtype)
    assert found.max() == expected.max() > 380
    assert ((found - expected).abs() > 0).float().mean() < (1e-3 if GPU else 1e-2)
    assert_same(*both(lambda ops, rows: ops.attend(q, cache, rows, 0), 2, head_dim, dtype))


def test_latent_attention_on_an_fp8_cache(dtype):
    cache = random((10 * len(CHUNKS) + 1) * PAGE, 80, dtype=torch.float32).to(FP8)
    q, turned = random(PADDED, 4, 64, dtype=dtype), random(PADDED, 4, 16, dtype=dtype)
    kv, rotations = random(PADDED, 80, dtype=dtype), torch.rand(PADDED, 2, 8, device=DEVICE)

    def store(ops, rows):
        ops.latent_store(
            q, kv, kv[:, :64].contiguous(), rotations, own := cache.clone(), rows, True
        )
        return own[PAGE:].float()

    found, expected = both(store, 4, 64, dtype)
    assert (found != expected).float().mean() < (1e-3 if GPU else 1e-2)
    found, expected = both(
        lambda ops, rows: ops.attend_latent(q, turned, cache, rows, 0.1), 4, 64, dtype
    )
    assert_same(found[:TOKENS], expected[:TOKENS])
