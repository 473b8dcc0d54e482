"""The kernels' twins: each kernel in plain torch, with its equation as its docstring.

They are the CPU path, and the reference that the Triton kernels must equal. Arithmetic is in
float32, rounded once at the end.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels import layout
from lorafleet.kernels.layout import ABSENT, PAGE, Activation, Norm, Pool, Rows, Tiles


def tiles(group: int, head_dim: int, dtype: torch.dtype) -> Tiles:
    """Returns the sizes of work items for attention of this geometry. Any size suits torch."""
    return Tiles(lora=lambda tokens, few_adapters: 1 << 20, prefill=512)


def lora_partials(x: Tensor, rows: Rows, pool: Pool, sites: int) -> Tensor:
    """Allocates the buffer that `shrink` writes and `expand` reads."""
    return x.new_empty((len(x), sites, 1, pool.max_rank), dtype=torch.float32)


def shrink(x: Tensor, partials: Tensor, rows: Rows, pool: Pool, site: int) -> None:
    """Σ_split partials[t, i, split, :rank] = x[t] · A[slot(t), site + i]ᵀ"""
    for span, entries in runs(rows, pool, site, partials.shape[1]):
        own = x[span].float()
        for entry, out in zip(entries, partials[span, :, 0].unbind(1), strict=True):
            if rank := entry[layout.RANK]:
                a = part(pool.values, entry[layout.A], rank, x.shape[1])
                torch.mm(own, a.float().T, out=out[:, :rank])


def expand(
    partials: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
) -> None:
    """delta[t, columns of i] = (Σ_split partials[t, i, split, :rank]) · B[slot(t), site + i]"""
    lows = partials.sum(2).to(delta.dtype).float().unbind(1)
    outs = delta.split(list(widths), 1)
    for span, entries in runs(rows, pool, site, len(widths)):
        for entry, low, out in zip(entries, lows, outs, strict=True):
            rank = entry[layout.RANK]
            b = part(pool.values, max(entry[layout.B], 0), rank, out.shape[1])
            out[span] = low[span, :rank] @ b.float()


def expand_silu(
    partials: Tensor,
    gate_up: Tensor,
    rows: Rows,
    pool: Pool,
    site: int,
    activation: Activation = "silu",
) -> Tensor:
    """silu_mul of gate_up and of the delta that expand would write"""
    delta = torch.zeros_like(gate_up)
    expand(partials, delta, rows, pool, site, [gate_up.shape[1] // 2] * 2)
    return silu_mul(gate_up, delta, activation)


def rescale(
    y: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
) -> None:
    """y[t] = GAIN · (y[t] + delta[t]) + SHIFT, with those of slot(t), for each site side by side"""
    total = y.float() + delta
    for span, entries in runs(rows, pool, site, len(widths)):
        for entry, out in zip(entries, total[span].split(list(widths), 1), strict=True):
            if entry[layout.GAIN] != ABSENT:
                out *= part(pool.floats, entry[layout.GAIN], 1, out.shape[1])
            if entry[layout.SHIFT] != ABSENT:
                out += part(pool.floats, entry[layout.SHIFT], 1, out.shape[1])
    y.copy_(total)


def embed(weight: Tensor, latest: Tensor, rows: Rows, pool: Pool, site: int) -> Tensor:
    """out[t] = GAIN · (E[token] + A[token] · B), where WEIGHT or ROWS may replace E's row"""
    tokens = torch.where(rows.tokens < 0, latest[rows.lanes], rows.tokens).long()
    hidden = weight.shape[1]
    out = weight[tokens.clamp(max=len(weight) - 1)].float()  # a larger vocabulary has its WEIGHT

    def gather(offset: int, indices: Tensor, width: int) -> Tensor:
        return pool.values[
            offset + indices[:, None] * width + torch.arange(width, device=out.device)
        ].float()

    for span, (entry,) in runs(rows, pool, site, 1):
        if entry[layout.WEIGHT] != ABSENT:
            out[span] = gather(entry[layout.WEIGHT], tokens[span], hidden)
        if entry[layout.ROWS] != ABSENT:
            index = pool.ints[entry[layout.INDEX] + tokens[span]].long()
            out[span][index >= 0] = gather(entry[layout.ROWS], index[index >= 0], hidden)
        if rank := entry[layout.RANK]:
            b = part(pool.values, entry[layout.B], rank, hidden)
            out[span] += gather(entry[layout.A], tokens[span], rank) @ b.float()
        if entry[layout.GAIN] != ABSENT:
            out[span] *= part(pool.floats, entry[layout.GAIN], 1, hidden)
    return out.to(weight.dtype)


def add_norm(
    residual: Tensor,
    x: Tensor | None,
    delta: Tensor | None,
    norm: Norm,
    rows: Rows,
    pool: Pool,
    gain: float = 1.0,
) -> Tensor:
    """residual += gain · (x + delta); returns rms_norm(residual) · weight"""
    if x is not None:
        residual.copy_(residual + gain * plus(x, delta))
    return rms_norm(residual.float()[:, None], norm, rows, pool)[:, 0].to(residual.dtype)


def rope_store(
    qkv: Tensor,
    delta: Tensor | None,
    norms: tuple[Norm, Norm] | None,
    rotations: Tensor,
    cache: Tensor,
    rows: Rows,
    pool: Pool,
    gated: bool = False,
) -> Tensor:
    """Returns rope(norm(q)), and writes rope(norm(k)) and v to each token's place in the cache.

    rotations is [tokens, 2 (cos, sin), F] and turns the first 2F numbers of each head.
    cache is [2, places, kv_heads, head_dim]. If `gated`, each head of q is followed by its gate.
    """
    kv_heads, head_dim = cache.shape[2:]
    heads = plus(qkv, delta).view(len(qkv), -1, head_dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    q = q[:, ::2] if gated else q
    if norms:
        q, k = rms_norm(q, norms[0], rows, pool), rms_norm(k, norms[1], rows, pool)
    cos, sin = rotations[:, :, None].unbind(1)

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(qkv.dtype)

    own = places(rows.pages, rows.lanes, rows.positions)
    cache[0, own], cache[1, own] = rotate(k), v.to(qkv.dtype)
    return rotate(q)


def attend(q: Tensor, cache: Tensor, rows: Rows, window: int, scale: float | None = None) -> Tensor:
    """out[t] = softmax(q[t] · Kᵀ · scale) · V, over the last `window` (0: all) places up to t's"""
    out = torch.empty_like(q)
    for single, seen, visible in _alike(rows, window):
        own = places(rows.pages, rows.lanes[single, None], seen).flatten()
        keys, values = (
            half.index_select(0, own).float().unflatten(0, seen.shape).transpose(1, 2)
            for half in cache
        )
        queries = q[single].float().unflatten(1, (cache.shape[2], -1))  # a group as a sequence
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, visible[:, None, None], scale=scale
        )
        out[single] = mixed.flatten(1, 2).to(q.dtype)
    for first, count in rows.prefill_work.tolist():
        if not count:
            continue
        start, span = int(rows.positions[first]), slice(first, first + count)
        seen = torch.arange(
            max(0, start - window + 1) if window else 0, start + count, device=q.device
        )
        keys, values = cache[:, places(rows.pages, rows.lanes[first], seen)].float().transpose(1, 2)
        age = rows.positions[span, None] - seen
        out[span] = functional.scaled_dot_product_attention(
            q[None, span].float().transpose(1, 2),
            keys[None],
            values[None],
            (age >= 0) & (age < window) if window else age >= 0,
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
    return out.flatten(1)


def gate_heads(x: Tensor, qkv: Tensor, delta: Tensor | None, head_dim: int) -> Tensor:
    """x · sigmoid(gate), where each head's gate follows its query in qkv + delta"""
    gates = plus(qkv, delta)[:, : 2 * x.shape[1]].unflatten(1, (-1, 2, head_dim))[:, :, 1]
    return torch.mul(x, gates.flatten(1).sigmoid()).to(x.dtype)


def _alike(rows: Rows, window: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Groups single tokens by about how many places they see, and yields rows, positions, mask.

    A token that sees fewer is padded with its own position, so it reads no other request's cache.
    """
    classes = defaultdict(list)
    positions = rows.positions.tolist()
    for row, count in rows.decode_work.tolist():
        if count:
            length = min(positions[row] + 1, window) if window else positions[row] + 1
            classes[length.bit_length()].append((row, length))
    for members in classes.values():
        single, lengths = torch.tensor(members, device=rows.pages.device).unbind(1)
        age = torch.arange(max(length for _, length in members), device=single.device)
        visible = age < lengths[:, None]
        yield single, rows.positions[single, None] - age * visible, visible


def silu_mul(gate_up: Tensor, delta: Tensor | None, activation: Activation = "silu") -> Tensor:
    """activation(gate) · up, of gate_up + delta"""
    gate, up = plus(gate_up, delta).chunk(2, 1)
    gate = (
        functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    )
    return (gate * up).to(gate_up.dtype)


def cutoff(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the least weight that top-k, and then top-p, keep. Weights lie in [0, 1]."""
    ranked, width = weights.sort(1, descending=True).values, weights.shape[1]
    bar = torch.where(top_k < width, ranked.gather(1, top_k.long().clamp(max=width) - 1), 0)
    mass = torch.where(ranked >= bar, ranked, 0).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, ranked.gather(1, last), bar)


def draw(weights: Tensor, bar: Tensor, uniform: Tensor) -> Tensor:
    """[rows]: where the running sum of the weights that reach `bar` passes uniform · total"""
    kept = torch.where(weights >= bar, weights, 0)
    mass = kept.cumsum(1)
    tokens = torch.searchsorted(mass, uniform * mass[:, -1:], right=True)
    tokens = tokens.clamp(max=weights.shape[1] - 1)
    # Rounding can land a draw on a token that was ruled out.
    return torch.where(kept.gather(1, tokens)[:, 0] > 0, tokens[:, 0], kept.argmax(1))


def plus(x: Tensor, delta: Tensor | None) -> Tensor:
    """Returns x + delta in float32, where there may be no delta."""
    return x.float() if delta is None else x.float() + delta


def rms_norm(x: Tensor, norm: Norm, rows: Rows, pool: Pool) -> Tensor:
    weight = norm.weight.expand(len(x), -1)
    if norm.site is not None:
        weight = weight.clone()
        for span, (entry,) in runs(rows, pool, norm.site, 1):
            if entry[layout.WEIGHT] != ABSENT:
                weight[span] = part(pool.values, entry[layout.WEIGHT], 1, x.shape[-1])
    return (
        x
        * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
        * (weight[:, None].float() + norm.offset)
    )


def runs(rows: Rows, pool: Pool, site: int, sites: int) -> Iterator[tuple[slice, list[list[int]]]]:
    """Yields each LoRA work item's rows, and its slot's table entries for `sites` from `site`."""
    entries = pool.table[:, site : site + sites].index_select(0, rows.lora_work[:, 2]).tolist()
    for (first, count, _), own in zip(rows.lora_work.tolist(), entries, strict=True):
        if count:
            yield slice(first, first + count), own


def part(arena: Tensor, offset: int, height: int, width: int) -> Tensor:
    """Returns a view of the matrix that starts at `offset` in the slots' arena."""
    return arena.as_strided((height, width), (width, 1), offset)


def places(pages: Tensor, lanes: Tensor, positions: Tensor) -> Tensor:
    """Returns the row of the KV cache that holds each position of each lane."""
    return pages[lanes, positions // PAGE].long() * PAGE + positions % PAGE
