"""What every block has, and how a layer is put together from blocks and norms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from lorafleet.registry.models.cuts import Cuts, Shard, within
from lorafleet.registry.models.sites import NormStyle, Site, SiteList

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """A module of a layer that reads the residual stream, and whose output is added to it."""

    name: str  # within its layer
    mixes_tokens: ClassVar[bool] = False
    nested: ClassVar[bool] = True  # or else its modules lie directly in the layer
    partial: ClassVar[bool] = True  # a shard's output is one term of a sum over the shards

    def path(self, layer: str) -> str:
        """Returns the path that the names of its modules and constants are relative to."""
        return f"{layer}.{self.name}" if self.nested else layer

    @abstractmethod
    def declare(self, sites: SiteList, hidden: int) -> None:
        """Adds its sites in the order in which it computes them."""

    @abstractmethod
    def divide(self, shard: Shard) -> tuple[Self, Cuts]:
        """Returns the smaller block that a shard computes, and how its sites and constants are cut.

        Those without a cut are held whole by every shard.
        """

    @property
    def gates(self) -> tuple[str, ...]:
        """The names of its projections whose few outputs steer the others, as a router's do."""
        return ()

    def constants(self) -> dict[str, Shape]:
        """Returns its tensors that no adapter can change, by name. They are kept in float32."""
        return {}

    def state_shapes(self) -> tuple[Shape, ...]:
        """Returns the float32 tensors that it carries from each token of a request to the next."""
        return ()


class Sublayer(NamedTuple):
    """A block between the names of the norms on its input and on its output, where it has them."""

    before: str | None
    block: Block
    after: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    """One layer. In most, a block that mixes tokens is followed by a feed-forward block."""

    sublayers: tuple[Sublayer, ...]
    scalar: str | None = None  # names a stored number that multiplies the layer's output

    @classmethod
    def of(cls, mixer: Block, feed_forward: Block) -> "LayerSpec":
        """Returns a layer with Llama's two norms."""
        first, second = "input_layernorm", "post_attention_layernorm"
        return cls((Sublayer(first, mixer), Sublayer(second, feed_forward)))

    @property
    def mixer(self) -> Block:
        return self.sublayers[0].block

    @property
    def feed_forward(self) -> Block:
        return self.sublayers[1].block

    def with_mixer(self, **changes: Any) -> "LayerSpec":
        return self.with_sublayer(0, block=replace(self.mixer, **changes))

    def with_feed_forward(self, **changes: Any) -> "LayerSpec":
        return self.with_sublayer(1, block=replace(self.feed_forward, **changes))

    def with_sublayer(self, index: int, **changes: Any) -> "LayerSpec":
        sublayers = list(self.sublayers)
        sublayers[index] = sublayers[index]._replace(**changes)
        return replace(self, sublayers=tuple(sublayers))

    def sites(self, path: str, index: int, hidden: int, style: NormStyle) -> list[Site]:
        sites = SiteList(path, index)
        for before, block, after in self.sublayers:
            if before:
                sites.norm(before, hidden, style)
            block.declare(SiteList(block.path(path), index, block.mixes_tokens, sites.all), hidden)
            if after:
                sites.norm(after, hidden, style)
        return sites.all

    def divide(self, path: str, shard: Shard) -> tuple["LayerSpec", Cuts]:
        """Returns the layer as a shard computes it, and its cuts by their whole names."""
        layer = self
        cuts: Cuts = {}
        for i, (_, block, _) in enumerate(self.sublayers):
            smaller, own = block.divide(shard)
            layer = layer.with_sublayer(i, block=smaller)
            cuts |= within(block.path(path), own)
        return layer, cuts

    def constants(self, path: str) -> dict[str, Shape]:
        """Returns the layer's tensors that belong to no site, by their whole names."""
        found = {
            f"{block.path(path)}.{name}": shape
            for _, block, _ in self.sublayers
            for name, shape in block.constants().items()
        }
        return found | ({f"{path}.{self.scalar}": (1,)} if self.scalar else {})
