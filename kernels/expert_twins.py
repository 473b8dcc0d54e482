"""The twins of the experts' kernels. Pair p is token p // chosen, with its choice p % chosen."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels import layout
from lorafleet.kernels.layout import Pool, Routes, Routing, Rows
from lorafleet.kernels.twins import part, plus


def route(logits: Tensor, delta: Tensor | None, routing: Routing, rows: Rows) -> Routes:
    """Each token's best experts within its best groups, and the pairs sorted by expert"""
    x, count = plus(logits, delta), logits.shape[1]
    scores = x.softmax(1) if routing.bias is None else x.sigmoid()
    merit = (scores if routing.bias is None else scores + routing.bias).nan_to_num(-1e30)
    if routing.groups > 1:
        grouped = merit.unflatten(1, (routing.groups, -1))
        standing = grouped.topk(1 if routing.bias is None else 2).values.sum(2)
        losers = standing.topk(routing.groups - routing.groups_chosen, largest=False).indices
        merit = grouped.scatter(
            1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf
        ).flatten(1)
    experts = merit.topk(routing.chosen).indices
    weights = scores.gather(1, experts)
    if routing.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if routing.gains is not None:
        weights = weights * routing.gains[experts]
    experts[rows.lanes == len(rows.pages) - 1] = count  # padding goes to no expert
    order, counts = (
        experts.flatten().argsort(stable=True),
        experts.flatten().bincount(minlength=count),
    )
    return Routes(experts.int(), weights * routing.scale, order.int(), counts[:count].int())


def expert_matmul(x: Tensor, weight: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
    """out[p] = x[p] · weightᵀ + bias, of p's expert. x has a row for each token, or each pair."""
    out = x.new_empty((len(routes.order), weight.shape[1]))
    for expert, pairs in _by_expert(routes):
        own = None if bias is None else bias[expert]
        out[pairs] = functional.linear(x[pairs // (len(out) // len(x))], weight[expert], own)
    return out


def expert_lora(
    x: Tensor, delta: Tensor, routes: Routes, rows: Rows, pool: Pool, site: int
) -> None:
    """delta[p, half h] = x[p] · A[h · SPLIT :][:rank]ᵀ · B[:, half h], of its slot and expert"""
    inputs, outputs = x.shape[1], delta.shape[1]
    delta.zero_()
    for expert, pairs in _by_expert(routes):
        slots = rows.slots[pairs // routes.experts.shape[1]]
        for slot in slots.unique().tolist():
            entry, own = pool.table[slot, site].tolist(), pairs[slots == slot]
            if rank := entry[layout.RANK]:
                split = entry[layout.SPLIT]
                a = part(
                    pool.values,
                    entry[layout.A] + expert * (rank + split) * inputs,
                    rank + split,
                    inputs,
                )
                b = part(pool.values, entry[layout.B] + expert * rank * outputs, rank, outputs)
                low = x[own // (len(delta) // len(x))] @ a.T
                halves = b.chunk(2, 1)
                delta[own] = torch.cat([low[:, :rank] @ halves[0], low[:, split:] @ halves[1]], 1)


def combine(
    y: Tensor,
    delta: Tensor | None,
    routes: Routes,
    shared: Tensor | None,
    shared_delta: Tensor | None,
    gate: Tensor | None = None,
    gate_delta: Tensor | None = None,
) -> Tensor:
    """out[t] = Σ weight(p) · (y[p] + delta[p]) over its pairs, + shared[t] + shared_delta[t]

    With a gate, the last two are multiplied by sigmoid(gate[t] + gate_delta[t]).
    """
    total: Tensor = (
        plus(y, delta).unflatten(0, routes.weights.shape) * routes.weights[..., None]
    ).sum(1)
    if shared is not None:
        common = plus(shared, shared_delta)
        total = total + (common if gate is None else common * plus(gate, gate_delta).sigmoid())
    return total.to(y.dtype)


def _by_expert(routes: Routes) -> Iterator[tuple[int, Tensor]]:
    counts = routes.counts.tolist()
    runs = routes.order[: sum(counts)].long().split(counts)
    return ((expert, pairs) for expert, pairs in enumerate(runs) if len(pairs))
