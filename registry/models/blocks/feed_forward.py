"""The blocks that work on each token alone: dense ones, and mixtures of experts."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from lorafleet.kernels.layout import Activation
from lorafleet.registry.models.blocks.layer import Block, Shape
from lorafleet.registry.models.cuts import Cut, Cuts, Shard, by_inputs, by_outputs, within
from lorafleet.registry.models.sites import NormStyle, SiteList
from lorafleet.registry.models.traits import Experts

ROUTER_BIAS = "e_score_correction_bias"
_INNER = "inner features of a feed-forward block"


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Block):
    """The feed-forward block down(activation(gate(x)) · up(x))."""

    name: str = "mlp"
    inner: int
    bias: bool = False
    fused: bool = False  # the model has one module for gate and up
    activation: Activation = "silu"

    def declare(self, sites: SiteList, hidden: int) -> None:
        widths = {"gate_proj": self.inner, "up_proj": self.inner}
        sites.group("gate_up_proj", hidden, widths, self.bias, self.fused)
        sites.linear("down_proj", self.inner, hidden, self.bias)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        own = shard.run_of(self.inner, _INNER)
        cuts = dict.fromkeys(("gate_proj", "up_proj"), by_outputs((own, self.inner, 1)))
        if self.fused:
            cuts = {"gate_up_proj": by_outputs(*[(own, self.inner, 1)] * 2)}
        return replace(self, inner=len(own)), cuts | {"down_proj": by_inputs(own)}


@dataclass(frozen=True, kw_only=True)
class PlainMlp(Block):
    """The feed-forward block down(activation(up(x)))."""

    name: str = "mlp"
    inner: int
    bias: bool = False
    activation: Activation

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.linear("up_proj", hidden, self.inner, self.bias)
        sites.linear("down_proj", self.inner, hidden, self.bias)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        own = shard.run_of(self.inner, _INNER)
        cuts = {"up_proj": by_outputs((own, self.inner, 1)), "down_proj": by_inputs(own)}
        return replace(self, inner=len(own)), cuts


@dataclass(frozen=True, kw_only=True)
class Mixture(Block):
    """Feed-forward blocks of which a router picks a few, and perhaps one for every token."""

    experts: Experts
    shared: GatedMlp | PlainMlp | None = None
    shared_gate: str | None = None  # a projection to one number, whose sigmoid scales `shared`
    latent: int = 0  # the experts' own width, if projections lead into it and out again
    latent_bias: bool = False

    @classmethod
    def of(cls, experts: Experts, shared_bias: bool = False) -> "Mixture":
        shared = GatedMlp(name="shared_experts", inner=experts.shared_inner, bias=shared_bias)
        return cls(name=experts.block, experts=experts, shared=shared if shared.inner else None)

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.linear(self.experts.router, hidden, self.experts.count, self.experts.bias)
        if self.latent:
            sites.linear("fc1_latent_proj", hidden, self.latent, self.latent_bias)
        sites.experts(self.experts, self.latent or hidden)
        if self.latent:
            sites.linear("fc2_latent_proj", self.latent, hidden, self.latent_bias)
        if self.shared:
            self.shared.declare(sites.inside(self.shared.name), hidden)
        if self.shared_gate:
            sites.linear(self.shared_gate, hidden, 1)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        (experts, cuts), shared = _divide_experts(self.experts, shard), self.shared
        if shared:
            shared, own = shared.divide(shard)
            cuts |= within(shared.name, own)
        if self.latent:  # it is linear, so each shard can apply it to its own term
            cuts["fc2_latent_proj"] = Cut(partial=True)
        return replace(self, experts=experts, shared=shared), cuts

    @property
    def gates(self) -> tuple[str, ...]:
        return self.experts.router, *filter(None, [self.shared_gate])

    def constants(self) -> dict[str, Shape]:
        experts = self.experts
        return {f"{experts.router}.{ROUTER_BIAS}": (experts.count,)} if experts.sigmoid else {}


@dataclass(frozen=True, kw_only=True)
class MlpBesideExperts(Block):
    """Gemma 4's sum of a dense block and of experts, each between norms of its own.

    It reads the residual stream as it is, because the router has a third norm.
    """

    name: str = "experts"
    dense: GatedMlp
    experts: Experts
    norm: NormStyle
    hidden: int
    nested: ClassVar[bool] = False
    partial: ClassVar[bool] = False  # it sums over the shards itself, before its last norms

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.norm("pre_feedforward_layernorm", hidden, self.norm)
        self.dense.declare(sites.inside(self.dense.name), hidden)
        sites.norm("post_feedforward_layernorm_1", hidden, self.norm)
        sites.linear("router.proj", hidden, self.experts.count)
        sites.norm("pre_feedforward_layernorm_2", hidden, self.norm)
        sites.experts(self.experts, hidden)
        sites.norm("post_feedforward_layernorm_2", hidden, self.norm)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        experts, cuts = _divide_experts(self.experts, shard)
        dense, own = self.dense.divide(shard)
        return replace(self, experts=experts, dense=dense), cuts | within(dense.name, own)

    @property
    def gates(self) -> tuple[str, ...]:
        return ("router.proj",)

    def constants(self) -> dict[str, Shape]:
        return {"router.scale": (self.hidden,), "router.per_expert_scale": (self.experts.count,)}


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Block):
    """Gemma 4's way of giving a layer its own small embedding of the token, through a gate."""

    name: str = "per_layer_input"
    layer: int
    width: int
    activation: Activation
    nested: ClassVar[bool] = False
    partial: ClassVar[bool] = False

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.linear("per_layer_input_gate", hidden, self.width)
        sites.linear("per_layer_projection", self.width, hidden)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        """It is so small that a sum over the shards would take longer than computing all of it."""
        return self, {}


def _divide_experts(experts: Experts, shard: Shard) -> tuple[Experts, Cuts]:
    """Gives a shard a part of every expert, so that all have equal work whichever are chosen."""
    own = shard.run_of(experts.inner, "inner features of an expert")
    first = by_outputs(*[(own, experts.inner, 1)] * (1 + experts.gated))
    cuts = {experts.first: first, "down_proj": by_inputs(own)}
    return replace(experts, inner=len(own)), within("experts", cuts)
