"""The blocks that work on each token alone: dense ones, and mixtures of experts."""

from dataclasses import dataclass
from typing import ClassVar

from lorafleet.kernels.layout import Activation
from lorafleet.registry.models.blocks.layer import Block, Shape
from lorafleet.registry.models.sites import NormStyle, SiteList
from lorafleet.registry.models.traits import Experts

ROUTER_BIAS = "e_score_correction_bias"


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

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.norm("pre_feedforward_layernorm", hidden, self.norm)
        self.dense.declare(sites.inside(self.dense.name), hidden)
        sites.norm("post_feedforward_layernorm_1", hidden, self.norm)
        sites.linear("router.proj", hidden, self.experts.count)
        sites.norm("pre_feedforward_layernorm_2", hidden, self.norm)
        sites.experts(self.experts, hidden)
        sites.norm("post_feedforward_layernorm_2", hidden, self.norm)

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

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.linear("per_layer_input_gate", hidden, self.width)
        sites.linear("per_layer_projection", self.width, hidden)
