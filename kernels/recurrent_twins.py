"""The twins of the kernels of the gated delta-net and of Mamba-2.

A lane's state is a row of `tails` and of `states`, in float32. A chunk that starts at position 0
never reads it, so a recycled lane needs no clearing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import Gates, Norm, Pool, Rows, Scan
from lorafleet.kernels.twins import norm_weights, plus, rms_norm


def convolve(
    x: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    tails: Tensor,
    rows: Rows,
    bias: Tensor | None = None,
) -> Tensor:
    """out[t] = silu(bias + Σ_j weight[:, j] · (x + delta)[t - width + 1 + j]), in t's sequence

    weight is [channels, width]. tails is [lanes, width - 1, channels], each lane's last inputs.
    x and delta may be the same columns of two wider tensors.
    """
    out, inputs = x.new_zeros(x.shape), plus(x, delta)
    for span, tail in _chunks(rows, tails):
        seen = torch.cat([tail, inputs[span]])
        total = (seen.unfold(0, weight.shape[1], 1) * weight).sum(2)
        out[span] = functional.silu(total if bias is None else total + bias)
        tail.copy_(seen[-len(tail) :])
    return out


def delta_rule(qkv: Tensor, gates: Gates, states: Tensor, rows: Rows) -> Tensor:
    """For each token and value head: S *= decay; S += k ⊗ sigmoid(b) · (v - Sᵀk); out = Sᵀq

    decay is exp(-exp(a_log) · softplus(a + dt_bias)). k has length 1, and q 1 / √(its size).
    states is [lanes, value heads, key size, value size]. Neighbouring heads may share q and k.
    """
    _, heads, key_dim, value_dim = states.shape
    qk, v = qkv.float().tensor_split([-heads * value_dim], 1)
    qk, v = qk.view(len(qkv), 2, -1, key_dim), v.view(len(qkv), heads, 1, value_dim)
    qk = qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // qk.shape[2], 2)[:, :, :, None].unbind(1)
    b, a = plus(gates.zba, gates.delta)[:, -2 * heads :].chunk(2, 1)
    decay = torch.exp(-gates.a_log.exp() * functional.softplus(a + gates.dt_bias))[..., None, None]
    out, beta = torch.zeros_like(v), b.sigmoid()[..., None, None]
    for span, state in _chunks(rows, states):
        for t in range(span.start, span.stop):
            state *= decay[t]
            state.baddbmm_(k[t].mT, beta[t] * (v[t] - k[t] @ state))
            out[t] = q[t] @ state
    return torch.mul(out[:, :, 0], key_dim**-0.5).to(qkv.dtype)


def gated_norm(x: Tensor, gates: Gates, norm: Norm, rows: Rows, pool: Pool) -> Tensor:
    """rms_norm(x) · weight · silu(z), for each head of x"""
    z = plus(gates.zba, gates.delta)[:, : x[0].numel()]
    return (rms_norm(x.float(), norm, rows, pool).flatten(1) * functional.silu(z)).to(x.dtype)


def selective_scan(xbc: Tensor, scan: Scan, states: Tensor, rows: Rows) -> Tensor:
    """For each token and head: S = exp(-exp(a_log) · dt) · S + b ⊗ dt · x; out = Sᵀc + skip · x

    dt is softplus(dt + dt_bias). states is [lanes, heads, state size, head size]. Neighbouring
    heads share the b and c of their group.
    """
    _, heads, state_size, head_dim = states.shape
    x, bc = xbc.float().tensor_split([heads * head_dim], 1)
    x, bc = x.view(len(xbc), heads, 1, head_dim), bc.view(len(xbc), 2, -1, 1, state_size)
    b, c = bc.repeat_interleave(heads // bc.shape[2], 2).unbind(1)
    dt = functional.softplus(plus(scan.dt, scan.delta) + scan.dt_bias)
    decay, added = torch.exp(-scan.a_log.exp() * dt)[..., None, None], dt[..., None, None] * x
    out = x * scan.skip[:, None, None]
    for span, state in _chunks(rows, states):
        for t in range(span.start, span.stop):
            state.mul_(decay[t]).baddbmm_(b[t].mT, added[t])
            out[t] += c[t] @ state
    return out.flatten(1).to(xbc.dtype)


def gate_then_norm(
    x: Tensor, z: Tensor, delta: Tensor | None, norm: Norm, groups: int, rows: Rows, pool: Pool
) -> Tensor:
    """rms_norm(x · silu(z + delta)) · weight, where each of `groups` is normalised alone"""
    gated = (x * functional.silu(plus(z, delta))).unflatten(1, (groups, -1))
    normed = functional.rms_norm(gated, gated.shape[2:], eps=norm.eps).flatten(1)
    return (normed * norm_weights(norm, rows, pool)).to(x.dtype)


def _chunks(rows: Rows, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each sequence's rows, and its lane's state to be changed in place."""
    assert rows.chunk_work is not None
    for first, count in torch.cat([rows.decode_work, rows.chunk_work]).tolist():
        if count:
            state = states[int(rows.lanes[first])]
            yield slice(first, first + count), state if rows.positions[first] else state.zero_()
