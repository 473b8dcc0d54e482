"""Products of FP8 weights with FP8 activations. The twins state their equations."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels import layout
from lorafleet.kernels.layout import QuantizedMatrix, Rounded, cdiv, next_power_of_2
from lorafleet.kernels.split_sum import Splits, store_sum
from lorafleet.kernels.tuning import HOPPER_SHARED_BYTES, shared_bytes

_MOST, _LEAST_SCALE = tl.constexpr(layout.FP8_MOST), tl.constexpr(layout.LEAST_SCALE)
MOST_ROWS = 64  # past this, torch's kernel is faster where it takes the scales


class Launch(NamedTuple):
    height: int  # rows of a tile
    wide: int  # outputs of a tile
    step: int  # the most inputs at a time
    warps: int
    stages: int
    programs: int  # the inputs are split among about so many


def launch_for(rows: int) -> Launch:
    if rows > 64:
        return Launch(128, 128, 128, 8, 4, 132)
    return Launch(max(16, next_power_of_2(rows)), 64, 256, 4, 4, 132)


def row_warps(padded: int) -> int:
    """Returns the warps of a program that holds a whole row."""
    return max(4, min(32, padded // 512))


def round_rows(x: Tensor, rounded: Rounded) -> None:
    padded = next_power_of_2(x.shape[1])
    _round_rows[(len(x),)](
        rounded.codes, rounded.scales, x, x.stride(0), x.shape[1], padded,
        num_warps=row_warps(padded),
    )  # fmt: skip


@triton.jit
def _round_rows(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, STRIDE: tl.constexpr, N: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    store_rounded(codes, scales, row, n, tl.load(x + row * STRIDE + n, n < N, 0.0), N)


@triton.jit
def store_rounded(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, n: tl.tensor, values: tl.tensor,
    N: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds a whole row. NaN stays NaN and infinity becomes it, so an overflow still shows."""
    wide = tl.where(n < N, values.to(tl.float32), 0.0)
    scale = tl.maximum(tl.max(tl.abs(wide), 0) / _MOST, _LEAST_SCALE)
    tl.store(scales + row, scale)
    tl.store(codes + row * N + n, (wide / scale).to(tl.float8e4nv), n < N)


def fp8_matmul(
    x: Rounded, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (rows, inputs), outputs, device = x.codes.shape, matrix.outputs, x.codes.device
    weight, by_row = matrix.codes[0].view(torch.float8_e4m3fn), matrix.group >= inputs
    roomy = shared_bytes(device) >= HOPPER_SHARED_BYTES
    fits = by_row and roomy and dtype == torch.bfloat16 and not (inputs % 16 or outputs % 16)
    if fits and rows > MOST_ROWS and weight.is_cuda:
        return torch._scaled_mm(
            x.codes, weight.T, x.scales[:, None], matrix.scales[0], bias, None, dtype, True
        )
    tuned, out = launch_for(rows), x.scales.new_empty((rows, outputs), dtype=dtype)
    step = tuned.step if by_row else min(tuned.step, matrix.run)
    tiles = cdiv(rows, tuned.height), cdiv(outputs, tuned.wide)
    splits = Splits.of(out, matrix, tiles, cdiv(inputs, step), tuned.programs)
    _matmul[(*tiles, splits.number)](
        out, x.codes, x.scales, weight, matrix.scales, bias, splits.partials, matrix.arrivals, rows,
        splits.blocks, outputs, inputs, matrix.group, tuned.height, tuned.wide, step,
        num_warps=tuned.warps, num_stages=tuned.stages if roomy else 2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "blocks"])
def _matmul(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor,
    bias: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, HEIGHT: tl.constexpr,
    WIDE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Computes a tile's transpose, since Hopper's FP8 product wants 64 rows on its left.

    That product sums in about 14 bits, so each step's result is added on in float32.
    """
    m = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[None, :]
    n = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[:, None]
    total, start = tl.zeros((WIDE, HEIGHT), tl.float32), tl.program_id(2) * blocks
    for block in range(start, tl.minimum(start + blocks, tl.cdiv(K, STEP))):
        k = block * STEP + tl.arange(0, STEP)
        weights = tl.load(weight + n * K + k[None, :], (n < N) & (k < K)[None, :], 0.0)
        inputs = tl.load(x + m * K + k[:, None], (m < rows) & (k < K)[:, None], 0.0)
        if GROUP < K:
            total += tl.dot(weights, inputs) * tl.load(
                scales + block * STEP // GROUP * N + n, n < N, 0.0
            )
        else:
            total = tl.dot(weights, inputs, total, max_num_imprecise_acc=STEP)
    if GROUP >= K:
        total *= tl.load(scales + n, n < N, 0.0)
    total *= tl.load(x_scales + m, m < rows, 0.0)
    if bias is not None:
        total += tl.load(bias + n, (n < N) & (tl.program_id(2) + 0 * n == 0), 0.0)
    store_sum(
        out, partials, arrivals, total, m.to(tl.int64) * N + n, (m < rows) & (n < N), rows * N
    )
