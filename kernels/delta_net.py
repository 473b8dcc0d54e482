"""The gated delta-net in Triton. recurrent_twins.py states each kernel's equation.

One program walks a whole chunk, for part of one head. A single token has a kernel that only reads
and writes its state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels import recurrent
from lorafleet.kernels.fused import load_sum, load_weight, norm_entries
from lorafleet.kernels.layout import Gates, Norm, Pool, Rows, cdiv, next_power_of_2
from lorafleet.kernels.recurrent import decays, load_state, softplus

_HEADS_AT_ONCE = 8
_FEW_LANES = 32  # up to which narrow programs, of one warp each, take a state's columns faster
_CHUNK_WIDE, _CHUNK_WARPS = 64, 8  # the columns of a state that one program takes, and its warps
_CHUNK_HEIGHT = 32  # with 64, Triton 3.6 makes a kernel that faults on Hopper


def delta_rule(qkv: Tensor, gates: Gates, states: Tensor, rows: Rows) -> Tensor:
    assert rows.chunk_work is not None
    _, heads, key_dim, value_dim = states.shape
    out = qkv.new_empty((len(qkv), heads, value_dim))
    shared = (
        out, qkv, gates.zba, gates.delta, gates.a_log, gates.dt_bias, states, states.stride(0),
        rows.positions, rows.lanes, heads, (qkv.shape[1] - heads * value_dim) // (2 * key_dim),
        key_dim, max(16, next_power_of_2(key_dim)), value_dim,
    )  # fmt: skip
    if items := len(rows.decode_work):
        wide, warps = (16, 1) if items <= _FEW_LANES else (64, 4)
        _one_token[(cdiv(value_dim, wide), heads, items)](
            rows.decode_work, *shared, wide, num_warps=warps
        )
    if items := len(rows.chunk_work):
        # The inverse is computed in tf32, which is as exact as 16-bit inputs are.
        height, precision = (16, "ieee") if qkv.dtype == torch.float32 else (_CHUNK_HEIGHT, "tf32")
        _chunk[(cdiv(value_dim, _CHUNK_WIDE), heads, min(items, recurrent.CHUNKS_AT_ONCE))](
            rows.chunk_work, items, *shared, _CHUNK_WIDE, height, precision,
            num_warps=_CHUNK_WARPS, num_stages=1,
        )  # fmt: skip
    return out


@triton.jit
def _load_token(
    qkv: tl.tensor, zba: tl.tensor, delta: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    row: tl.tensor, live: tl.tensor, n: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    K: tl.constexpr, PADDED: tl.constexpr, V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns q, k, the columns n of v, sigmoid(b) and ln(decay), all zero unless `live`."""
    head, d = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    token = qkv + row * (2 * KEY_HEADS * K + HEADS * V)
    query = token + head // (HEADS // KEY_HEADS) * K + d
    q = tl.load(query, live & (d < K), 0.0)
    k = tl.load(query + KEY_HEADS * K, live & (d < K), 0.0)
    v = tl.load(token + 2 * KEY_HEADS * K + head * V + n, live & (n < V), 0.0).to(tl.float32)
    place = row * HEADS * (V + 2) + HEADS * V + head
    beta = tl.sigmoid(load_sum(zba, delta, place, live))
    rate = softplus(load_sum(zba, delta, place + HEADS, live) + tl.load(dt_bias + head))
    return (
        q,
        k,
        v,
        tl.where(live, beta, 0.0),
        tl.where(live, -tl.exp(tl.load(a_log + head)) * rate, 0.0),
    )


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    """Returns what gives each row of x the length 1."""
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)[:, None] + 1e-6)


@triton.jit
def _one_token(
    work: tl.tensor, out: tl.tensor, qkv: tl.tensor, zba: tl.tensor, delta: tl.tensor,
    a_log: tl.tensor, dt_bias: tl.tensor, states: tl.tensor, stride: tl.tensor,
    positions: tl.tensor, lanes: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    K: tl.constexpr, PADDED: tl.constexpr, V: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    item = work + 2 * tl.program_id(2)
    if tl.load(item + 1) == 0:
        return
    first, n = tl.load(item), tl.program_id(0) * WIDE + tl.arange(0, WIDE)[None, :]
    state, place, inside = load_state(states, stride, positions, lanes, first, n, K, PADDED, V)
    row = first + tl.zeros((1, 1), tl.int64)
    q, k, v, beta, fade = _load_token(
        qkv, zba, delta, a_log, dt_bias, row, row >= 0, n, HEADS, KEY_HEADS, K, PADDED, V
    )
    q, k = q * (_unit(q) * K**-0.5), k * _unit(k)
    state *= tl.exp(fade)
    state += tl.trans(k) * (beta * (v - tl.sum(state * tl.trans(k), 0)[None, :]))
    tl.store(place, state, inside)
    mixed = tl.sum(state * tl.trans(q), 0)[None, :]
    tl.store(out + (row * HEADS + tl.program_id(1)) * V + n, mixed, n < V)


@triton.jit
def _invert(lower: tl.tensor, HEIGHT: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns the inverse of 1 + the part of `lower` below its diagonal.

    It joins inverted diagonal blocks two by two. The power series would take as many products,
    but its terms overflow float32's precision when keys are alike.
    """
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, HEIGHT)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -lower, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < HEIGHT:
            corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
            left = tl.dot(inverse, corners, input_precision=PRECISION)
            inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["items"])
def _chunk(
    work: tl.tensor, items: tl.tensor, out: tl.tensor, qkv: tl.tensor, zba: tl.tensor,
    delta: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, states: tl.tensor, stride: tl.tensor,
    positions: tl.tensor, lanes: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    K: tl.constexpr, PADDED: tl.constexpr, V: tl.constexpr, WIDE: tl.constexpr,
    HEIGHT: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Takes HEIGHT tokens at a time, as matrix products.

    Token t adds k[t] ⊗ u[t] to the state. With D[t, s] the decay from s to t, and d[t] that from
    the start, (1 + β · D · k kᵀ below the diagonal) u = β · (v - d · k S), which is solved for u.
    q and k enter the products as they were stored, and their lengths are divided out afterwards.
    """
    item, n = tl.program_id(2), tl.program_id(0) * WIDE + tl.arange(0, WIDE)[None, :]
    i = tl.arange(0, HEIGHT)[:, None]
    count = tl.load(work + 2 * item + 1)
    while count > 0:
        first = tl.load(work + 2 * item)
        state, place, inside = load_state(states, stride, positions, lanes, first, n, K, PADDED, V)
        for start in range(0, count, HEIGHT):
            row, live = (first + start + i).to(tl.int64), start + i < count
            q, k, v, beta, fade = _load_token(
                qkv, zba, delta, a_log, dt_bias, row, live, n, HEADS, KEY_HEADS, K, PADDED, V
            )
            since, between = decays(fade, HEIGHT)
            whole, k_unit, held = tl.sum(fade), _unit(k), state.to(k.dtype)
            between *= tl.trans(k_unit)
            overlap = tl.dot(k, tl.trans(k), input_precision="ieee")
            inverse = _invert(beta * k_unit * between * overlap, HEIGHT, PRECISION)
            known = tl.exp(since) * k_unit * tl.dot(k, held, input_precision="ieee")
            u = tl.dot(inverse, beta * (v - known), input_precision=PRECISION)
            scores = between * tl.dot(q, tl.trans(k), input_precision="ieee")
            mixed = tl.exp(since) * tl.dot(q, held, input_precision="ieee")
            mixed = tl.dot(scores, u, mixed, input_precision=PRECISION) * (_unit(q) * K**-0.5)
            tl.store(out + (row * HEADS + tl.program_id(1)) * V + n, mixed, live & (n < V))
            added = (u * (tl.exp(whole - since) * k_unit)).to(k.dtype)
            state = tl.dot(tl.trans(k), added, state * tl.exp(whole), input_precision="ieee")
        tl.store(place, state, inside)
        item += tl.num_programs(2)
        count = tl.load(work + 2 * item + 1, item < items, 0)


def gated_norm(x: Tensor, gates: Gates, norm: Norm, rows: Rows, pool: Pool) -> Tensor:
    tokens, heads, size = x.shape
    out = x.new_empty((tokens, heads * size))
    _gated_norm[(tokens, cdiv(heads, _HEADS_AT_ONCE))](
        out, x, gates.zba, gates.delta, norm.weight, norm.eps,
        pool.values, norm_entries(norm, pool), pool.table.stride(0), rows.slots,
        heads, size, next_power_of_2(size), _HEADS_AT_ONCE, norm.offset,
    )  # fmt: skip
    return out


@triton.jit
def _gated_norm(
    out: tl.tensor, x: tl.tensor, zba: tl.tensor, delta: tl.tensor, weight: tl.tensor,
    eps: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, V: tl.constexpr, PADDED: tl.constexpr, AT_ONCE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    inside, place = (head < HEADS) & (n < V), (row * HEADS + head) * V + n
    own = tl.load(x + place, inside, 0.0).to(tl.float32)
    z = load_sum(zba, delta, row * HEADS * (V + 2) + head * V + n, inside)
    own *= tl.rsqrt(tl.sum(own * own, 1)[:, None] / V + eps)
    own *= load_weight(weight, values, table, tl.load(slots + row) * stride, n, n < V, OFFSET)
    tl.store(out + place, own * z * tl.sigmoid(z), inside)
