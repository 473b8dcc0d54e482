"""Mixtures of experts in Triton. expert_twins.py states each kernel's equation.

A pair is a token with one of its chosen experts. Pairs are sorted by expert on the device, and a
program finds its own tile from the counts, so no launch depends on what was chosen.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.columns import RANK, SPLIT, A, B
from lorafleet.kernels.fused import load_sum
from lorafleet.kernels.layout import Pool, Routes, Routing, Rows, cdiv, next_power_of_2


def route(logits: Tensor, delta: Tensor | None, routing: Routing, rows: Rows) -> Routes:
    (tokens, count), chosen = logits.shape, routing.chosen
    experts = rows.lanes.new_empty((tokens, chosen))
    weights = logits.new_empty((tokens, chosen), dtype=torch.float32)
    _route[(tokens,)](
        experts, weights, logits, delta, routing.bias, routing.gains, rows.lanes,
        len(rows.pages) - 1, routing.scale, count, next_power_of_2(count), chosen,
        next_power_of_2(chosen), routing.groups, routing.groups_chosen, routing.normalise,
        num_warps=1,
    )  # fmt: skip
    order, counts = experts.new_empty(tokens * chosen), experts.new_empty(count)
    _sort[(count,)](order, counts, experts, len(order), 256 if len(order) <= 256 else 1024)
    return Routes(experts, weights, order, counts)


@triton.jit
def _route(
    experts: tl.tensor, weights: tl.tensor, logits: tl.tensor, delta: tl.tensor, bias: tl.tensor,
    gains: tl.tensor, lanes: tl.tensor, spare_lane: tl.tensor, scale: tl.tensor, E: tl.constexpr,
    E_PADDED: tl.constexpr, K: tl.constexpr, K_PADDED: tl.constexpr, GROUPS: tl.constexpr,
    GROUPS_CHOSEN: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    row, e, k = tl.program_id(0), tl.arange(0, E_PADDED), tl.arange(0, K_PADDED)
    x = load_sum(logits, delta, row * E + e, e < E)
    if bias is not None:
        scores = tl.sigmoid(x)
        merit = scores + tl.load(bias + e, e < E, 0.0)
    else:
        scores = tl.where(e < E, tl.exp(x - tl.max(tl.where(e < E, x, float("-inf")), 0)), 0.0)
        scores /= tl.sum(scores, 0)
        merit = scores
    # NaN becomes a low merit, so that every index is in range. The weights still carry it.
    merit = tl.where(e < E, tl.where(merit > -1e30, merit, -1e30), float("-inf"))
    if GROUPS > 1:
        group, standing = e // (E // GROUPS), tl.full((E_PADDED,), float("-inf"), tl.float32)
        for g in range(GROUPS):
            own = tl.where(group == g, merit, float("-inf"))
            best = tl.max(own, 0)
            if bias is not None:
                best += tl.max(tl.where(e == tl.argmax(own, 0), float("-inf"), own), 0)
            standing = tl.where(group == g, best, standing)
        admitted = tl.full((E_PADDED,), float("-inf"), tl.float32)
        for _ in range(GROUPS_CHOSEN):
            winner = group == tl.argmax(standing, 0) // (E // GROUPS)
            admitted = tl.where(winner, merit, admitted)
            standing = tl.where(winner, float("-inf"), standing)
        merit = admitted
    ids, shares = tl.zeros((K_PADDED,), tl.int32), tl.zeros((K_PADDED,), tl.float32)
    for i in tl.static_range(K):
        top = tl.argmax(merit, 0)
        ids = tl.where(k == i, top, ids)
        shares = tl.where(k == i, tl.sum(tl.where(e == top, scores, 0.0), 0), shares)
        merit = tl.where(e == top, float("-inf"), merit)
    if NORMALISE:
        shares /= tl.sum(shares, 0) + 1e-20
    if gains is not None:
        shares *= tl.load(gains + ids)
    padding = tl.load(lanes + row + 0 * k) == spare_lane  # it goes to no expert, and costs nothing
    tl.store(experts + row * K + k, tl.where(padding, E, ids), k < K)
    tl.store(weights + row * K + k, shares * scale, k < K)


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    order: tl.tensor, counts: tl.tensor, experts: tl.tensor, pairs: tl.tensor, STEP: tl.constexpr
) -> None:
    """Lists one expert's pairs in `order`, after those of the experts before it."""
    expert, before = tl.program_id(0), tl.zeros((STEP,), tl.int32)
    for start in range(0, pairs, STEP):
        p = start + tl.arange(0, STEP)
        before += (tl.load(experts + p, p < pairs, 1 << 30) < expert).to(tl.int32)
    first = tl.sum(before, 0)
    end = first
    for start in range(0, pairs, STEP):
        p = start + tl.arange(0, STEP)
        own = tl.load(experts + p, p < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, p, own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, end - first)


def most_tiles(routes: Routes, height: int) -> int:
    """Returns the most tiles that any choice of experts could need, which sizes the grid."""
    experts = min(len(routes.order), len(routes.counts))
    return experts + (len(routes.order) - experts) // height


@triton.jit
def tile_of(
    tile: tl.tensor, order: tl.tensor, counts: tl.tensor, E: tl.constexpr, E_PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns a tile's expert (E or more past the last tile), its pairs, and which exist."""
    e = tl.arange(0, E_PADDED)
    count = tl.load(counts + e, e < E, 0)
    tiles = (count + HEIGHT - 1) // HEIGHT
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    within = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * HEIGHT + tl.arange(0, HEIGHT)
    live = within < tl.sum(tl.where(e == expert, count, 0), 0)
    return expert, tl.load(order + tl.sum(tl.where(earlier, count, 0), 0) + within, live, 0), live


def expert_matmul(x: Tensor, weight: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
    (count, outputs, inputs), pairs = weight.shape, len(routes.order)
    out = x.new_empty((pairs, outputs))
    # With few pairs for each expert, the time goes into reading the weights.
    height, wide, step = (16, 64, 128) if pairs <= 16 * count else (64, 128, 64)
    _matmul[(cdiv(outputs, wide), most_tiles(routes, height))](
        out, x, weight, bias, routes.order, routes.counts, pairs // len(x),
        count, next_power_of_2(count), outputs, inputs, height, wide, step * 2 // x.itemsize,
        num_stages=4,
    )  # fmt: skip
    return out


@triton.jit
def _matmul(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, order: tl.tensor,
    counts: tl.tensor, FAN: tl.constexpr, E: tl.constexpr, E_PADDED: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, HEIGHT: tl.constexpr, WIDE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    expert, pair, live = tile_of(tl.program_id(1), order, counts, E, E_PADDED, HEIGHT)
    if expert >= E:
        return
    n = tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    xs = x + (pair // FAN).to(tl.int64)[:, None] * K
    ws = weight + (expert.to(tl.int64) * N + n)[:, None] * K
    total = tl.zeros((HEIGHT, WIDE), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(xs + k, live[:, None] & (k < K), 0.0)
        weights = tl.load(ws + k, (n < N)[:, None] & (k < K), 0.0)
        total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + expert * N + n, n < N, 0.0)[None, :]
    tl.store(
        out + pair.to(tl.int64)[:, None] * N + n[None, :], total, live[:, None] & (n < N)[None, :]
    )


def expert_lora(
    x: Tensor, delta: Tensor, routes: Routes, rows: Rows, pool: Pool, site: int
) -> None:
    count = len(routes.counts)
    sizes = range(max(1, next_power_of_2(pool.max_rank) // 16).bit_length())
    steps = tuple(max(16, min(256, 8192 // ((16 << size) * x.itemsize))) for size in sizes)
    _lora[(2, most_tiles(routes, 16))](
        delta, x, routes.order, routes.counts, rows.slots,
        pool.values, pool.table[:, site], pool.table.stride(0),
        len(delta) // len(x), routes.experts.shape[1], count, next_power_of_2(count),
        delta.shape[1], x.shape[1], steps,
    )  # fmt: skip


@triton.jit
def _lora(
    delta: tl.tensor, x: tl.tensor, order: tl.tensor, counts: tl.tensor, slots: tl.tensor,
    values: tl.tensor, table: tl.tensor, stride: tl.tensor, FAN: tl.constexpr,
    CHOSEN: tl.constexpr, E: tl.constexpr, E_PADDED: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes half of one tile's outputs, taking in turn each slot that has a pair in it."""
    half = tl.program_id(0)
    expert, pair, live = tile_of(tl.program_id(1), order, counts, E, E_PADDED, 16)
    if expert >= E:
        return
    own_slot = tl.load(slots + pair // CHOSEN, live, 1 << 30)
    slot, xs = tl.min(own_slot, 0), x + (pair // FAN).to(tl.int64)[:, None] * K
    out = delta + pair.to(tl.int64)[:, None] * N + half * (N // 2)
    while slot < 1 << 30:
        entry, own = table + slot * stride, (own_slot == slot)[:, None]
        rank, split = tl.load(entry + RANK), tl.load(entry + SPLIT)
        a = (
            values
            + tl.multiple_of(tl.load(entry + A), 16)
            + (expert * (rank + split) + half * split) * K
        )
        b = values + tl.multiple_of(tl.load(entry + B), 16) + expert * rank * N + half * (N // 2)
        for size in tl.static_range(len(STEPS)):  # the least of 16, 32, 64 … that holds the rank
            if (size == 0 or rank > 8 << size) and (size == len(STEPS) - 1 or rank <= 16 << size):
                _through_factors(out, xs, own, a, b, rank, N, K, 16 << size, STEPS[size])
        slot = tl.min(tl.where(own_slot > slot, own_slot, 1 << 30), 0)


@triton.jit
def _through_factors(
    out: tl.tensor, xs: tl.tensor, own: tl.tensor, a: tl.tensor, b: tl.tensor, rank: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Stores x · Aᵀ · B in the `own` rows, for half of the outputs. At rank 0 that is zeros."""
    r, low = tl.arange(0, RANKS)[:, None], tl.zeros((16, RANKS), tl.float32)
    for start in range(0, tl.where(rank > 0, K, 0), STEP):
        k = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(xs + k, own & (k < K), 0.0)
        factors = tl.load(a + r * K + k, (r < rank) & (k < K), 0.0)
        low = tl.dot(inputs, tl.trans(factors), low, input_precision="ieee")
    for start in range(0, N // 2, STEP):
        n = start + tl.arange(0, STEP)[None, :]
        outer = tl.load(b + r * N + n, (r < rank) & (n < N // 2), 0.0)
        total = tl.dot(low.to(outer.dtype), outer, input_precision="ieee")
        tl.store(out + n, total, own & (n < N // 2))


def combine(
    y: Tensor,
    delta: Tensor | None,
    routes: Routes,
    shared: Tensor | None,
    shared_delta: Tensor | None,
    gate: Tensor | None = None,
    gate_delta: Tensor | None = None,
) -> Tensor:
    (tokens, chosen), hidden = routes.weights.shape, y.shape[1]
    out = y.new_empty((tokens, hidden))
    _combine[(tokens, cdiv(hidden, 512))](
        out, y, delta, routes.weights, shared, shared_delta, gate, gate_delta, chosen, hidden, 512
    )
    return out


@triton.jit
def _combine(
    out: tl.tensor, y: tl.tensor, delta: tl.tensor, weights: tl.tensor, shared: tl.tensor,
    shared_delta: tl.tensor, gate: tl.tensor, gate_delta: tl.tensor, K: tl.constexpr,
    H: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    total = tl.zeros((WIDE,), tl.float32)
    if shared is not None:
        total += load_sum(shared, shared_delta, row * H + n, n < H)
    if gate is not None:
        total *= tl.sigmoid(load_sum(gate, gate_delta, row + 0 * n, n < H))
    for k in tl.static_range(K):
        total += tl.load(weights + row * K + k) * load_sum(y, delta, (row * K + k) * H + n, n < H)
    tl.store(out + row * H + n, total, n < H)
