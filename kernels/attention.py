"""Paged, grouped-query attention in Triton. twins.py states its equation.

One kernel serves both kinds of work. A program takes the query heads of one KV head, for a tile of
a prompt or for a single token; single tokens also split their keys among several programs.
On Hopper most prompts go to hopper_attention.py instead.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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

    def launch(work: Tensor, tokens: int, splits: int, partials: Tensor | None) -> None:
        prompts = work is rows.prefill_work
        height = max(min(16, tuned.height), next_power_of_2(tokens * group))
        tiles = max(1, cdiv(rows.prefill_height, tokens)) if prompts else 1
        _attend[(len(work) * tiles, kv_heads, splits)](
            out, partials, q, q_rotated, keys, values, sinks, ahead if prompts else None, work,
            rows.positions, rows.lanes, rows.pages, rows.pages.stride(0),
            _LOG2_E.value * scale, window, tiles, tokens,
            kv_heads, group, head_dim, padded, height, tuned.step, splits,
            rotated, max(16, next_power_of_2(rotated)),
            num_warps=tuned.warps if height * padded >= 16384 else 4, num_stages=tuned.stages,
        )  # fmt: skip

    if len(rows.prefill_work):
        tokens = prefill_tile(group, head_dim, q.dtype)
        plain = sinks is None and ahead is None and not window and rows.prefill_height <= tokens
        if plain and hopper_attention.takes(q, keys, rotated):
            hopper_attention.attend_prompts(out, q, q_rotated, keys, values, rows, group, scale)
        else:
            launch(rows.prefill_work, tokens, 1, None)
    if items := len(rows.decode_work):
        wanted = next_power_of_2(cdiv(_PROGRAMS, items * kv_heads))
        splits = min(tuned.most_splits, wanted)
        if splits == 1:
            launch(rows.decode_work, 1, 1, None)
        else:
            # Each split leaves its weighted sum, then its highest score and its sum of weights.
            partials = q.new_empty((items, heads, splits, padded + 16), dtype=torch.float32)
            launch(rows.decode_work, 1, splits, partials)
            _merge[(items, heads)](
                out, partials, rows.decode_work, heads, head_dim, padded, splits, num_warps=2
            )
    return out


@triton.jit
def _attend(
    out: tl.tensor, partials: tl.tensor, q: tl.tensor, q_rotated: tl.tensor, keys: tl.tensor,
    values: tl.tensor, sinks: tl.tensor, ahead: tl.tensor, work: tl.tensor, positions: tl.tensor,
    lanes: tl.tensor, pages: tl.tensor, pages_stride: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, TILES: tl.constexpr, TOKENS: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, HEIGHT: tl.constexpr,
    STEP: tl.constexpr, SPLITS: tl.constexpr, R: tl.constexpr, R_PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Computes flash attention for one work item, one KV head and one split of the keys.

    With R, attention is latent: all heads read one cache row, which ends in R rotated numbers.
    A work item that was cut for smaller heads is taken as several TILES of TOKENS each.
    """
    item, kv_head, split = tl.program_id(0) // TILES, tl.program_id(1), tl.program_id(2)
    first, count = tl.load(work + 2 * item), tl.load(work + 2 * item + 1)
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
    span = tl.cdiv(beyond - oldest, SPLITS * STEP) * STEP
    begin = oldest + split * span
    end = tl.minimum(begin + span, beyond)
    highest = tl.full((HEIGHT,), -1e30, tl.float32)
    weight_sum = tl.zeros((HEIGHT,), tl.float32)
    if sinks is not None:  # the splits share it evenly
        highest = tl.load(sinks + head) * _LOG2_E
        weight_sum += 1 / SPLITS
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

    if SPLITS == 1:
        tl.store(
            out + place, total / tl.where(live, weight_sum, 1.0)[:, None], live[:, None] & (d < D)
        )
    else:
        partial = partials + ((item * KV_HEADS * GROUP + head) * SPLITS + split) * (PADDED + 16)
        tl.store(partial[:, None] + d, total, live[:, None])
        tl.store(partial + PADDED, highest, live)
        tl.store(partial + PADDED + 1, weight_sum, live)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, work: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr,
    PADDED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Combines the splits of one token's head into its softmax-weighted sum."""
    item, head = tl.program_id(0), tl.program_id(1)
    if tl.load(work + 2 * item + 1) == 0:
        return
    d = tl.arange(0, PADDED)
    partial = partials + ((item * HEADS + head) * SPLITS + tl.arange(0, SPLITS)) * (PADDED + 16)
    highest = tl.load(partial + PADDED)
    share = tl.exp2(highest - tl.max(highest, 0))
    total = tl.sum(tl.load(partial[:, None] + d[None, :]) * share[:, None], 0)
    total /= tl.sum(tl.load(partial + PADDED + 1) * share, 0)
    tl.store(out + (tl.load(work + 2 * item).to(tl.int64) * HEADS + head) * D + d, total, d < D)
