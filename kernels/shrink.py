"""LoRA's first product in Triton. twins.py states its equation.

The grid runs over a step's work list, not over slots, and only an adapter's true rank is read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels import layout, tuning
from lorafleet.kernels.columns import COLUMNS, RANK, A
from lorafleet.kernels.layout import Pool, Rows, cdiv, next_power_of_2

_RANKS = tl.constexpr(tuning.RANKS)
_WARPS = tl.constexpr(4)


def lora_partials(x: Tensor, rows: Rows, pool: Pool, sites: int) -> Tensor:
    # Expand sums the splits, so there is nothing to zero, no atomic, and the same result each time.
    tuned = tuning.tuning(len(x), len(rows.lora_work), rows.dequantizing)
    splits = min(tuned.splits, cdiv(x.shape[1], tuned.step))
    ranks = max(tuning.RANKS, next_power_of_2(pool.max_rank))
    return x.new_empty((len(x), sites, splits, ranks), dtype=torch.float32)


def shrink(x: Tensor, partials: Tensor, rows: Rows, pool: Pool, site: int) -> None:
    (_, sites, splits, ranks), items, height = partials.shape, len(rows.lora_work), rows.lora_height
    tuned = tuning.tuning(len(x), items, rows.dequantizing)
    longest = min(tuned.step, next_power_of_2(x.shape[1]))

    def step(factors: int) -> int:
        return tuning.fitted_step(longest, height + factors, x.itemsize, x.device)

    shared = (
        x, partials, pool.values, pool.table[:, site], pool.table.stride(0), rows.lora_work,
        x.shape[1], sites, splits, ranks, height,
    )  # fmt: skip
    if len(x) > layout.FEW_TOKENS:
        width = next_power_of_2(sites) * tuning.RANKS
        _all_sites[(splits, items)](*shared, width, step(width), num_stages=tuned.shrink_stages)
    else:
        sizes = range((ranks // tuning.RANKS).bit_length())
        steps = tuple(step(tuning.RANKS << size) for size in sizes)
        _one_site[(sites * splits, items)](
            *shared, steps, num_warps=_WARPS.value, num_stages=tuned.shrink_stages
        )


@triton.jit
def _one_site(
    x: tl.tensor, partials: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor,
    work: tl.tensor, K: tl.constexpr, SITES: tl.constexpr, SPLITS: tl.constexpr,
    RANKS: tl.constexpr, HEIGHT: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Shrinks few tokens. Their time goes into reading A, so all its ranks are read at once."""
    item, site = work + 3 * tl.program_id(1), tl.program_id(0) // SPLITS
    first, count, slot = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if count == 0:
        return
    entry = table + slot * stride + site * COLUMNS
    rank = tl.load(entry + RANK).to(tl.int32)
    a = values + tl.multiple_of(tl.load(entry + A), 16)
    m = tl.arange(0, HEIGHT)[:, None]
    out = partials + ((first + m) * SITES * SPLITS + tl.program_id(0)) * RANKS
    for size in tl.static_range(len(STEPS)):  # the least of 16, 32, 64 … that holds the rank
        if (rank <= _RANKS << size) & (rank > (_RANKS << size >> 1 if size else 0)):
            _product(
                out, x + (first + m) * K, m < count, a, rank, K, SPLITS, _RANKS << size, STEPS[size]
            )


@triton.jit
def _product(
    out: tl.tensor, x: tl.tensor, live: tl.tensor, a: tl.tensor, rank: tl.tensor, K: tl.constexpr,
    SPLITS: tl.constexpr, R: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Stores x · Aᵀ. The result is too small to divide among warps, so they divide the inputs."""
    PARTS: tl.constexpr = min(_WARPS, STEP // 16)
    part = tl.arange(0, PARTS)[:, None, None] * (STEP // PARTS)
    r = tl.arange(0, R)[None, :, None]
    total = tl.zeros((PARTS, live.shape[0], R), tl.float32)
    for start in range(tl.program_id(0) % SPLITS * STEP, K, SPLITS * STEP):
        k = tl.multiple_of(start, STEP) + part + tl.arange(0, STEP // PARTS)[None, None, :]
        xs = tl.load(x[None, :, :] + k, live[None, :, :] & (k < K), 0.0)
        factors = tl.load(a + r * K + k, (r < rank) & (k < K), 0.0)
        total = tl.dot(xs, tl.permute(factors, (0, 2, 1)), total, input_precision="ieee")
    tl.store(out + tl.arange(0, R)[None, :], tl.sum(total, 0), live)


@triton.jit
def _all_sites(
    x: tl.tensor, partials: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor,
    work: tl.tensor, K: tl.constexpr, SITES: tl.constexpr, SPLITS: tl.constexpr,
    RANKS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Shrinks many tokens. Their time goes into reading x, so one read serves all its sites."""
    item, split, j = work + 3 * tl.program_id(1), tl.program_id(0), tl.arange(0, WIDTH)
    row = tl.load(item) + tl.arange(0, HEIGHT)[:, None]
    live = tl.arange(0, HEIGHT)[:, None] < tl.load(item + 1)
    site = j // _RANKS
    entry = table + tl.load(item + 2) * stride + site * COLUMNS
    rank = tl.load(entry + RANK, site < SITES, 0).to(tl.int32)
    a = tl.multiple_of(tl.load(entry + A, site < SITES, 0), 16)
    for first in range(0, tl.max(rank, 0), _RANKS):
        r = first + j % _RANKS
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(split * STEP, K, SPLITS * STEP):
            k = tl.multiple_of(start, STEP) + tl.arange(0, STEP)[None, :]
            xs = tl.load(x + row * K + k, live & (k < K), 0.0)
            factors = tl.load(values + (a + r * K)[:, None] + k, (r < rank)[:, None] & (k < K), 0.0)
            total = tl.dot(xs, tl.trans(factors), total, input_precision="ieee")
        place = row * SITES * SPLITS * RANKS + ((site * SPLITS + split) * RANKS + r)[None, :]
        tl.store(partials + place, total, live & (site < SITES)[None, :])
