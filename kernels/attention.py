"""Paged, grouped-query attention in Triton. twins.py states its equation.

One kernel serves both kinds of work. A program takes the query heads of one KV head, for a tile of
a prompt or for a token with its drafts. The latter may split their keys among several programs.
On Hopper most prompts go to hopper_attention.py instead.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels import hopper_attention
from lorafleet.kernels.columns import PAGE
from lorafleet.kernels.layout import Rows, cdiv, latent_group, next_power_of_2
from lorafleet.kernels.tuning import (
    A100_SHARED_BYTES,
    HOPPER_SHARED_BYTES,
    TURING_SHARED_BYTES,
    shared_bytes,
)

_PROGRAMS = 256  # about two for each multiprocessor
_MERGED = tl.constexpr(8192)  # numbers that a program merges at a time
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Launch(NamedTuple):
    """The settings for heads of one size, chosen so that the tiles fit in shared memory."""

    height: int  # queries in a prompt's tile
    step: int  # keys at a time
    warps: int  # for the largest tiles
    stages: int
    most_splits: int


# By the most bytes that a head has.
_LAUNCHES = {
    256: _Launch(128, 64, 8, 3, 32),
    512: _Launch(64, 32, 4, 2, 16),
    1024: _Launch(32, 32, 8, 2, 16),
    math.inf: _Launch(32, 16, 8, 2, 16),
}
# Where a card has Hopper's shared memory, large 16-bit heads take prompts up to twice as fast.
_ROOMY = {512: _Launch(128, 64, 8, 2, 16), 1024: _Launch(64, 32, 8, 2, 16)}
# The cards with 99 KiB, such as the A10 and the L4, have no room for the largest heads' tiles.
_TIGHT = {1024: _Launch(32, 16, 8, 2, 16), 2048: _Launch(16, 16, 8, 1, 16)}
# Turing has 64 KiB, and Triton multiplies in float32 there, so these go by a head's numbers.
_TURING = {
    64: _Launch(64, 32, 4, 1, 32),
    128: _Launch(32, 32, 4, 1, 32),
    256: _Launch(16, 16, 4, 1, 16),
    math.inf: _Launch(8, 16, 4, 1, 16),
}


@functools.cache
def _launch_for(head_dim: int, dtype: torch.dtype) -> _Launch:
    numbers = next_power_of_2(head_dim)
    size = numbers * dtype.itemsize
    shared = shared_bytes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if shared <= TURING_SHARED_BYTES:
        return next(launch for most, launch in _TURING.items() if numbers <= most)
    if size in _TIGHT and shared < A100_SHARED_BYTES:
        return _TIGHT[size]
    if dtype.itemsize == 2 and size in _ROOMY and shared >= HOPPER_SHARED_BYTES:
        return _ROOMY[size]
    return next(launch for most, launch in _LAUNCHES.items() if size <= most)


def prefill_tile(group: int, head_dim: int, dtype: torch.dtype) -> int:
    """Returns the most prompt tokens that one program takes, each with `group` query heads."""
    return max(1, _launch_for(head_dim, dtype).height // group)


def decode_tile(group: int, head_dim: int, dtype: torch.dtype) -> int:
    """Likewise for a token with its drafts: as many as fit in the tile that a single token has."""
    return max(1, min(16, _launch_for(head_dim, dtype).height) // group)


def attend(
    q: Tensor,
    cache: Tensor,
    rows: Rows,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    group, scale = q.shape[1] // cache.shape[2], scale or q.shape[2] ** -0.5
    return _run(q, None, cache[0], cache[1], rows, group, window, scale, sinks, ahead).flatten(1)


def attend_latent(q: Tensor, q_rotated: Tensor, cache: Tensor, rows: Rows, scale: float) -> Tensor:
    group = latent_group(q.shape[1], _launch_for(q.shape[2], q.dtype).height)
    return _run(q, q_rotated, cache, cache, rows, group, 0, scale)


def _run(
    q: Tensor,
    q_rotated: Tensor | None,
    keys: Tensor,
    values: Tensor,
    rows: Rows,
    group: int,
    window: int,
    scale: float,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    """Launches the kernel once for the prompts' tiles, and once for the single tokens."""
    out, (_, heads, head_dim) = torch.empty_like(q), q.shape
    kv_heads, padded = heads // group, max(16, next_power_of_2(head_dim))
    rotated = 0 if q_rotated is None else q_rotated.shape[2]
    tuned = _launch_for(head_dim, q.dtype)

    def launch(
        grid: tuple[int, int, int],
        work: Tensor,
        tiles: int,
        tokens: int,
        partials: Tensor | None = None,
        arrivals: Tensor | None = None,
    ) -> None:
        height = max(min(16, tuned.height), next_power_of_2(tokens * group))
        _attend[grid](
            out, partials, arrivals, q, q_rotated, keys, values, sinks,
            ahead if partials is None else None, work,
            rows.positions, rows.lanes, rows.pages, rows.pages.stride(0),
            _LOG2_E.value * scale, window, tiles, tokens,
            kv_heads, group, head_dim, padded, height, tuned.step,
            rotated, max(16, next_power_of_2(rotated)),
            num_warps=tuned.warps if height * padded >= 16384 else 4, num_stages=tuned.stages,
        )  # fmt: skip

    if items := len(rows.prefill_work):
        tokens = prefill_tile(group, head_dim, q.dtype)
        plain = sinks is None and ahead is None and not window and rows.prefill_height <= tokens
        if plain and hopper_attention.takes(q, keys, rotated):
            hopper_attention.attend_prompts(out, q, q_rotated, keys, values, rows, group, scale)
        else:
            tiles = max(1, cdiv(rows.prefill_height, tokens))
            launch((items * tiles, kv_heads, 1), rows.prefill_work, tiles, tokens)
    if items := len(rows.decode_work):
        splits = next_power_of_2(cdiv(_PROGRAMS, items * kv_heads))
        splits, work, arrivals = min(splits, tuned.most_splits), rows.key_work, rows.arrivals
        if work is None:
            work = functional.pad(functional.pad(rows.decode_work, (0, 1)), (0, 1), value=1)
        if arrivals is None:
            arrivals = work.new_zeros((len(work), kv_heads))
        tokens = decode_tile(group, head_dim, q.dtype)
        # Each split leaves its weighted sum, then its highest score and its sum of weights.
        size = (len(work), splits, kv_heads, tokens * group, padded + 16)
        partials = q.new_empty(size, dtype=torch.float32)
        launch((kv_heads, splits, len(work)), work, 1, tokens, partials, arrivals)
    return out


@triton.jit
def _attend(
    out: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, q: tl.tensor, q_rotated: tl.tensor,
    keys: tl.tensor, values: tl.tensor, sinks: tl.tensor, ahead: tl.tensor, work: tl.tensor,
    positions: tl.tensor, lanes: tl.tensor, pages: tl.tensor, pages_stride: tl.tensor,
    scale: tl.tensor, WINDOW: tl.constexpr, TILES: tl.constexpr, TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, R: tl.constexpr, R_PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Computes flash attention for one work item, one KV head and one split of the keys.

    With R, attention is latent: all heads read one cache row, which ends in R rotated numbers.
    A work item that was cut for smaller heads is taken as several TILES of TOKENS each.
    With `partials` it decodes, and each part of the keys is split along the grid's second axis.
    """
    if partials is None:
        item, kv_head, split, splits = work + tl.program_id(0) // TILES * 2, tl.program_id(1), 0, 1
    else:  # an item's programs start together, and so the largest items are not left for last
        item, kv_head = work + tl.program_id(2) * 4, tl.program_id(0)
        split = tl.load(item + 2) * tl.num_programs(1) + tl.program_id(1)
        splits = tl.load(item + 3) * tl.num_programs(1)
    first, count = tl.load(item), tl.load(item + 1)
    if TILES > 1:
        skipped = tl.program_id(0) % TILES * TOKENS
        first, count = first + skipped, tl.minimum(count - skipped, TOKENS)
    if count <= 0:
        return
    start = tl.load(positions + first)
    own_pages = pages + tl.load(lanes + first) * pages_stride
    m, d = tl.arange(0, HEIGHT), tl.arange(0, PADDED)[None, :]
    token, head = m // GROUP, kv_head * GROUP + m % GROUP
    live = token < count
    query, r = (
        ((first + token).to(tl.int64) * KV_HEADS * GROUP + head)[:, None],
        tl.arange(0, R_PADDED)[None, :],
    )
    place = query * D + d
    if R > 0:
        rotated = tl.load(q_rotated + query * R + r, live[:, None] & (r < R), 0.0)
    queries = tl.load(q + place, live[:, None] & (d < D), 0.0)
    if keys.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # to which a card widens FP8 far faster

    oldest = tl.maximum(start - WINDOW + 1, 0) if WINDOW > 0 else 0
    last, beyond = start + token, start + count  # the last place that each token sees, and all do
    if ahead is not None:
        last += tl.load(ahead + first + token, live, 0)
        beyond = tl.max(tl.where(live, last, 0), 0) + 1
    span = tl.cdiv(beyond - oldest, splits * STEP) * STEP
    begin = oldest + split * span
    if begin >= beyond:
        return
    end = tl.minimum(begin + span, beyond)
    highest = tl.full((HEIGHT,), -1e30, tl.float32)
    weight_sum = tl.zeros((HEIGHT,), tl.float32)
    if sinks is not None:  # the first split has it
        highest = tl.load(sinks + head) * _LOG2_E
        weight_sum += tl.where(begin == oldest, 1.0, 0.0)
    total = tl.zeros((HEIGHT, PADDED), tl.float32)
    for at in range(begin, end, STEP):
        n = at + tl.arange(0, STEP)
        page = tl.load(own_pages + n // PAGE, n < end, 0).to(tl.int64)
        row = (page * PAGE + n % PAGE)[:, None]
        cached = row * (D + R) if R > 0 else (row * KV_HEADS + kv_head) * D
        # Places past the end are never loaded: a recycled page may hold another request's NaN.
        written = (n < end)[:, None] & (d < D)
        k = tl.load(keys + cached + d, written, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if R > 0:
            v, tail = k, tl.load(keys + cached + D + r, (n < end)[:, None] & (r < R), 0.0)
            turned, tail = rotated.to(k.dtype), tail.to(k.dtype)
            scores = tl.dot(turned, tl.trans(tail), scores, input_precision="ieee")
        else:
            v = tl.load(values + cached + d, written, 0.0).to(queries.dtype)
        visible = (n[None, :] <= last[:, None]) & (n < end)[None, :]
        if WINDOW > 0:
            visible &= (start + token)[:, None] - n[None, :] < WINDOW
        scores = tl.where(visible, scores * scale, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        fade, weights = tl.exp2(highest - higher), tl.exp2(scores - higher[:, None])
        weight_sum = weight_sum * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        highest = higher

    if partials is None or span >= beyond - oldest:
        tl.store(
            out + place, total / tl.where(live, weight_sum, 1.0)[:, None], live[:, None] & (d < D)
        )
    elif partials is not None:  # as in split_sum.py, the last split to arrive merges them all
        SIZE: tl.constexpr = TOKENS * GROUP * (PADDED + 16)
        lead = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1) - split
        shared = partials + (lead * KV_HEADS + kv_head).to(tl.int64) * SIZE
        partial = shared + split * KV_HEADS * SIZE + m * (PADDED + 16)
        tl.store(partial[:, None] + d, total, live[:, None])
        tl.store(partial + PADDED, highest, live)
        tl.store(partial + PADDED + 1, weight_sum, live)
        counter = arrivals + lead // tl.num_programs(1) * KV_HEADS + kv_head
        used = tl.cdiv(beyond - oldest, span)
        tl.debug_barrier()
        if tl.atomic_add(counter, 1, sem="acq_rel") == used - 1:
            heads = out + (first.to(tl.int64) * KV_HEADS + kv_head) * GROUP * D
            if TOKENS == 1 or count == 1:  # a low tile has room for more splits at a time
                _merge(heads, shared, used, 1, SIZE, KV_HEADS, GROUP, D, PADDED, 1)
            else:
                _merge(heads, shared, used, count, SIZE, KV_HEADS, GROUP, D, PADDED, TOKENS)
            tl.store(counter, 0)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, splits: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Combines the splits of up to TOKENS tokens' heads into their softmax-weighted sums."""
    HEIGHT: tl.constexpr = triton.next_power_of_2(TOKENS * GROUP)
    AT_ONCE: tl.constexpr = max(1, min(16, _MERGED // (HEIGHT * PADDED)))
    m, d = tl.arange(0, HEIGHT)[:, None], tl.arange(0, PADDED)[None, :]
    live = m < tokens * GROUP
    highest = tl.full((HEIGHT, 1), -1e30, tl.float32)
    weight_sum, total = tl.zeros_like(highest), tl.zeros((HEIGHT, PADDED), tl.float32)
    for at in range(0, splits, AT_ONCE):
        for i in tl.static_range(AT_ONCE):  # unrolled, so that their loads wait together
            partial = partials + (at + i) * KV_HEADS * SIZE + m * (PADDED + 16)
            stored = at + i < tl.where(live, splits, 0)
            sums = tl.load(partial + d, stored, 0.0, cache_modifier=".cg")
            score = tl.load(partial + PADDED, stored, -1e30, cache_modifier=".cg")
            weight = tl.load(partial + PADDED + 1, stored, 0.0, cache_modifier=".cg")
            higher = tl.maximum(highest, score)
            fade, share = tl.exp2(highest - higher), tl.exp2(score - higher)
            weight_sum = weight_sum * fade + weight * share
            total, highest = total * fade + sums * share, higher
    place = (m // GROUP * KV_HEADS * GROUP + m % GROUP) * D + d
    tl.store(out + place, total / tl.where(live, weight_sum, 1.0), live & (d < D))
