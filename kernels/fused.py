"""The elementwise Triton kernels between matrix products. Each adds the LoRA delta on its way.

twins.py states each one's equation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.columns import PAGE, WEIGHT, present
from lorafleet.kernels.fp8 import row_warps, store_rounded
from lorafleet.kernels.layout import (
    PLAIN_QKV,
    Activation,
    Clamp,
    Norm,
    Pool,
    Qkv,
    Rounded,
    Rows,
    cdiv,
    next_power_of_2,
)

_HEADS_AT_ONCE = 8


@triton.jit
def load_sum(x: tl.tensor, delta: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads x + delta in float32, where there may be no delta."""
    total = tl.load(x + place, mask, 0.0).to(tl.float32)
    if delta is not None:
        total += tl.load(delta + place, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def load_weight(
    weight: tl.tensor, values: tl.tensor, table: tl.tensor, entry: tl.tensor, n: tl.tensor,
    mask: tl.tensor, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a norm's weight: the one that the row's adapter saved, or else the base's."""
    found = tl.load(weight + n, mask, 0.0)
    if table is not None:
        saved = tl.load(table + entry + WEIGHT)
        own = present(saved, n)
        found = tl.where(own, tl.load(values + saved + n, mask & own, 0.0), found)
    return found.to(tl.float32) + OFFSET if OFFSET != 0 else found.to(tl.float32)


def norm_entries(norm: Norm | None, pool: Pool) -> Tensor | None:
    """Returns each slot's table entry for a norm, or None if no slot can replace its weight."""
    return None if norm is None or norm.site is None else pool.table[:, norm.site]


def add_norm(
    residual: Tensor,
    x: Tensor | None,
    delta: Tensor | None,
    norm: Norm | None,
    rows: Rows,
    pool: Pool,
    gain: float = 1.0,
    first: Norm | None = None,
    scalar: Tensor | None = None,
    rounded: Rounded | None = None,
) -> Tensor:
    out = residual.new_empty(residual.shape) if norm else residual
    width = len(norm.weight) if norm else residual.shape[1]
    padded, pieces = next_power_of_2(width), residual.shape[1] // width
    _add_norm[(len(out) * pieces,)](
        out, residual, x, delta, scalar, float(gain), pool.values, pool.table.stride(0), rows.slots,
        *_norm_arguments(first, pool), *_norm_arguments(norm, pool), norm.gain if norm else 1.0,
        width, padded, pieces, rounded and rounded.codes, rounded and rounded.scales,
        num_warps=8 if padded >= 2048 else 4,
    )  # fmt: skip
    return out


def _norm_arguments(
    norm: Norm | None, pool: Pool
) -> tuple[Tensor | None, Tensor | None, float, float]:
    if norm is None:
        return None, None, 0.0, 0.0
    return norm.weight, norm_entries(norm, pool), norm.eps, norm.offset


@triton.jit
def _add_norm(
    out: tl.tensor, residual: tl.tensor, x: tl.tensor, delta: tl.tensor, scalar: tl.tensor,
    gain: tl.tensor, values: tl.tensor, stride: tl.tensor, slots: tl.tensor,
    first_weight: tl.tensor, first_table: tl.tensor, first_eps: tl.tensor,
    FIRST_OFFSET: tl.constexpr, weight: tl.tensor, table: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, GAIN: tl.constexpr, H: tl.constexpr, PADDED: tl.constexpr,
    PIECES: tl.constexpr, codes: tl.tensor, scales: tl.tensor,
) -> None:  # fmt: skip
    piece, n = tl.program_id(0), tl.arange(0, PADDED)
    place, entry = piece.to(tl.int64) * H + n, tl.load(slots + piece // PIECES) * stride
    if weight is not None:
        scale = load_weight(weight, values, table, entry, n, n < H, OFFSET)
    stream = tl.load(residual + place, n < H, 0.0)
    if x is not None:
        added = load_sum(x, delta, place, n < H)
        if first_weight is not None:
            own = load_weight(first_weight, values, first_table, entry, n, n < H, FIRST_OFFSET)
            added *= tl.rsqrt(tl.sum(added * added) / H + first_eps) * own
        total = stream.to(tl.float32) + gain * added
        if scalar is not None:
            total *= tl.load(scalar)
        stream = total.to(stream.dtype)
        tl.store(residual + place, stream, n < H)
    if weight is not None:
        wide = stream.to(tl.float32)
        wide *= tl.rsqrt(tl.sum(wide * wide) / H + eps) * GAIN
        normed = (wide * scale).to(stream.dtype)
        tl.store(out + place, normed, n < H)
        if codes is not None:
            store_rounded(codes, scales, piece.to(tl.int64), n, normed, H)


def rope_store(
    qkv: Tensor,
    delta: Tensor | None,
    norms: tuple[Norm, Norm] | None,
    rotations: Tensor,
    cache: Tensor,
    rows: Rows,
    pool: Pool,
    form: Qkv = PLAIN_QKV,
) -> Tensor:
    kv_heads, head_dim = cache.shape[2:]
    heads = (qkv.shape[1] // head_dim - (form.parts - 1) * kv_heads) // (1 + form.gated)
    kv_heads *= form.parts > 1  # that are stored
    q = qkv.new_empty((len(qkv), heads, head_dim))
    (q_norm, k_norm), turned = norms or (None, None), rotations.shape[2]
    _rope_store[(len(q), cdiv(heads + 2 * kv_heads, _HEADS_AT_ONCE))](
        q, cache[0], cache[1], qkv, delta, rotations if turned else None,
        q_norm and q_norm.weight, k_norm and k_norm.weight, q_norm.eps if q_norm else 0.0,
        pool.values, norm_entries(q_norm, pool), norm_entries(k_norm, pool),
        pool.table.stride(0), rows.slots, rows.positions, rows.lanes, rows.pages,
        rows.pages.stride(0), heads, kv_heads, head_dim // 2, next_power_of_2(head_dim // 2),
        _HEADS_AT_ONCE, turned, q_norm.offset if q_norm else 0.0, form.gated, form.parts,
        form.normed_values,
    )  # fmt: skip
    return q


@triton.jit
def _rope_store(
    q: tl.tensor, keys: tl.tensor, vals: tl.tensor, qkv: tl.tensor, delta: tl.tensor,
    rotations: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, eps: tl.tensor,
    values: tl.tensor, q_table: tl.tensor, k_table: tl.tensor, stride: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, lanes: tl.tensor, pages: tl.tensor,
    pages_stride: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    PADDED: tl.constexpr, AT_ONCE: tl.constexpr, TURNED: tl.constexpr, OFFSET: tl.constexpr,
    GATED: tl.constexpr, PARTS: tl.constexpr, NORMED_VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Takes a head as pairs of numbers, `near` and `far`. RoPE turns the first TURNED pairs."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    n = tl.arange(0, PADDED)[None, :]
    inside = (n < HALF) & (head < HEADS + 2 * KV_HEADS)
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    near, far = n, n + HALF
    if TURNED < HALF:
        near, far = tl.where(n < TURNED, n, n + TURNED), tl.where(n < TURNED, n + TURNED, far)
    source = tl.where(is_v, head - KV_HEADS, head) if PARTS == 2 else head
    place = (row * (HEADS + (PARTS - 1) * KV_HEADS) + source) * 2 * HALF
    if GATED:  # past the gates of all earlier rows and heads
        place += (row * HEADS + tl.minimum(head, HEADS)) * 2 * HALF
    low, high = (
        load_sum(qkv, delta, place + near, inside),
        load_sum(qkv, delta, place + far, inside),
    )

    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(lanes + row) * pages_stride + position // PAGE).to(tl.int64)
    cached = ((page * PAGE + position % PAGE) * KV_HEADS + head - HEADS) * 2 * HALF
    if q_weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
    value = vals + cached - KV_HEADS * 2 * HALF
    tl.store(value + near, low * scale if NORMED_VALUES else low, inside & is_v)
    tl.store(value + far, high * scale if NORMED_VALUES else high, inside & is_v)

    if q_weight is not None:
        entry = tl.load(slots + row) * stride
        low *= scale * tl.where(
            is_q,
            load_weight(q_weight, values, q_table, entry, near, n < HALF, OFFSET),
            load_weight(k_weight, values, k_table, entry, near, n < HALF, OFFSET),
        )
        high *= scale * tl.where(
            is_q,
            load_weight(q_weight, values, q_table, entry, far, n < HALF, OFFSET),
            load_weight(k_weight, values, k_table, entry, far, n < HALF, OFFSET),
        )
    if rotations is not None:
        cos = tl.load(rotations + row * 2 * TURNED + n, n < TURNED, 1.0)
        sin = tl.load(rotations + row * 2 * TURNED + TURNED + n, n < TURNED, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    is_k = (head >= HEADS) & (head < HEADS + KV_HEADS)
    tl.store(keys + cached + near, low, inside & is_k)
    tl.store(keys + cached + far, high, inside & is_k)
    tl.store(q + (row * HEADS + head) * 2 * HALF + near, low, inside & is_q)
    tl.store(q + (row * HEADS + head) * 2 * HALF + far, high, inside & is_q)


def gate_heads(x: Tensor, qkv: Tensor, delta: Tensor | None, head_dim: int) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    _gate_heads[(len(x), cdiv(width, 1024))](
        out, x, qkv, delta, qkv.shape[1], width, head_dim, 1024
    )
    return out


@triton.jit
def _gate_heads(
    out: tl.tensor, x: tl.tensor, qkv: tl.tensor, delta: tl.tensor, QKV: tl.constexpr,
    N: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    gate = load_sum(qkv, delta, row * QKV + (n // D + 1) * D + n, n < N)
    tl.store(out + row * N + n, tl.load(x + row * N + n, n < N) * tl.sigmoid(gate), n < N)


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Returns an Activation of x. For gelu, (1 + tanh(y)) / 2 is sigmoid(2y)."""
    if KIND == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    else:
        z = 1.5957691216057308 * (x + 0.044715 * x * x * x) if KIND == "gelu" else x
        return x * tl.sigmoid(z)


def silu_mul(
    gate_up: Tensor,
    delta: Tensor | None,
    activation: Activation | Clamp = "silu",
    rounded: Rounded | None = None,
) -> Tensor:
    inner = gate_up.shape[1] // 2
    out = gate_up.new_empty((len(gate_up), inner))
    if isinstance(activation, Clamp):
        kind, alpha, limit = "clamp", activation.alpha, activation.limit
    else:
        kind, alpha, limit = activation, 0.0, 0.0
    wide = next_power_of_2(inner) if rounded else 1024
    _silu_mul[(len(out), cdiv(inner, wide))](
        out, gate_up, delta, inner, wide, kind, alpha, limit, rounded and rounded.codes,
        rounded and rounded.scales, num_warps=row_warps(wide),
    )  # fmt: skip
    return out


@triton.jit
def _silu_mul(
    out: tl.tensor, gate_up: tl.tensor, delta: tl.tensor, N: tl.constexpr, WIDE: tl.constexpr,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, codes: tl.tensor,
    scales: tl.tensor,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    gate = load_sum(gate_up, delta, row * 2 * N + n, n < N)
    up = load_sum(gate_up, delta, row * 2 * N + N + n, n < N)
    if KIND == "clamp":  # by comparing, since minimum and maximum would hide a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        product = (up + 1) * gate * tl.sigmoid(ALPHA * gate)
    else:
        product = activated(gate, KIND) * up
    tl.store(out + row * N + n, product, n < N)
    if codes is not None:
        store_rounded(codes, scales, row, n, product.to(out.dtype.element_ty), N)


def activate(
    x: Tensor, delta: Tensor | None, activation: Activation, times: Tensor | None = None
) -> Tensor:
    out, stride = torch.empty_like(x), 0 if times is None else times.stride(0)
    _activate[(len(x), cdiv(x.shape[1], 1024))](
        out, x, delta, times, stride, x.shape[1], 1024, activation
    )
    return out


@triton.jit
def _activate(
    out: tl.tensor, x: tl.tensor, delta: tl.tensor, times: tl.tensor, STRIDE: tl.constexpr,
    N: tl.constexpr, WIDE: tl.constexpr, KIND: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    own = activated(load_sum(x, delta, row * N + n, n < N), KIND)
    if times is not None:
        own *= tl.load(times + row * STRIDE + n, n < N, 0.0)
    tl.store(out + row * N + n, own, n < N)
