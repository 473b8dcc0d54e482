"""Computes logits for the few rows that need them, each with its own adapter and vocabulary."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.registry.models.sites import HEAD
from lorafleet.registry.planning.packed import Part
from lorafleet.replicas.lora.slot_pool import SlotPool


def head_logits(
    x: Tensor,
    slots: Sequence[int],
    weight: Tensor,
    scale: float,
    pool: SlotPool,
    soft_cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns float32 logits, and whether each row is finite.

    Adapters may have vocabularies of different sizes. A token that a row's lacks gets -inf.
    """
    logits = functional.linear(x, weight).float()
    finite = logits.sum(1).isfinite()
    end = 0
    for slot, run in itertools.groupby(slots):
        rows = slice(end, end := end + len(list(run)))
        if parts := pool.contents[slot].eager.get(HEAD):
            own = _adapted(x[rows], logits[rows, : len(weight)], parts)
            finite[rows], vocab = own.sum(1).isfinite(), own.shape[1]
            if vocab > logits.shape[1]:
                logits = functional.pad(logits, (0, vocab - logits.shape[1]), value=-torch.inf)
            logits[rows, :vocab], logits[rows, vocab:] = own, -torch.inf
    if soft_cap:
        logits = torch.where(logits.isinf(), logits, soft_cap * (logits / soft_cap).tanh())
    return (logits if scale == 1 else logits * scale), finite


def _adapted(x: Tensor, base: Tensor, parts: dict[Part, Tensor]) -> Tensor:
    y = functional.linear(x, parts["weight"]).float() if "weight" in parts else base.clone()
    if "rows" in parts:
        y[:, parts["index"]] = functional.linear(x, parts["rows"]).float()
    if "a" in parts:
        y += functional.linear(x, parts["a"]) @ parts["b"]
    if "gain" in parts:
        y *= parts["gain"]
    if "shift" in parts:
        y += parts["shift"]
    return y
