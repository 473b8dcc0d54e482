"""How many bytes an adapter takes in each stage's pool, and whether a pool can hold it."""

from collections.abc import Callable, Sequence
from functools import cached_property

from lorafleet.registry.errors import Refusal
from lorafleet.registry.limits import GIB, MIB
from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.shards import divide
from lorafleet.registry.planning.packed import ALIGNMENT
from lorafleet.registry.planning.plan import Plan, Summary


def pool_bytes(gigabytes: float, shards: int) -> int:
    """Returns what each of a stage's shards has of --lora-pool-gb."""
    return int(gigabytes * GIB / shards) // ALIGNMENT * ALIGNMENT


class Footprints:
    """Measures adapters against a pool by bytes, whose size for each stage `pools` returns.

    That is empty if slots have a fixed size, or while a size that goes by memory is unknown.
    """

    def __init__(
        self, deployment: Deployment, shards: int = 1, pools: Callable[[], Sequence[int]] = tuple
    ) -> None:
        self._deployment, self._shards, self.pools = deployment, shards, pools

    def sizes(self, plan: Plan) -> tuple[int, ...]:
        """Returns for each stage the most bytes that any of its shards needs."""
        by_layer = [0] * (self._deployment.spec.layers + 2)
        for module in plan.applied:
            cut = module.rank * self._cut_away.get(module.path, 0)
            # Each of the two factors may then be padded by more than it was.
            by_layer[module.layer + 1] += module.size - max(0, cut // ALIGNMENT - 2) * ALIGNMENT
        stages = self._deployment.stage_layers
        return tuple(sum(by_layer[own.start + 1 : own.stop + 1]) for own in stages)

    def too_large(self, plan: Plan | Summary) -> Refusal | None:
        """Says which pool cannot hold the adapter. A summary shows only its even share of it."""
        if not (pools := self.pools()):
            return None
        sizes = self.sizes(plan) if isinstance(plan, Plan) else self._even_shares(plan)
        for stage, (size, pool) in enumerate(zip(sizes, pools, strict=True)):
            if size > pool:
                return Refusal(
                    "too_large",
                    f"The adapter takes {size / MIB:,.2f} MiB on a device of stage {stage}, whose "
                    f"pool for adapters has {pool / MIB:,.2f}. Train at a lower rank or on fewer "
                    "modules, or ask for a larger --lora-pool-gb.",
                )
        return None

    def _even_shares(self, summary: Summary) -> tuple[int, ...]:
        return tuple(
            sum(size for layer, size in summary.sizes.items() if layer in own) // self._shards
            for own in self._deployment.stage_layers
        )

    @cached_property
    def _cut_away(self) -> dict[str, int]:
        """By a projection's path, the bytes that each shard is spared for each rank of its LoRA."""
        whole, size = self._deployment.sites, self._deployment.dtype.itemsize
        count = self._shards
        parts = [divide(self._deployment.spec, Shard(i, count)) for i in range(count * (count > 1))]
        kept: dict[str, int] = {}
        for site in (site for part in parts for site in part.sites.values()):
            if site.kind in ("linear", "experts"):
                kept[site.path] = max(kept.get(site.path, 0), site.inputs + site.outputs)
        return {
            path: (whole[path].inputs + whole[path].outputs - own)
            * (whole[path].experts or 1)
            * size
            for path, own in kept.items()
        }
