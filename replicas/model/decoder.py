"""The one decoder that serves every family. A stage runs it with some layers left out."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lorafleet.kernels.layout import PAGE, Norm, Rows, Tiles, cdiv
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.blocks import Attention, PagedAttention
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.rope import Rope
from lorafleet.registry.models.shard_view import ShardView
from lorafleet.registry.models.sites import PER_LAYER_NORM, PER_LAYER_PROJECTION, PER_LAYER_TABLE
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.lora.slot_pool import Mode, SlotPool
from lorafleet.replicas.model import blocks
from lorafleet.replicas.model.projections import ForwardPass, Weights, total
from lorafleet.replicas.model.split_vocabulary import embed_split
from lorafleet.replicas.model.states import States

_ATTENTION_PROGRAMS = 512  # that a card runs at once while it decodes: four on each multiprocessor


@dataclass(frozen=True)
class ImageFeatures:
    """A step's image embeddings, and the coordinates by which RoPE turns each token."""

    coordinates: Tensor  # [tokens, 4], as messages.Coordinates
    features: Tensor  # [tokens, 1 + deep layers, hidden]; read only for an image's tokens


@dataclass
class _Stream:
    """The residual stream, with what the last block left to be done to it.

    That is put off, so that the kernel of the next norm does it all in one pass.
    """

    run: ForwardPass
    residual: Tensor
    gain: float
    added: tuple[Tensor | None, Tensor | None] = (None, None)  # the block's output
    after: Norm | None = None  # on that output
    scalar: Tensor | None = None  # multiplies the sum

    def read(self, norm: str | None = None) -> Tensor:
        """Returns the stream, through the norm at this path if there is one."""
        run, own = self.run, self.run.norm(norm) if norm else None
        if own is None and self.added[0] is None:
            return self.residual
        given = self.residual, *self.added, own, run.rows, run.pool
        add = partial(run.ops.add_norm, *given, self.gain, self.after, self.scalar)
        x = run.rounding(self.residual, self.residual.shape[1], add) if own else add()
        self.added, self.after, self.scalar = (None, None), None, None
        return x


def cache_shape(spec: ModelSpec, pages: int) -> tuple[int, ...]:
    """Returns the shape of the KV cache of one layer of attention."""
    return spec.attention.cache_shape(pages * PAGE)


def _tiles(spec: ModelSpec, ops: Ops, dtype: torch.dtype) -> Tiles:
    """Returns the first attention block's tiles, but with decoding items that fit every block."""
    first = spec.attention
    geometries = {s.mixer.geometry for s in spec.stack if isinstance(s.mixer, PagedAttention)}
    return replace(
        ops.tiles(*first.geometry, dtype),
        decode=min(ops.tiles(*geometry, dtype).decode for geometry in geometries),
        filling=cdiv(_ATTENTION_PROGRAMS * first.geometry[0], first.heads),
    )


class Decoder:
    """A stage's layers with their weights, caches and states. The slot pool's sites say which."""

    def __init__(
        self,
        deployment: Deployment,
        pool: SlotPool,
        ops: Ops,
        positions: int,
        cache_dtype: torch.dtype | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        """A shard gives its own view of the deployment, and its `collectives`."""
        self.collectives, whole = collectives or Collectives(), deployment
        self._own_tokens: range | None = None
        if isinstance(deployment, ShardView):
            whole = deployment.whole
            self._own_tokens = deployment.part.tokens_of(whole.spec.vocab + whole.extra_vocab)
        self.spec, self.ops, self._pool = deployment.spec, ops, pool.view
        self.device, self.dtype = pool.view.table.device, deployment.dtype
        self.layers = sorted({s.layer for s in pool.sites} & set(range(self.spec.layers)))
        self.weights = Weights(deployment, pool, ops)
        self.caches: dict[int, Tensor] = {}
        self._cache_dtype = cache_dtype or self.dtype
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
        axes = vision.rope_axes if vision and vision.merge else None
        self._axes = None if axes is None else torch.tensor(axes, device=self.device)
        self._per_layer_site = pool.index.get(f"{self.spec.prefix}.{PER_LAYER_TABLE}", 0)
        self.tiles = _tiles(self.spec, ops, self.dtype)
        self._heads = max((block.heads for block in self._attention.values()), default=0)
        self._sees_ahead = any(isinstance(m, Attention) and m.whole_images for m in mixers.values())
        self._stand_ins = None
        if self.spec.stand_ins:
            known = torch.arange(whole.spec.vocab + whole.extra_vocab, dtype=torch.int32)
            for token, stand_in in self.spec.stand_ins:
                known[known == token] = stand_in
            self._stand_ins = known.to(self.device)

    def allocate_cache(self, pages: int, window_pages: int | None = None) -> None:
        """Gives each layer of attention its cache. Sliding layers may have a size of their own."""
        self.caches.clear()
        self._cache_at.clear()
        for i, block in self._attention.items():
            if block.kv_from is None:
                own = window_pages if block.window and window_pages else pages
                shape = block.cache_shape(own * PAGE)
                self.caches[i] = torch.empty(shape, dtype=self._cache_dtype, device=self.device)
            source = self.spec.borrowers.get(i, i)
            self._cache_at[block.path(self.spec.layer_path(i))] = self.caches[source]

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
        """Returns a row for each token: the next stage's input, or at the end the head's.

        `touched` has a bit for each site on which the step's adapters may act. `latest` has each
        lane's last sampled token, and `received` is the previous stage's output.
        """
        spec, keys = self.spec, rows.key_work
        rows = replace(
            rows,
            prefill_height=self.tiles.prefill,
            dequantizing=self.weights.dequantizing,
            arrivals=None if keys is None else keys.new_zeros((len(keys), self._heads)),
        )
        run = ForwardPass(
            self.weights,
            self.ops,
            self._pool,
            rows,
            mode,
            touched,
            received.new_empty((len(received), 2, 0)),
            self._side,
            self._cache_at,
            self.states.of_block,
            collectives=self.collectives,
        )
        if sight and self._sees_ahead:
            run = replace(run, ahead=(sight.coordinates[:, 3] - 1).clamp(min=0))
        if self.weights.embedding is None:
            self.collectives.broadcast(received)
            residual, per_layer = (
                received[:, : spec.hidden].contiguous(),
                received[:, spec.hidden :],
            )
        else:
            residual, per_layer = self._embed(run, latest, sight)
        run = replace(run, per_layer=per_layer)
        turned = [replace(run, rotations=self._rotate(t, rows, sight)) for t in self._tables]
        stream = _Stream(run, residual, spec.traits.scales.residual)
        for i in self.layers:
            path, layer, own = spec.layer_path(i), spec.stack[i], run
            if attention := self._attention.get(i):
                own = turned[self._table_of[i]]
                if attention.window and rows.window_pages is not None:
                    own = replace(own, rows=replace(rows, pages=rows.window_pages))
            for before, block, after in layer.sublayers:
                x = stream.read(before and f"{path}.{before}")
                added = blocks.compute(block, own, block.path(path), x)
                stream.added = run.summed(added) if block.partial else added
                stream.after = run.norm(f"{path}.{after}") if after else None
            if layer.scalar:
                stream.scalar = self.weights.constants[f"{path}.{layer.scalar}"]
            if sight and i + 1 < sight.features.shape[1]:
                residual += torch.where(sight.coordinates[:, 3:] > 0, sight.features[:, i + 1], 0)

        if self.weights.head is not None:
            return stream.read(f"{spec.prefix}.{spec.traits.final_norm}")
        return torch.cat([stream.read(), per_layer], 1) if per_layer.numel() else stream.read()

    def _embed(
        self, run: ForwardPass, latest: Tensor, sight: ImageFeatures | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the first layer's input, and each layer's own embeddings, which may be none."""
        assert self.weights.embedding is not None
        spec, rows = self.spec, run.rows
        if self.weights.head is not None:  # the first shard has sampled the latest tokens
            self.collectives.broadcast(latest)
        if self._stand_ins is not None or self._own_tokens:
            tokens = torch.where(rows.tokens < 0, latest[rows.lanes], rows.tokens)
            tokens = tokens if self._stand_ins is None else self._stand_ins[tokens]
            rows = replace(rows, tokens=tokens)
        x = self._look_up(self.weights.embedding, latest, rows, 0)
        if (scale := spec.traits.scales.embedding) != 1:
            x *= scale
        if sight:
            x = torch.where(sight.coordinates[:, 3:] > 0, sight.features[:, 0], x)
        if (table := self.weights.per_layer_table) is None:
            return x, x[:, :0]
        looked_up = self._look_up(table, latest, rows, self._per_layer_site)
        projected = total(run.project(f"{spec.prefix}.{PER_LAYER_PROJECTION}", x))
        normed = run.add_norm(f"{spec.prefix}.{PER_LAYER_NORM}", projected)
        return x, normed.add_(looked_up, alpha=spec.traits.per_layer_width**0.5).mul_(0.5**0.5)

    def _look_up(self, table: Tensor, latest: Tensor, rows: Rows, site: int) -> Tensor:
        def embed(rows: Rows) -> Tensor:
            return self.ops.embed(table, latest, rows, self._pool, site)

        if self._own_tokens is None:
            return embed(rows)
        return embed_split(embed, rows, self._own_tokens, self.collectives)

    def _rotate(self, table: Tensor, rows: Rows, sight: ImageFeatures | None) -> Tensor:
        """Returns each token's cosines and sines. With images, a frequency follows its own axis."""
        if sight is None or self._axes is None:
            return table.index_select(0, rows.positions)
        by_frequency = sight.coordinates.index_select(1, self._axes).long()
        return table.gather(0, by_frequency[:, None].expand(-1, 2, -1))


def _rope_table(rope: Rope, positions: int) -> Tensor:
    """Returns [positions, 2 (cos, sin), frequencies]."""
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies))
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.scale
