"""The decoder, built from the registry's list of sites. A stage is one with some sites left out."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import PAGE, Norm, Rows
from lorafleet.kernels.ops import Ops
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.sites import EMBEDDING, FINAL_NORM, HEAD, Site
from lorafleet.replicas.pool import Mode, SlotPool


@dataclass(frozen=True)
class Projection:
    """The sites of one group, side by side in one matrix."""

    weight: Tensor
    bias: Tensor | None
    widths: tuple[int, ...]
    site: int | None  # the first one's place in the pool; None if adapters cannot reach any


class Decoder:
    def __init__(self, deployment: Deployment, pool: SlotPool, ops: Ops, positions: int) -> None:
        self.spec, self.ops, self._pool = deployment.spec, ops, pool.view
        self.device, self.dtype = pool.view.table.device, deployment.dtype
        self.layers = sorted({site.layer for site in pool.sites if site.kind == "linear"})
        self.embedding: Tensor | None = None
        self.head: Tensor | None = None
        self._projections: dict[str, Projection] = {}
        self._norms: dict[str, tuple[Norm, Norm]] = {}  # without and with saved weights
        self._caches: dict[int, Tensor] = {}
        self._side = (
            torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        )

        def read(sites: list[Site], name: str) -> Tensor:
            parts = [deployment.base.read(f"{s.path}.{name}", self.device) for s in sites]
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(self.dtype)

        for group, members in itertools.groupby(pool.sites, lambda site: site.group):
            sites = list(members)
            served = any(site.path in deployment.served for site in sites)
            place = pool.index[sites[0].path] if served else None
            if group == EMBEDDING:
                self.embedding = read(sites, "weight")
            elif group == HEAD:
                shared: Tensor | None = self.embedding if self.spec.tied else None
                self.head = read(sites, "weight") if shared is None else shared
            elif sites[0].kind == "norm":
                weight, eps = read(sites, "weight"), self.spec.norm_eps
                self._norms[group] = Norm(weight, eps), Norm(weight, eps, place)
            else:
                bias = read(sites, "bias") if sites[0].bias else None
                widths = tuple(site.outputs for site in sites)
                self._projections[group] = Projection(read(sites, "weight"), bias, widths, place)

        rope = self.spec.rope
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies))
        self._rotations = (torch.stack([angles.cos(), angles.sin()], 1) * rope.scale).to(
            self.device
        )

    def allocate_cache(self, pages: int) -> None:
        shape = (2, pages * PAGE, self.spec.kv_heads, self.spec.head_dim)
        for layer in self.layers:
            self._caches[layer] = torch.empty(shape, dtype=self.dtype, device=self.device)

    def forward(self, rows: Rows, mode: Mode, latest: Tensor, received: Tensor) -> Tensor:
        """[tokens, hidden]: the next stage's input, or after the last layer the head's."""
        ops, pool = self.ops, self._pool
        residual = (
            received if self.embedding is None else ops.embed(self.embedding, latest, rows, pool, 0)
        )
        x = delta = None

        def norm(path: str) -> Norm:
            return self._norms[path][mode == Mode.EXTENDED]

        def project(path: str, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
            return self._project(self._projections[path], inputs, rows, mode)

        for i in self.layers:
            layer, cache = f"model.layers.{i}", self._caches[i]
            attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
            head_norms = None
            if self.spec.traits.qk_norm:
                head_norms = norm(f"{attention}.q_norm"), norm(f"{attention}.k_norm")

            x = ops.add_norm(residual, x, delta, norm(f"{layer}.input_layernorm"), rows, pool)
            x, delta = project(f"{attention}.qkv_proj", x)
            q = ops.rope_store(x, delta, head_norms, self._rotations, cache, rows, pool)
            x = ops.attend(q, cache, rows, self.spec.traits.windows[i])
            x, delta = project(f"{attention}.o_proj", x)

            x = ops.add_norm(
                residual, x, delta, norm(f"{layer}.post_attention_layernorm"), rows, pool
            )
            x, delta = project(f"{mlp}.gate_up_proj", x)
            x, delta = project(f"{mlp}.down_proj", ops.silu_mul(x, delta))

        if self.head is not None:
            return ops.add_norm(residual, x, delta, norm(FINAL_NORM), rows, pool)
        assert x is not None
        return (residual + (x.float() if delta is None else x.float() + delta)).to(self.dtype)

    def _project(
        self, projection: Projection, x: Tensor, rows: Rows, mode: Mode
    ) -> tuple[Tensor, Tensor | None]:
        """The base's product, and the delta that the next kernel is to add to it."""
        ops, pool, site, widths = self.ops, self._pool, projection.site, projection.widths
        if mode == Mode.BASE or site is None:
            return functional.linear(x, projection.weight, projection.bias), None
        partials, delta = ops.lora_buffers(x, pool, widths)  # owned by the main stream

        def add_lora() -> None:
            ops.shrink(x, partials, rows, pool, site)
            ops.expand(partials, delta, rows, pool, site, widths)

        # A second stream pays only inside a graph; outside, its events cost more than it hides.
        if self._side and torch.cuda.is_current_stream_capturing():
            main = torch.cuda.current_stream()
            self._side.wait_stream(main)
            with torch.cuda.stream(self._side):
                add_lora()
            y = functional.linear(x, projection.weight, projection.bias)
            main.wait_stream(self._side)
        else:
            add_lora()
            y = functional.linear(x, projection.weight, projection.bias)
        if mode == Mode.EXTENDED:
            ops.rescale(y, delta, rows, pool, site, widths)
            return y, None
        return y, delta
