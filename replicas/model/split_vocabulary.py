"""The embedding and the head where each shard holds them for some of the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import Rows
from lorafleet.registry.models.shard_view import ShardView
from lorafleet.registry.models.shards import tokens_by_shard
from lorafleet.registry.models.sites import HEAD
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import Logits
from lorafleet.replicas.model.head import head_logits


def embed_split(
    look_up: Callable[[Rows], Tensor], rows: Rows, own: range, collectives: Collectives
) -> Tensor:
    """Returns every token's embedding, from the shard that has it. `own` are this one's tokens."""
    held = (rows.tokens >= own.start) & (rows.tokens < own.stop)
    x = look_up(replace(rows, tokens=torch.where(held, rows.tokens - own.start, 0)))
    return collectives.all_reduce(torch.where(held[:, None], x, 0))


class SplitHead:
    """One shard's columns of the head. The first shard asks the others for theirs, and samples.

    Which rows need logits depends on when a grammar's mask is ready, so the others cannot tell
    from the step. They are sent the rows.
    """

    def __init__(
        self, view: ShardView, weight: Tensor, pool: SlotPool, collectives: Collectives
    ) -> None:
        self._weight, self._pool, self._collectives = weight, pool, collectives
        self._traits, self._vocab = view.spec.traits, view.whole.spec.vocab
        self._tokens = tokens_by_shard(view.whole.spec, collectives.shard.count)
        self._width = max(len(self._tokens[0]), len(self._tokens[-1]) + view.whole.extra_vocab)

    def logits(self, x: Tensor, slots: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns on the first shard what `head_logits` returns without shards."""
        self._collectives.tell(Logits(list(slots)))
        parts = self._compute(x.contiguous(), slots)
        used = (self._pool.contents[slot] for slot in set(slots))
        vocab = max([self._vocab, *(own.vocab for own in used if HEAD in own.eager)])
        widths = [*map(len, self._tokens[:-1]), vocab - self._tokens[-1].start]
        logits = torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], 1)
        return logits, torch.stack([part[:, -1] for part in parts]).all(0)

    def follow(self, slots: Sequence[int]) -> None:
        """Does another shard's part of a call to `logits`."""
        self._compute(self._weight.new_empty((len(slots), self._weight.shape[1])), slots)

    def _compute(self, x: Tensor, slots: Sequence[int]) -> list[Tensor]:
        """Gathers each shard's logits, padded alike, with a last column for which are finite."""
        x, traits = self._collectives.broadcast(x), self._traits
        logits, finite = head_logits(
            x, slots, self._weight, traits.scales.logits, self._pool, traits.soft_cap
        )
        padded = functional.pad(logits, (0, self._width + 1 - logits.shape[1]), value=-torch.inf)
        padded[:, -1] = finite
        return self._collectives.gather(padded)
