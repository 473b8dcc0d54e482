"""Triton kernels that apply adapters. twins.py states each one's equation.

The grid runs over a step's work list, not over slots, and loops run to an adapter's true rank.
No kernel is specialised on the number of tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.columns import COLUMNS, GAIN, INDEX, RANK, ROWS, SHIFT, WEIGHT, A, B, present
from lorafleet.kernels.layout import Pool, Rows

TILE = 16  # rows in a work item, and ranks in a product; larger dots would use wgmma
_TILE = tl.constexpr(TILE)


@dataclass(frozen=True)
class Tuning:
    """benchmarks/tune_lora.py tries others."""

    splits: int
    step: int = 256
    shrink_warps: int = 4
    shrink_stages: int = 3
    wide: int = 256
    expand_warps: int = 4
    expand_stages: int = 1


def tuning(tokens: int, items: int, has_experts: bool = False) -> Tuning:
    """The more work items there are, the less splitting it takes to fill the card."""
    if has_experts:  # the values below were found on a dense shape, and gained nothing here
        return Tuning(8 if tokens <= 512 else 2, step=128, expand_stages=3)
    if tokens > 512:
        return Tuning(2, step=512, shrink_warps=2, wide=512, expand_stages=3)
    return Tuning(8 if items <= 3 else 4 if items <= 16 else 2)


def lora_buffers(x: Tensor, rows: Rows, pool: Pool, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    # Few rows leave the card idle unless the inputs are split. Expand sums the splits, so there
    # is nothing to zero, no atomic, and the same result every time.
    tuned = tuning(len(x), len(rows.lora_work), pool.has_experts)
    splits = min(tuned.splits, triton.cdiv(x.shape[1], tuned.step))
    ranks = triton.cdiv(pool.max_rank, TILE) * TILE
    partials = x.new_empty((len(x), len(widths), splits, ranks), dtype=torch.float32)
    return partials, x.new_empty((len(x), sum(widths)))


def shrink(x: Tensor, partials: Tensor, rows: Rows, pool: Pool, site: int) -> None:
    _, sites, splits, ranks = partials.shape
    tuned = tuning(len(x), len(rows.lora_work), pool.has_experts)
    step = tuned.step * 2 // x.itemsize
    span = triton.cdiv(x.shape[1], splits * step) * step
    _shrink[(len(rows.lora_work), sites, splits)](
        x, partials, pool.values, pool.table[:, site], pool.table.stride(0), rows.lora_work,
        x.shape[1], sites, splits, ranks, span, step,
        num_warps=tuned.shrink_warps, num_stages=tuned.shrink_stages,
    )  # fmt: skip


@triton.jit
def _shrink(
    x: tl.tensor, partials: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor,
    work: tl.tensor, K: tl.constexpr, SITES: tl.constexpr, SPLITS: tl.constexpr,
    RANKS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    item, site, split = work + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = tl.load(item) + tl.arange(0, _TILE)[:, None]
    live = tl.arange(0, _TILE)[:, None] < tl.load(item + 1)
    entry = table + tl.load(item + 2) * stride + site * COLUMNS
    rank = tl.load(entry + RANK).to(tl.int32)
    a = values + tl.multiple_of(tl.load(entry + A), 16)
    for first in range(0, rank, _TILE):
        r = first + tl.arange(0, _TILE)
        total = tl.zeros((_TILE, _TILE), tl.float32)
        for start in range(0, SPAN, STEP):
            k = split * SPAN + start + tl.arange(0, STEP)[None, :]
            xs = tl.load(x + row * K + k, live & (k < K), 0.0)
            factors = tl.load(a + r[:, None] * K + k, (r[:, None] < rank) & (k < K), 0.0)
            total = tl.dot(xs, tl.trans(factors), total, input_precision="ieee")
        tl.store(
            partials + ((row * SITES + site) * SPLITS + split) * RANKS + r[None, :], total, live
        )


def expand(
    partials: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
) -> None:
    _, sites, splits, ranks = partials.shape
    tuned = tuning(len(delta), len(rows.lora_work), pool.has_experts)
    _expand[(len(rows.lora_work), sum(triton.cdiv(width, tuned.wide) for width in widths))](
        partials, delta, pool.values, pool.table[:, site], pool.table.stride(0), rows.lora_work,
        sites, splits, ranks, *(*widths, 0, 0)[:3], tuned.wide,
        num_warps=tuned.expand_warps, num_stages=tuned.expand_stages,
    )  # fmt: skip


@triton.jit
def _columns(
    block: tl.tensor, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of up to three sites side by side: the block's site, its width, its start, the columns."""
    BLOCKS0: tl.constexpr = (N0 + WIDE - 1) // WIDE
    BLOCKS1: tl.constexpr = (N1 + WIDE - 1) // WIDE
    second, third = (block >= BLOCKS0).to(tl.int32), (block >= BLOCKS0 + BLOCKS1).to(tl.int32)
    width = N0 + second * (N1 - N0) + third * (N2 - N1)
    n = (block - second * BLOCKS0 - third * BLOCKS1) * WIDE + tl.arange(0, WIDE)
    return second + third, width, second * N0 + third * N1, n


@triton.jit
def _expand(
    partials: tl.tensor, delta: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor,
    work: tl.tensor, SITES: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    item = work + 3 * tl.program_id(0)
    count = tl.load(item + 1)
    if count == 0:
        return
    site, width, start, n = _columns(tl.program_id(1), N0, N1, N2, WIDE)
    row = tl.load(item) + tl.arange(0, _TILE)[:, None]
    live = tl.arange(0, _TILE)[:, None] < count
    entry = table + tl.load(item + 2) * stride + site * COLUMNS
    rank = tl.load(entry + RANK).to(tl.int32)
    b = values + tl.multiple_of(tl.load(entry + B), 16)
    inside = n[None, :] < width
    total = tl.zeros((_TILE, WIDE), tl.float32)
    for first in range(0, rank, _TILE):
        r = first + tl.arange(0, _TILE)
        factors = tl.load(b + r[:, None] * width + n[None, :], (r[:, None] < rank) & inside, 0.0)
        low = tl.zeros((_TILE, _TILE), tl.float32)
        for split in tl.static_range(SPLITS):
            place = ((row * SITES + site) * SPLITS + split) * RANKS + r[None, :]
            low += tl.load(partials + place, live, 0.0)
        total = tl.dot(low.to(factors.dtype), factors, total, input_precision="ieee")
    place = row.to(tl.int64) * (N0 + N1 + N2) + start + n[None, :]
    tl.store(delta + place, total, live & inside)


def rescale(
    y: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
) -> None:
    _rescale[(len(y), sum(triton.cdiv(width, 1024) for width in widths))](
        y, delta, pool.floats, pool.table[:, site], pool.table.stride(0), rows.slots,
        *(*widths, 0, 0)[:3], 1024,
    )  # fmt: skip


@triton.jit
def _rescale(
    y: tl.tensor, delta: tl.tensor, floats: tl.tensor, table: tl.tensor, stride: tl.tensor,
    slots: tl.tensor, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    site, width, start, n = _columns(tl.program_id(1), N0, N1, N2, WIDE)
    entry = table + tl.load(slots + row) * stride + site * COLUMNS
    gain, shift, inside = tl.load(entry + GAIN), tl.load(entry + SHIFT), n < width
    place = row.to(tl.int64) * (N0 + N1 + N2) + start + n
    total = tl.load(y + place, inside).to(tl.float32) + tl.load(delta + place, inside)
    total *= tl.load(floats + gain + n, inside & present(gain, n), 1.0)
    total += tl.load(floats + shift + n, inside & present(shift, n), 0.0)
    tl.store(y + place, total, inside)


def embed(weight: Tensor, latest: Tensor, rows: Rows, pool: Pool, site: int) -> Tensor:
    hidden = weight.shape[1]
    out = weight.new_empty((len(rows.tokens), hidden))
    _embed[(len(out), triton.cdiv(hidden, 512))](
        out, weight, latest, rows.tokens, rows.lanes, rows.slots,
        pool.values, pool.floats, pool.ints, pool.table[:, site], pool.table.stride(0), hidden, 512,
    )  # fmt: skip
    return out


@triton.jit
def _embed(
    out: tl.tensor, weight: tl.tensor, latest: tl.tensor, tokens: tl.tensor, lanes: tl.tensor,
    slots: tl.tensor, values: tl.tensor, floats: tl.tensor, ints: tl.tensor, table: tl.tensor,
    stride: tl.tensor, H: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0), tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    token = tl.load(tokens + row)
    token = tl.where(token < 0, tl.load(latest + tl.load(lanes + row)), token).to(tl.int64)
    entry = table + tl.load(slots + row) * stride
    saved, lookup, gain = tl.load(entry + WEIGHT), tl.load(entry + INDEX), tl.load(entry + GAIN)
    index = tl.load(ints + lookup + token, lookup >= 0, -1).to(tl.int64)
    own = present(index, n) | present(saved, n)
    start = tl.where(index >= 0, tl.load(entry + ROWS) + index * H, saved + token * H)
    replaced = tl.load(values + start + n, (n < H) & own, 0.0)
    base = tl.load(weight + token * H + n, (n < H) & ~own, 0.0)
    total = tl.where(own, replaced, base).to(tl.float32)
    rank = tl.load(entry + RANK).to(tl.int32)
    a, b = values + tl.load(entry + A) + token * rank, values + tl.load(entry + B) + n
    for r in range(rank):
        total += tl.load(a + r).to(tl.float32) * tl.load(b + r * H, n < H, 0.0).to(tl.float32)
    total *= tl.load(floats + gain + n, (n < H) & present(gain, n), 1.0)
    tl.store(out + row.to(tl.int64) * H + n, total, n < H)
