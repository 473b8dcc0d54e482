"""Turns final hidden states into a classifier's logits, or into their sum for an embedding."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.registry.models.sites import SCORE
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Chunk, ChunkResult, Failure, Task
from lorafleet.replicas.transfers import download, upload

_NO_SCORE = Failure("adapter_damaged", "The adapter's slot holds no classifier's head.")


def pool_chunks(
    chunks: list[Chunk], ends: list[int], hidden: Tensor, slots: SlotPool
) -> Callable[[list[ChunkResult]], None]:
    """Launches the work for the chunks that pool, and returns what later writes their results.

    `ends` has the row of `hidden` after each chunk's last. Neighbours on one slot go together.
    """
    launched: list[tuple[list[int], Tensor | None]] = []
    pooling = (i for i, chunk in enumerate(chunks) if chunk.pool)
    for (task, slot), run in itertools.groupby(pooling, lambda i: (chunks[i].pool, chunks[i].slot)):
        own = list(run)
        rows = hidden[upload([ends[i] - 1 for i in own], torch.long, hidden.device)].float()
        for row, i in enumerate(own):
            if (count := len(chunks[i].tokens) - chunks[i].score_from) > 1:
                rows[row] = hidden[ends[i] - count : ends[i]].sum(0, dtype=torch.float32)
        if task is Task.EMBED:
            launched.append((own, download(rows)))
        else:
            score = slots.contents[slot].eager.get(SCORE)
            logits = functional.linear(rows, score["weight"].float()) if score else None
            launched.append((own, None if logits is None else download(logits)))

    def fill(results: list[ChunkResult]) -> None:
        for own, values in launched:
            for row, result in enumerate(results[i] for i in own):
                if values is None:
                    result.failure = _NO_SCORE
                else:
                    vector = values.numpy()[row]
                    result.pooled, result.finite = vector.tobytes(), bool(np.isfinite(vector).all())

    return fill
