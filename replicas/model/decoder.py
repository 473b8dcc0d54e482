"""The one decoder that serves every family. A stage runs it with some layers left out."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorafleet.kernels.layout import PAGE, Rows
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.blocks import PagedAttention
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.rope import Rope
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.replicas.lora.slot_pool import Mode, SlotPool
from lorafleet.replicas.model import blocks
from lorafleet.replicas.model.projections import ForwardPass, Sum, Weights
from lorafleet.replicas.model.states import States


@dataclass(frozen=True)
class ImageFeatures:
    """A step's image embeddings, and the coordinates by which RoPE turns each token."""

    coordinates: Tensor  # [tokens, 4]: time, height, width, and whether it stands for an image
    features: Tensor  # [tokens, 1 + deep layers, hidden]; read only where it does


def cache_shape(spec: ModelSpec, pages: int) -> tuple[int, ...]:
    """Returns the shape of the KV cache of one layer of attention."""
    return spec.attention.cache_shape(pages * PAGE)


class Decoder:
    """A stage's layers with their weights, caches and states. The slot pool's sites say which."""

    def __init__(self, deployment: Deployment, pool: SlotPool, ops: Ops, positions: int) -> None:
        self.spec, self.ops, self._pool = deployment.spec, ops, pool.view
        self.device, self.dtype = pool.view.table.device, deployment.dtype
        self.layers = sorted({s.layer for s in pool.sites} & set(range(self.spec.layers)))
        self.weights = Weights(deployment, pool)
        self.caches: dict[int, Tensor] = {}
        self._side = (
            torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        )
        self._cache_at: dict[str, Tensor] = {}
        self.allocate_states(0, 0)
        # Each RoPE table is listed once, and a layer finds its own by its place in the list.
        mixers = {i: self.spec.stack[i].mixer for i in self.layers}
        self._attention = {i: m for i, m in mixers.items() if isinstance(m, PagedAttention)}
        ropes = list(dict.fromkeys(block.rope for block in self._attention.values()))
        self._tables = [_rope_table(rope, positions).to(self.device) for rope in ropes]
        self._table_of = {i: ropes.index(block.rope) for i, block in self._attention.items()}
        vision = self.spec.vision
        self._axes = torch.tensor(vision.rope_axes if vision else [0], device=self.device)

    def allocate_cache(self, pages: int, window_pages: int | None = None) -> None:
        """Gives each layer of attention its cache. Sliding layers may have a size of their own."""
        for i, block in self._attention.items():
            own = window_pages if block.window and window_pages else pages
            shape, path = block.cache_shape(own * PAGE), self.spec.layer_path(i)
            self.caches[i] = torch.empty(shape, dtype=self.dtype, device=self.device)
            self._cache_at[f"{path}.{block.name}"] = self.caches[i]

    def allocate_states(self, lanes: int, snapshots: int) -> None:
        self.states = States(self.spec.blocks(self.layers), lanes, snapshots, self.device)

    def forward(
        self,
        rows: Rows,
        mode: Mode,
        touched: int,
        latest: Tensor,
        received: Tensor,
        sight: ImageFeatures | None,
    ) -> Tensor:
        """Returns [tokens, hidden]: the next stage's input, or after the last layer the head's.

        `touched` has a bit for each site on which the step's adapters may act. `latest` has each
        lane's last sampled token, and `received` is the previous stage's output.
        """
        spec, gain = self.spec, self.spec.traits.scales.residual
        unturned = received.new_empty((len(received), 2, 0))
        run = ForwardPass(
            self.weights,
            self.ops,
            self._pool,
            rows,
            mode,
            touched,
            unturned,
            self._side,
            self._cache_at,
            self.states.of_block,
        )
        turned = [replace(run, rotations=self._rotate(t, rows, sight)) for t in self._tables]
        residual = received if self.weights.embedding is None else self._embed(rows, latest, sight)
        added: Sum | None = None
        for i in self.layers:
            layer, own = spec.layer_path(i), run
            if attention := self._attention.get(i):
                own = turned[self._table_of[i]]
                if attention.window and rows.window_pages is not None:
                    own = replace(own, rows=replace(rows, pages=rows.window_pages))
            for before, block, after in spec.stack[i]:
                if before:
                    x = run.add_norm(f"{layer}.{before}", residual, added, gain)
                else:
                    x = residual = self._add(residual, added)
                added = blocks.compute(block, own, f"{layer}.{block.name}", x)
                if after:
                    y, delta = added
                    pending = None if delta is None else (delta, None)
                    added = run.add_norm(f"{layer}.{after}", y, pending), None
            if sight and i + 1 < sight.features.shape[1]:
                residual += torch.where(sight.coordinates[:, 3:] > 0, sight.features[:, i + 1], 0)

        if self.weights.head is not None:
            return run.add_norm(f"{spec.prefix}.norm", residual, added, gain)
        return self._add(residual, added)

    def _add(self, residual: Tensor, added: Sum | None) -> Tensor:
        """Returns the stream with a block's output added, where no norm follows to do that."""
        if added is None:
            return residual
        (y, delta), gain = added, self.spec.traits.scales.residual
        last = y.float() if delta is None else y.float() + delta
        return (residual + gain * last).to(self.dtype)

    def _embed(self, rows: Rows, latest: Tensor, sight: ImageFeatures | None) -> Tensor:
        assert self.weights.embedding is not None
        x = self.ops.embed(self.weights.embedding, latest, rows, self._pool, 0)
        if (scale := self.spec.traits.scales.embedding) != 1:
            x *= scale
        return torch.where(sight.coordinates[:, 3:] > 0, sight.features[:, 0], x) if sight else x

    def _rotate(self, table: Tensor, rows: Rows, sight: ImageFeatures | None) -> Tensor:
        """Returns each token's cosines and sines. With images, a frequency follows its own axis."""
        if sight is None:
            return table.index_select(0, rows.positions)
        by_frequency = sight.coordinates.index_select(1, self._axes).long()
        return table.gather(0, by_frequency[:, None].expand(-1, 2, -1))


def _rope_table(rope: Rope, positions: int) -> Tensor:
    """Returns [positions, 2 (cos, sin), frequencies]."""
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies))
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.scale
