"""The kinds of block that layers are made of. Each declares its sites and what it caches.

A block is plain data, so that the planner can read it. replicas/model/blocks.py has the function
that computes each kind.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lorafleet.kernels.layout import Activation, latent_group
from lorafleet.registry.models.rope import Rope
from lorafleet.registry.models.sites import NormStyle, Site, SiteList
from lorafleet.registry.models.traits import Experts, Latent

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """A module of a layer that reads the residual stream, and whose output is added to it."""

    name: str  # within its layer

    @abstractmethod
    def declare(self, sites: SiteList, hidden: int) -> None:
        """Adds its sites in the order in which it computes them."""

    def constants(self) -> dict[str, Shape]:
        """Returns its tensors that no adapter can change, by name. They are kept in float32."""
        return {}

    def state_shapes(self) -> tuple[Shape, ...]:
        """Returns the float32 tensors that it carries from each token of a request to the next."""
        return ()

    def working_bytes(self, hidden: int, itemsize: int) -> int:
        """Returns the space that it needs for each token of a step, beyond a dense layer's."""
        return 0


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Block):
    """A block that keeps something of every token in the pages of the KV cache."""

    name: str = "self_attn"
    heads: int
    rope: Rope
    window: int = 0  # 0 sees all earlier tokens

    @abstractmethod
    def cache_shape(self, tokens: int) -> Shape: ...

    @property
    @abstractmethod
    def geometry(self) -> tuple[int, int]:
        """How many heads the attention kernel computes together, and their width."""


@dataclass(frozen=True, kw_only=True)
class Attention(PagedAttention):
    """Grouped-query attention."""

    kv_heads: int
    head_dim: int
    scale: float | None = None  # by default 1 / sqrt(head_dim)
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: NormStyle | None = None
    norm_all_heads: bool = False  # q and k are each normalised as one vector, and not by head
    fused: bool = False  # the model has one module for q, k and v
    gated: bool = False  # q_proj also gives each head a gate, whose sigmoid scales its output
    # With (β, L), a query is multiplied by 1 + β · ln(1 + ⌊position / L⌋).
    sharpening: tuple[float, int] | None = None

    def declare(self, sites: SiteList, hidden: int) -> None:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q_proj": queries * (1 + self.gated), "k_proj": keys, "v_proj": keys}
        sites.group("qkv_proj", hidden, widths, self.qkv_bias, self.fused)
        if self.qk_norm:
            sites.norm("q_norm", queries if self.norm_all_heads else self.head_dim, self.qk_norm)
            sites.norm("k_norm", keys if self.norm_all_heads else self.head_dim, self.qk_norm)
        sites.linear("o_proj", queries, hidden, self.o_bias)

    def cache_shape(self, tokens: int) -> Shape:
        return (2, tokens, self.kv_heads, self.head_dim)

    @property
    def geometry(self) -> tuple[int, int]:
        return self.heads // self.kv_heads, self.head_dim


@dataclass(frozen=True, kw_only=True)
class LatentAttention(PagedAttention):
    """DeepSeek's attention, which caches one compressed vector and one rotated key a token."""

    latent: Latent
    rotated_dim: int
    scale: float
    bias: bool = False

    def declare(self, sites: SiteList, hidden: int) -> None:
        latent, style = self.latent, NormStyle(1e-6)  # transformers ignores the config's here
        queries = self.heads * (latent.plain_dim + self.rotated_dim)
        if latent.q_rank:
            sites.linear("q_a_proj", hidden, latent.q_rank, self.bias)
            sites.norm("q_a_layernorm", latent.q_rank, style)
            sites.linear("q_b_proj", latent.q_rank, queries)
        else:
            sites.linear("q_proj", hidden, queries)
        sites.linear("kv_a_proj_with_mqa", hidden, latent.kv_rank + self.rotated_dim, self.bias)
        sites.norm("kv_a_layernorm", latent.kv_rank, style)
        expanded = self.heads * (latent.plain_dim + latent.value_dim)
        sites.linear("kv_b_proj", latent.kv_rank, expanded)
        sites.linear("o_proj", self.heads * latent.value_dim, hidden, self.bias)

    def cache_shape(self, tokens: int) -> Shape:
        return (tokens, self.latent.kv_rank + self.rotated_dim)

    @property
    def geometry(self) -> tuple[int, int]:
        return latent_group(self.heads), self.latent.kv_rank

    def working_bytes(self, hidden: int, itemsize: int) -> int:
        return self.heads * (8 + 3 * itemsize) * self.latent.kv_rank


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    """A gated delta-net, which keeps a matrix for each value head in place of a KV cache."""

    name: str = "linear_attn"
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm: NormStyle

    @property
    def channels(self) -> int:
        """The width of q, k and v together, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def declare(self, sites: SiteList, hidden: int) -> None:
        heads, keys = self.value_heads, self.key_heads * self.key_dim
        values = heads * self.value_dim
        qkv = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values}
        gates = {"in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        sites.slices("in_proj_qkv", hidden, qkv)
        sites.group("in_proj_zba", hidden, gates)
        sites.norm("norm", self.value_dim, self.norm)
        sites.linear("out_proj", values, hidden)

    def constants(self) -> dict[str, Shape]:
        each_head, taps = (self.value_heads,), (self.channels, 1, self.conv_width)
        return {"conv1d.weight": taps, "A_log": each_head, "dt_bias": each_head}

    def state_shapes(self) -> tuple[Shape, ...]:
        tail = (self.conv_width - 1, self.channels)
        return tail, (self.value_heads, self.key_dim, self.value_dim)

    def working_bytes(self, hidden: int, itemsize: int) -> int:
        return itemsize * (3 * self.channels + 4 * self.value_heads * self.value_dim)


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


ROUTER_BIAS = "e_score_correction_bias"


@dataclass(frozen=True, kw_only=True)
class Mixture(Block):
    """Gated feed-forward blocks of which a router picks a few, and perhaps one for every token."""

    experts: Experts
    shared: GatedMlp | None = None
    shared_gate: str | None = None  # a projection to one number, whose sigmoid scales `shared`

    @classmethod
    def of(cls, experts: Experts, shared_bias: bool = False) -> "Mixture":
        shared = GatedMlp(name="shared_experts", inner=experts.shared_inner, bias=shared_bias)
        return cls(name=experts.block, experts=experts, shared=shared if shared.inner else None)

    def declare(self, sites: SiteList, hidden: int) -> None:
        count, inner = self.experts.count, self.experts.inner
        sites.linear(self.experts.router, hidden, count)
        sites.experts("gate_up_proj", count, hidden, 2 * inner, halves=2)
        sites.experts("down_proj", count, inner, hidden)
        if self.shared:
            self.shared.declare(sites.inside(self.shared.name), hidden)
        if self.shared_gate:
            sites.linear(self.shared_gate, hidden, 1)

    def constants(self) -> dict[str, Shape]:
        experts = self.experts
        return {f"{experts.router}.{ROUTER_BIAS}": (experts.count,)} if experts.sigmoid else {}

    def working_bytes(self, hidden: int, itemsize: int) -> int:
        return self.experts.chosen * itemsize * (5 * self.experts.inner + 2 * hidden)


@dataclass(frozen=True)
class LayerSpec:
    """One layer: a block that mixes tokens, then one that works on each token alone.

    `before` names the norm on each block's input, and `after` the norm on its output, if any.
    """

    mixer: Block
    feed_forward: Block
    before: tuple[str | None, str | None] = ("input_layernorm", "post_attention_layernorm")
    after: tuple[str | None, str | None] = (None, None)

    def __iter__(self) -> Iterator[tuple[str | None, Block, str | None]]:
        """Yields each block between the names of its norms."""
        return zip(self.before, (self.mixer, self.feed_forward), self.after, strict=True)

    def with_mixer(self, **changes: Any) -> "LayerSpec":
        return replace(self, mixer=replace(self.mixer, **changes))

    def with_feed_forward(self, **changes: Any) -> "LayerSpec":
        return replace(self, feed_forward=replace(self.feed_forward, **changes))

    def sites(self, path: str, index: int, hidden: int, style: NormStyle) -> list[Site]:
        sites = SiteList(path, index)
        for before, block, after in self:
            if before:
                sites.norm(before, hidden, style)
            block.declare(sites.inside(block.name, in_attention=block is self.mixer), hidden)
            if after:
                sites.norm(after, hidden, style)
        return sites.all
