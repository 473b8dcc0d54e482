"""The blocks that carry a state of fixed size from token to token, in place of a KV cache."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from lorafleet.registry.models.blocks.layer import Block, Shape
from lorafleet.registry.models.cuts import Cuts, Shard, by_inputs, by_outputs
from lorafleet.registry.models.sites import NormStyle, SiteList


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    """A gated delta-net, which keeps a matrix for each value head."""

    name: str = "linear_attn"
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    norm: NormStyle
    mixes_tokens: ClassVar[bool] = True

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

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        own = shard.heads(self.value_heads, "value heads of the delta-net")
        read = shard.shared_heads(self.key_heads, "key heads of the delta-net")
        keys, values = (read, self.key_heads, self.key_dim), (own, self.value_heads, self.value_dim)
        by_head = ("in_proj_b", "in_proj_a", "A_log", "dt_bias")
        return replace(self, key_heads=len(read), value_heads=len(own)), {
            **dict.fromkeys(("in_proj_q", "in_proj_k"), by_outputs(keys)),
            **dict.fromkeys(("in_proj_v", "in_proj_z"), by_outputs(values)),
            **dict.fromkeys(by_head, by_outputs((own, self.value_heads, 1))),
            "conv1d.weight": by_outputs(keys, keys, values),
            "out_proj": by_inputs(own, self.value_dim),
        }

    @property
    def gates(self) -> tuple[str, ...]:
        return "in_proj_b", "in_proj_a"

    def constants(self) -> dict[str, Shape]:
        each_head, taps = (self.value_heads,), (self.channels, 1, self.conv_width)
        return {"conv1d.weight": taps, "A_log": each_head, "dt_bias": each_head}

    def state_shapes(self) -> tuple[Shape, ...]:
        tail = (self.conv_width - 1, self.channels)
        return tail, (self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Block):
    """A selective state space, which keeps a matrix for each head."""

    name: str = "mixer"
    heads: int
    head_dim: int
    state_size: int
    groups: int  # of heads, which share their b and c and are normalised together
    conv_width: int
    conv_bias: bool
    bias: bool
    norm: NormStyle
    group_shards: int = 1  # that hold the heads of one group between them
    mixes_tokens: ClassVar[bool] = True

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of x, b and c together, which pass through the convolution."""
        return self.inner + 2 * self.groups * self.state_size

    def declare(self, sites: SiteList, hidden: int) -> None:
        sites.linear("in_proj", hidden, self.inner + self.channels + self.heads, self.bias)
        sites.norm("norm", self.inner, self.norm)
        sites.linear("out_proj", self.inner, hidden, self.bias)

    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        own = shard.heads(self.heads, "heads of Mamba-2")
        groups = shard.shared_heads(self.groups, "groups of Mamba-2")
        x, bc = (own, self.heads, self.head_dim), (groups, self.groups, self.state_size)
        dt, together = (own, self.heads, 1), max(1, shard.count // self.groups)
        convolution = ["conv1d.weight", *["conv1d.bias"] * self.conv_bias]
        return replace(self, heads=len(own), groups=len(groups), group_shards=together), {
            **dict.fromkeys(("A_log", "dt_bias", "D"), by_outputs(dt)),
            **dict.fromkeys(convolution, by_outputs(x, bc, bc)),
            "in_proj": by_outputs(x, x, bc, bc, dt),
            "norm": by_outputs(x),
            "out_proj": by_inputs(own, self.head_dim),
        }

    def constants(self) -> dict[str, Shape]:
        found: dict[str, Shape] = dict.fromkeys(("A_log", "dt_bias", "D"), (self.heads,))
        found["conv1d.weight"] = (self.channels, 1, self.conv_width)
        return found | ({"conv1d.bias": (self.channels,)} if self.conv_bias else {})

    def state_shapes(self) -> tuple[Shape, ...]:
        return (self.conv_width - 1, self.channels), (self.heads, self.state_size, self.head_dim)
