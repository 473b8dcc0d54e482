"""The blocks of attention, which keep something of every token in the KV cache."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from lorafleet.kernels.layout import PLAIN_QKV, Qkv, latent_group
from lorafleet.registry.models.blocks.layer import Block, Shape
from lorafleet.registry.models.cuts import Cuts, Shard, by_inputs, by_outputs
from lorafleet.registry.models.rope import Rope
from lorafleet.registry.models.sites import NormStyle, SiteList
from lorafleet.registry.models.traits import Latent


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Block):
    """A block that keeps something of every token in the pages of the KV cache."""

    name: str = "self_attn"
    heads: int
    rope: Rope
    window: int = 0  # 0 sees all earlier tokens
    kv_from: int | None = None  # an earlier layer whose cache it reads, having none of its own
    mixes_tokens: ClassVar[bool] = True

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
    qkv: Qkv = PLAIN_QKV
    sinks: bool = False  # each head has a stored score, which takes a share of the softmax
    whole_images: bool = False  # an image's tokens also see its later ones
    # With (β, L), a query is multiplied by 1 + β · ln(1 + ⌊position / L⌋).
    sharpening: tuple[float, int] | None = None

    def declare(self, sites: SiteList, hidden: int) -> None:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = [("q_proj", queries * (1 + self.qkv.gated)), ("k_proj", keys), ("v_proj", keys)]
        sites.group("qkv_proj", hidden, dict(widths[: self.qkv.parts]), self.qkv_bias, self.fused)
        if self.qk_norm:
            sites.norm("q_norm", queries if self.norm_all_heads else self.head_dim, self.qk_norm)
        if self.qk_norm and self.kv_from is None:
            sites.norm("k_norm", keys if self.norm_all_heads else self.head_dim, self.qk_norm)
        sites.linear("o_proj", queries, hidden, self.o_bias)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        own = shard.heads(self.heads, "attention heads")
        kv = shard.shared_heads(self.kv_heads, "KV heads")
        queries = own, self.heads, self.head_dim * (1 + self.qkv.gated)
        keys = kv, self.kv_heads, self.head_dim
        pieces = dict([("q_proj", queries), ("k_proj", keys), ("v_proj", keys)][: self.qkv.parts])
        cuts = {name: by_outputs(piece) for name, piece in pieces.items()}
        if self.fused:
            cuts = {"qkv_proj": by_outputs(*pieces.values())}
        if self.norm_all_heads:
            cuts |= {"q_norm": by_outputs(queries), "k_norm": by_outputs(keys)}
        if self.sinks:
            cuts["sinks"] = by_outputs((own, self.heads, 1))
        cuts["o_proj"] = by_inputs(own, self.head_dim)
        return replace(self, heads=len(own), kv_heads=len(kv)), cuts

    def constants(self) -> dict[str, Shape]:
        return {"sinks": (self.heads,)} if self.sinks else {}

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

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        """All heads read the compressed vector, so every shard computes and caches all of it."""
        own, latent = shard.heads(self.heads, "attention heads"), self.latent
        queries = by_outputs((own, self.heads, latent.plain_dim + self.rotated_dim))
        return replace(self, heads=len(own)), {
            "q_b_proj" if latent.q_rank else "q_proj": queries,
            "kv_b_proj": by_outputs((own, self.heads, latent.plain_dim + latent.value_dim)),
            "o_proj": by_inputs(own, latent.value_dim),
        }

    def cache_shape(self, tokens: int) -> Shape:
        return (tokens, self.latent.kv_rank + self.rotated_dim)

    @property
    def geometry(self) -> tuple[int, int]:
        return latent_group(self.heads), self.latent.kv_rank
