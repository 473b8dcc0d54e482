"""The one decoder that serves every family. A stage runs it with some layers left out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet.kernels.layout import PAGE, Rows
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.replicas.lora.slot_pool import Mode, SlotPool
from lorafleet.replicas.model import blocks
from lorafleet.replicas.model.projections import ForwardPass, Sum, Weights


@dataclass(frozen=True)
class ImageFeatures:
    """A step's image embeddings, and the coordinates by which RoPE turns each token."""

    coordinates: Tensor  # [tokens, 4]: time, height, width, and whether it stands for an image
    features: Tensor  # [tokens, 1 + deep layers, hidden]; read only where it does


def cache_shape(spec: ModelSpec, pages: int) -> tuple[int, ...]:
    """Returns the shape of one layer's KV cache."""
    if latent := spec.traits.latent:
        return (pages * PAGE, latent.kv_rank + spec.head_dim)
    return (2, pages * PAGE, spec.kv_heads, spec.head_dim)


class Decoder:
    """A stage's layers with their weights and KV caches. The slot pool's sites say which."""

    def __init__(self, deployment: Deployment, pool: SlotPool, ops: Ops, positions: int) -> None:
        self.spec, self.ops, self._pool = deployment.spec, ops, pool.view
        self.device, self.dtype = pool.view.table.device, deployment.dtype
        self.layers = sorted({s.layer for s in pool.sites} & set(range(self.spec.layers)))
        self.weights = Weights(deployment, pool)
        self.caches: dict[int, Tensor] = {}
        self._side = (
            torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        )
        rope, vision = self.spec.rope, self.spec.vision
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies))
        self._rotations = (torch.stack([angles.cos(), angles.sin()], 1) * rope.scale).to(
            self.device
        )
        self._axes = torch.tensor(vision.rope_axes if vision else [0], device=self.device)

    def allocate_cache(self, pages: int) -> None:
        for layer in self.layers:
            self.caches[layer] = torch.empty(
                cache_shape(self.spec, pages), dtype=self.dtype, device=self.device
            )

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
        spec, traits, gain = self.spec, self.spec.traits, self.spec.traits.scales.residual
        rotations = self._rotate(rows, sight)
        run = ForwardPass(
            self.weights, self.ops, self._pool, rows, mode, touched, rotations, self._side
        )
        attention = blocks.latent_attention if traits.latent else blocks.attention
        residual = received if self.weights.embedding is None else self._embed(rows, latest, sight)
        added: Sum | None = None
        for i in self.layers:
            layer = f"{spec.prefix}.layers.{i}"
            x = run.add_norm(f"{layer}.input_layernorm", residual, added, gain)
            added = attention(run, spec, f"{layer}.self_attn", x, self.caches[i], traits.windows[i])
            x = run.add_norm(f"{layer}.post_attention_layernorm", residual, added, gain)
            if traits.experts and i in traits.experts.layers:
                added = blocks.mixture(run, traits.experts, f"{layer}.{traits.experts.block}", x)
            else:
                added = blocks.gated(run, f"{layer}.mlp", x)
            if sight and i + 1 < sight.features.shape[1]:
                residual += torch.where(sight.coordinates[:, 3:] > 0, sight.features[:, i + 1], 0)

        if self.weights.head is not None:
            return run.add_norm(f"{spec.prefix}.norm", residual, added, gain)
        assert added is not None
        last = added[0].float() if added[1] is None else added[0].float() + added[1]
        return (residual + gain * last).to(self.dtype)

    def _embed(self, rows: Rows, latest: Tensor, sight: ImageFeatures | None) -> Tensor:
        assert self.weights.embedding is not None
        x = self.ops.embed(self.weights.embedding, latest, rows, self._pool, 0)
        if (scale := self.spec.traits.scales.embedding) != 1:
            x *= scale
        return torch.where(sight.coordinates[:, 3:] > 0, sight.features[:, 0], x) if sight else x

    def _rotate(self, rows: Rows, sight: ImageFeatures | None) -> Tensor:
        """Returns each token's cosines and sines. With images, a frequency follows its own axis."""
        if sight is None:
            return self._rotations.index_select(0, rows.positions)
        by_frequency = sight.coordinates.index_select(1, self._axes).long()
        return self._rotations.gather(0, by_frequency[:, None].expand(-1, 2, -1))
