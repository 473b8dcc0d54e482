"""Mamba-2 in Triton. recurrent_twins.py states each kernel's equation.

One program walks a whole chunk, for part of one head. A single token has a kernel that only reads
and writes its state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels import recurrent
from lorafleet.kernels.fused import load_sum, load_weight, norm_entries
from lorafleet.kernels.layout import Norm, Pool, Rows, Scan, cdiv, next_power_of_2
from lorafleet.kernels.recurrent import decays, load_state, softplus
from lorafleet.kernels.tuning import TURING_SHARED_BYTES, shared_bytes

_WIDE = 64  # the columns of a state that one program takes


def selective_scan(xbc: Tensor, scan: Scan, states: Tensor, rows: Rows) -> Tensor:
    assert rows.chunk_work is not None
    _, heads, state_size, head_dim = states.shape
    out = xbc.new_empty((len(xbc), heads * head_dim))
    wide = max(16, min(_WIDE, next_power_of_2(head_dim)))
    chunks, tall = len(rows.chunk_work), 16 if xbc.dtype == torch.float32 else 64
    if shared_bytes(xbc.device) <= TURING_SHARED_BYTES:
        wide, tall = min(wide, 32), 16
    for work, programs, height in (
        (rows.decode_work, len(rows.decode_work), 1),
        (rows.chunk_work, min(chunks, recurrent.CHUNKS_AT_ONCE), tall),
    ):
        if programs:
            _scan[(cdiv(head_dim, wide), heads, programs)](
                work, len(work), out, xbc, scan.dt, scan.delta, scan.a_log, scan.dt_bias, scan.skip,
                states, states.stride(0), rows.positions, rows.lanes, scan.dt.stride(0), heads,
                (xbc.shape[1] - out.shape[1]) // (2 * state_size), state_size,
                max(16, next_power_of_2(state_size)), head_dim, wide, height, num_stages=1,
            )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["items"])
def _scan(
    work: tl.tensor, items: tl.tensor, out: tl.tensor, xbc: tl.tensor, dts: tl.tensor,
    delta: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, skip: tl.tensor, states: tl.tensor,
    stride: tl.tensor, positions: tl.tensor, lanes: tl.tensor, DT_ROW: tl.constexpr,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, PADDED: tl.constexpr,
    P: tl.constexpr, WIDE: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """Takes HEIGHT tokens at a time. Several are matrix products, as in attention with decay."""
    head, item = tl.program_id(1), tl.program_id(2)
    n, d = tl.program_id(0) * WIDE + tl.arange(0, WIDE)[None, :], tl.arange(0, PADDED)[None, :]
    i, count = tl.arange(0, HEIGHT)[:, None], tl.load(work + 2 * item + 1)
    while count > 0:
        first = tl.load(work + 2 * item)
        state, place, inside = load_state(states, stride, positions, lanes, first, n, N, PADDED, P)
        for start in range(0, count, HEIGHT):
            row, live = (first + start + i).to(tl.int64), start + i < count
            token = xbc + row * (HEADS * P + 2 * GROUPS * N)
            x = tl.load(token + head * P + n, live & (n < P), 0.0)
            group = token + HEADS * P + head // (HEADS // GROUPS) * N + d
            b = tl.load(group, live & (d < N), 0.0)
            c = tl.load(group + GROUPS * N, live & (d < N), 0.0)
            dt = softplus(load_sum(dts, delta, row * DT_ROW + head, live) + tl.load(dt_bias + head))
            dt = tl.where(live, dt, 0.0)
            fade = -tl.exp(tl.load(a_log + head)) * dt
            if HEIGHT == 1:
                state = state * tl.exp(fade) + tl.trans(b) * (dt * x)
                mixed = tl.sum(state * tl.trans(c), 0)[None, :]
            else:
                since, between = decays(fade, HEIGHT)
                scores = between * tl.trans(dt) * tl.dot(c, tl.trans(b), input_precision="ieee")
                mixed = tl.exp(since) * tl.dot(c, state.to(c.dtype), input_precision="ieee")
                mixed = tl.dot(scores.to(x.dtype), x, mixed, input_precision="ieee")
                whole = tl.sum(fade)
                added = (x * (tl.exp(whole - since) * dt)).to(b.dtype)
                state = tl.dot(tl.trans(b), added, state * tl.exp(whole), input_precision="ieee")
            mixed += tl.load(skip + head) * x
            tl.store(out + (row * HEADS + head) * P + n, mixed, live & (n < P))
        tl.store(place, state, inside)
        item += tl.num_programs(2)
        count = tl.load(work + 2 * item + 1, item < items, 0)


def gate_then_norm(
    x: Tensor, z: Tensor, delta: Tensor | None, norm: Norm, groups: int, rows: Rows, pool: Pool
) -> Tensor:
    out, size = torch.empty_like(x), x.shape[1] // groups
    _gate_then_norm[(len(x), groups)](
        out, x, z, delta, norm.weight, norm.eps, pool.values, norm_entries(norm, pool),
        pool.table.stride(0), rows.slots, z.stride(0), x.shape[1], size, next_power_of_2(size),
    )  # fmt: skip
    return out


@triton.jit
def _gate_then_norm(
    out: tl.tensor, x: tl.tensor, gates: tl.tensor, delta: tl.tensor, weight: tl.tensor,
    eps: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor, slots: tl.tensor,
    Z_ROW: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED) < SIZE
    n = tl.program_id(1) * SIZE + tl.arange(0, PADDED)
    z = load_sum(gates, delta, row * Z_ROW + n, inside)
    own = tl.load(x + row * WIDTH + n, inside, 0.0) * z * tl.sigmoid(z)
    own *= tl.rsqrt(tl.sum(own * own) / SIZE + eps)
    own *= load_weight(weight, values, table, tl.load(slots + row) * stride, n, inside, 0.0)
    tl.store(out + row * WIDTH + n, own, inside)
