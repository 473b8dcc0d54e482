"""The kernels' twins: each kernel in plain torch, with its equation as its docstring.

They are the CPU path, and the reference that the Triton kernels must equal. Arithmetic is in
float32, rounded once at the end.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels import layout
from lorafleet.kernels.layout import (
    ABSENT,
    FP8_MOST,
    LEAST_SCALE,
    PAGE,
    PLAIN_QKV,
    Activation,
    Clamp,
    Norm,
    Pool,
    Qkv,
    Rounded,
    Rows,
    Tiles,
)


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
    norm: Norm | None,
    rows: Rows,
    pool: Pool,
    gain: float = 1.0,
    first: Norm | None = None,
    scalar: Tensor | None = None,
    rounded: Rounded | None = None,
) -> Tensor:
    """residual = scalar · (residual + gain · first(x + delta)); returns norm(residual)

    Each of scalar, first and norm may be absent. A row that is wider than the weight of `norm` is
    normalised piece by piece. `rounded` gets the result as round_rows gives it.
    """
    if x is not None:
        added = plus(x, delta)
        if first:
            added = rms_norm(added[:, None], first, rows, pool)[:, 0]
        total = residual + gain * added
        residual.copy_(total if scalar is None else total * scalar)
    if norm is None:
        return residual
    pieces = residual.float().unflatten(1, (-1, len(norm.weight)))
    normed = rms_norm(pieces, norm, rows, pool).flatten(1)
    return _and_round(
        (normed if norm.gain == 1 else normed * norm.gain).to(residual.dtype), rounded
    )


def round_rows(x: Tensor, rounded: Rounded) -> None:
    """scales[t] = max |x[t]| / 448, and codes[t] = e4m3(x[t] / scales[t])"""
    rounded.scales.copy_((x.float().abs().amax(1) / FP8_MOST).clamp(min=LEAST_SCALE))
    rounded.codes.copy_(cast(x.float() / rounded.scales[:, None], rounded.codes.dtype))


def _and_round(x: Tensor, rounded: Rounded | None) -> Tensor:
    if rounded:
        round_rows(x, rounded)
    return x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds as a GPU does, on which FP8 stops at its largest value."""
    return (x.clamp(-FP8_MOST, FP8_MOST) if dtype.itemsize == 1 else x).to(dtype)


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
    """Returns rope(norm(q)), and writes rope(norm(k)) and v to each token's place in the cache.

    rotations is [tokens, 2 (cos, sin), F] and turns the first 2F numbers of each head.
    cache is [2, places, kv_heads, head_dim].
    """
    kv_heads, head_dim = cache.shape[2:]
    heads = plus(qkv, delta).view(len(qkv), -1, head_dim)
    queries = heads.shape[1] - (form.parts - 1) * kv_heads
    q = heads[:, : queries : 1 + form.gated]
    k, v = heads[:, queries : queries + kv_heads], heads[:, -kv_heads:]
    if norms:
        q, k = rms_norm(q, norms[0], rows, pool), rms_norm(k, norms[1], rows, pool)
    cos, sin = rotations[:, :, None].unbind(1)

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    if form.parts > 1:
        if norms and form.normed_values:
            v = functional.rms_norm(v, (head_dim,), eps=norms[1].eps)
        own = places(rows.pages, rows.lanes, rows.positions)
        cache[0, own], cache[1, own] = cast(rotate(k), cache.dtype), cast(v, cache.dtype)
    return rotate(q).to(qkv.dtype)


def attend(
    q: Tensor,
    cache: Tensor,
    rows: Rows,
    window: int,
    scale: float | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    """out[t] = softmax(q[t] · Kᵀ · scale) · V, over the last `window` (0: all) places up to t's

    A head's sink is one more score, whose value is zero. Token t also sees the `ahead[t]` places
    after its own, which must be in its chunk.
    """
    out, kv_heads = torch.empty_like(q), cache.shape[2]
    for single, seen, visible in _alike(rows, window):
        own = places(rows.pages, rows.lanes[single, None], seen).flatten()
        keys, values = (
            half.index_select(0, own).float().unflatten(0, seen.shape).transpose(1, 2)
            for half in cache
        )
        queries = q[single].float().unflatten(1, (kv_heads, -1))  # a group as a sequence
        by_group = None if sinks is None else sinks.view(kv_heads, -1, 1)
        mixed = _mix(queries, keys, values, visible[:, None, None], scale, by_group)
        out[single] = mixed.flatten(1, 2).to(q.dtype)
    for first, count in rows.prefill_work.tolist():
        if not count:
            continue
        start, span = int(rows.positions[first]), slice(first, first + count)
        own = rows.positions[span, None]
        last = own if ahead is None else own + ahead[span, None]
        oldest = max(0, start - window + 1) if window else 0
        seen = torch.arange(oldest, int(last.max()) + 1, device=q.device)
        keys, values = cache[:, places(rows.pages, rows.lanes[first], seen)].float().transpose(1, 2)
        visible = (seen <= last) & (own - seen < window) if window else seen <= last
        queries = q[None, span].float().transpose(1, 2)
        by_head = None if sinks is None else sinks[:, None, None]
        mixed = _mix(queries, keys[None], values[None], visible, scale, by_head)
        out[span] = mixed[0].transpose(0, 1)
    return out.flatten(1)


def _mix(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """Torch's attention. A sink becomes a last key of zeros, with its score in the mask."""
    if sinks is not None:
        k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
        mask = torch.where(visible, 0.0, -torch.inf).expand(*q.shape[:3], -1)
        visible = torch.cat([mask, sinks.expand(*q.shape[:3], 1)], 3)
    return functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)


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


def silu_mul(
    gate_up: Tensor,
    delta: Tensor | None,
    activation: Activation | Clamp = "silu",
    rounded: Rounded | None = None,
) -> Tensor:
    """activation(gate) · up, of gate_up + delta; `rounded` gets it as round_rows gives it"""
    gate, up = plus(gate_up, delta).chunk(2, 1)
    if isinstance(activation, Clamp):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        product = torch.mul(up + 1, gate * (activation.alpha * gate).sigmoid())
    else:
        product = _activated(gate, activation) * up
    return _and_round(product.to(gate_up.dtype), rounded)


def activate(
    x: Tensor, delta: Tensor | None, activation: Activation, times: Tensor | None = None
) -> Tensor:
    """activation(x + delta) · times, which may be absent, or some columns of a wider tensor"""
    out = _activated(plus(x, delta), activation)
    return (out if times is None else out * times).to(x.dtype)


def _activated(x: Tensor, activation: Activation) -> Tensor:
    if activation == "relu2":
        return x.relu().square()
    return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")


def penalise(logits: Tensor, seen: Tensor, places: Tensor, penalties: Tensor) -> None:
    """Applies each row of `penalties` in place: those for repetition, frequency and presence.

    A row of `places` has a row of `logits`, one of `seen`, and then drafts that count as generated,
    or -1. `seen` has twice the times that a token was generated, plus 1 if it is in the prompt.
    """
    rows, drafts = places[:, 0], places[:, 2:]
    own, counts = logits[rows], seen[places[:, 1], : logits.shape[1]]
    counts.scatter_add_(1, drafts.clamp(min=0), 2 * (drafts >= 0).int())
    repetition, frequency, presence = penalties.split(1, 1)
    own = torch.where(counts > 0, torch.where(own > 0, own / repetition, own * repetition), own)
    logits[rows] = own - frequency * (counts // 2) - presence * (counts > 1)


def weigh(logits: Tensor, temperature: Tensor) -> Tensor:
    """exp((logits - the row's highest) / temperature). A CPU's exp is slow where it underflows."""
    return (logits - logits.amax(1, keepdim=True)).div_(temperature * math.log(2)).exp2_()


def cutoff(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the least weight that top-k, and then top-p, keep. Weights lie in [0, 1]."""
    ranked, width = weights.sort(1, descending=True).values, weights.shape[1]
    bar = torch.where(top_k < width, ranked.gather(1, top_k.long().clamp(max=width) - 1), 0)
    mass = torch.where(ranked >= bar, ranked, 0).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, ranked.gather(1, last), bar)


def draw(weights: Tensor, bar: Tensor, uniform: Tensor) -> Tensor:
    """[rows]: where the running sum of the weights that reach `bar` passes uniform · total"""
    kept = torch.where(weights >= bar, weights, 0) if bar.any() else weights
    mass = kept.cumsum(1)
    tokens = torch.searchsorted(mass, uniform * mass[:, -1:], right=True)
    tokens = tokens.clamp(max=weights.shape[1] - 1)[:, 0]
    # Rounding can land a draw on a token that was ruled out.
    stray = ~(kept.gather(1, tokens[:, None])[:, 0] > 0)
    tokens[stray] = kept[stray].argmax(1)
    return tokens


def plus(x: Tensor, delta: Tensor | None) -> Tensor:
    """Returns x + delta in float32, where there may be no delta."""
    return x.float() if delta is None else x.float() + delta


def rms_norm(x: Tensor, norm: Norm, rows: Rows, pool: Pool) -> Tensor:
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    return x * scale * norm_weights(norm, rows, pool)[:, None]


def norm_weights(norm: Norm, rows: Rows, pool: Pool) -> Tensor:
    """Returns what a norm multiplies by in float32: one row for all tokens, or one for each."""
    weight = norm.weight[None]
    if norm.site is not None:
        weight = weight.repeat(len(rows.slots), 1)
        for span, (entry,) in runs(rows, pool, norm.site, 1):
            if entry[layout.WEIGHT] != ABSENT:
                weight[span] = part(pool.values, entry[layout.WEIGHT], 1, weight.shape[1])
    return weight.float() + norm.offset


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
