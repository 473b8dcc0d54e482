"""Sampling in Triton, without sorting or scanning a vocabulary. twins.py states each equation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.layout import cdiv


def penalise(logits: Tensor, seen: Tensor, places: Tensor, penalties: Tensor) -> None:
    width = logits.shape[1]
    _penalise[(len(places), cdiv(width, 4096))](
        logits, seen, places, penalties, width, logits.stride(0), seen.stride(0), places.shape[1],
        4096, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["width", "stride", "seen_stride", "columns"])
def _penalise(
    logits: tl.tensor, seen: tl.tensor, places: tl.tensor, penalties: tl.tensor, width: tl.tensor,
    stride: tl.tensor, seen_stride: tl.tensor, columns: tl.tensor, STEP: tl.constexpr,
) -> None:  # fmt: skip
    place, own = places + tl.program_id(0) * columns, penalties + tl.program_id(0) * 3
    n = tl.program_id(1) * STEP + tl.arange(0, STEP)
    count = tl.load(seen + tl.load(place + 1) * seen_stride + n, n < width, 0)
    for column in range(2, columns):
        count += 2 * (n == tl.load(place + column)).to(tl.int32)
    # Few tokens have been seen, and the logits of the others are neither read nor written.
    row, changes = logits + tl.load(place) * stride + n, (n < width) & (count > 0)
    x, repetition = tl.load(row, changes, 0.0), tl.load(own)
    x = tl.where(x > 0, x / repetition, x * repetition) - tl.load(own + 1) * (count // 2)
    tl.store(row, x - tl.where(count > 1, tl.load(own + 2), 0.0), changes)


def weigh(logits: Tensor, temperature: Tensor) -> Tensor:
    out, temperature = logits.new_empty(logits.shape), temperature.contiguous()
    _weigh[(len(out),)](out, logits.contiguous(), temperature, logits.shape[1], 8192, num_warps=16)
    return out


# An adapter may have a vocabulary of its own, and a column of settings may start anywhere.
@triton.jit(do_not_specialize=["width", "temperatures"])
def _weigh(
    out: tl.tensor, logits: tl.tensor, temperatures: tl.tensor, width: tl.tensor, STEP: tl.constexpr
) -> None:
    row, n = tl.program_id(0).to(tl.int64) * width, tl.arange(0, STEP)
    maxima = tl.full((STEP,), float("-inf"), tl.float32)
    for start in range(0, width, STEP):
        x = tl.load(logits + row + start + n, start + n < width, float("-inf"))
        maxima = tl.maximum(maxima, x)
    highest, temperature = tl.max(maxima, 0), tl.load(temperatures + tl.program_id(0))
    for start in range(0, width, STEP):
        x = tl.load(logits + row + start + n, start + n < width, float("-inf"))
        tl.store(out + row + start + n, tl.exp((x - highest) / temperature), start + n < width)


def cutoff(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    out = weights.new_empty((len(weights), 1))
    top_k, top_p = top_k.contiguous(), top_p.contiguous()
    _cutoff[(len(out),)](out, weights, top_k, top_p, weights.shape[1], 4096, num_warps=16)
    return out


@triton.jit
def _heaviest(
    row: tl.tensor, width: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Folds a row into STEP columns, and returns the three heaviest weights of each.

    With them come the heaviest weight that is left over, and the sum of the whole row.
    """
    first = tl.full((1, STEP), -1.0, tl.float32)
    second, third, fourth, sums = first, first, first, tl.zeros((1, STEP), tl.float32)
    for start in range(0, width, STEP):
        n = start + tl.arange(0, STEP)[None, :]
        rest = tl.load(row + n, n < width, -1.0)
        sums += tl.maximum(rest, 0.0)
        first, rest = tl.maximum(first, rest), tl.minimum(first, rest)
        second, rest = tl.maximum(second, rest), tl.minimum(second, rest)
        third, rest = tl.maximum(third, rest), tl.minimum(third, rest)
        fourth = tl.maximum(fourth, rest)
    return (first, second, third), tl.max(fourth), tl.sum(sums)


@triton.jit
def _totals(
    row: tl.tensor, few: tl.tuple, width: tl.tensor, bars: tl.tensor, COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns, for each of 8 bars, the number or the sum of the weights that reach it.

    The weights are the `few` if those are given, and otherwise the row's.
    """
    totals = tl.zeros((8, STEP), tl.float32)
    if few is None:
        for start in range(0, width, STEP):
            n = start + tl.arange(0, STEP)[None, :]
            weights = tl.load(row + n, n < width, -1.0)
            totals += tl.where(weights >= bars[:, None], 1.0 if COUNT else weights, 0.0)
    else:
        for i in tl.static_range(len(few)):
            totals += tl.where(few[i] >= bars[:, None], 1.0 if COUNT else few[i], 0.0)
    return tl.sum(totals, 1)


@triton.jit
def _highest_bar(
    row: tl.tensor, few: tl.tuple, width: tl.tensor, goal: tl.tensor, COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the highest bar at which the number or sum of the weights still reaches `goal`.

    Floats from 0 to 1 are ordered as their 30 low bits are, so it is found 3 bits at a time.
    """
    bits = tl.zeros((8,), tl.int32)
    for digit in range(10):
        tried = bits + (tl.arange(0, 8) << (27 - 3 * digit))
        totals = _totals(row, few, width, tried.to(tl.float32, bitcast=True), COUNT, STEP)
        bits = tl.maximum(bits, tl.max(tl.where(totals >= goal, tried, 0), 0))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bars(
    row: tl.tensor, few: tl.tuple, width: tl.tensor, k: tl.tensor, p: tl.tensor, mass: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the first bar that is applied, and the last. `mass` is the row's sum."""
    first = tl.zeros((8,), tl.float32)
    if k < width:
        first = _highest_bar(row, few, width, k, True, STEP)
        mass = tl.max(_totals(row, few, width, first, False, STEP), 0)
    last = first
    if p < 1:
        goal = tl.maximum(p * mass, 1e-30)
        last = tl.maximum(first, _highest_bar(row, few, width, goal, False, STEP))
    return tl.max(first if k < width else last, 0), tl.max(last, 0)


@triton.jit(do_not_specialize=["width", "top_k", "top_p"])
def _cutoff(
    out: tl.tensor, weights: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, width: tl.tensor,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Searches a row's heaviest weights, and the whole row only if one that counts was left out."""
    i, bar = tl.program_id(0), 0.0
    row, k, p = weights + i.to(tl.int64) * width, tl.load(top_k + i), tl.load(top_p + i)
    if (k < width) | (p < 1):
        few, left_over, mass = _heaviest(row, width, STEP)
        lowest, bar = _bars(row, few, width, k, p, mass, STEP)
        if (left_over >= lowest) & (left_over > 0):
            lowest, bar = _bars(row, None, width, k, p, mass, STEP)
    tl.store(out + i, bar)


def draw(weights: Tensor, bar: Tensor, uniform: Tensor) -> Tensor:
    out = weights.new_empty(len(weights), dtype=torch.long)
    bar, uniform = bar.contiguous(), uniform.contiguous()
    _draw[(len(out),)](out, weights, bar, uniform, weights.shape[1], 8192, num_warps=16)
    return out


@triton.jit
def _kept(row: tl.tensor, n: tl.tensor, width: tl.tensor, bar: tl.tensor) -> tl.tensor:
    weights = tl.load(row + n, n < width, 0.0)
    return tl.where(weights >= bar, weights, 0.0)


@triton.jit(do_not_specialize=["width", "bars", "uniform"])
def _draw(
    out: tl.tensor, weights: tl.tensor, bars: tl.tensor, uniform: tl.tensor, width: tl.tensor,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Draws one row's token in two passes: first its block of the vocabulary, then its place.

    Each is the last that has any weight and starts at or before the goal.
    """
    i, n = tl.program_id(0), tl.arange(0, STEP)
    row, bar = weights + i.to(tl.int64) * width, tl.load(bars + i)
    totals = tl.zeros((STEP,), tl.float32)
    for start in range(0, width, STEP):
        totals += _kept(row, start + n, width, bar)
    goal = tl.load(uniform + i) * tl.sum(totals, 0)
    block, before, passed = 0, 0.0, 0.0
    for start in range(0, width, STEP):
        mass = tl.sum(_kept(row, start + n, width, bar), 0)
        reached = (mass > 0) & (passed <= goal)
        block, before = tl.where(reached, start, block), tl.where(reached, passed, before)
        passed += mass
    kept = _kept(row, block + n, width, bar)
    first = tl.min(tl.where(kept > 0, n, STEP), 0) % STEP  # 0 in a row of NaN
    reached_here = (kept > 0) & (before + (tl.cumsum(kept, 0) - kept) <= goal)
    tl.store(out + i, block + tl.max(tl.where(reached_here, n, first), 0))
