"""How a model divides among the shards of a stage, worked out from its spec alone.

A shard computes a narrower model, with fewer heads and thinner feed-forward blocks, whose sites
have the whole model's paths. Each block ends in one sum over the shards. The embedding and the head
are divided by tokens. Plans and packed files know nothing of this: they are cut as they are loaded.
"""

from dataclasses import dataclass, replace

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.cuts import Cut, Cuts, Indivisible, Shard
from lorafleet.registry.models.sites import Site, list_sites
from lorafleet.registry.models.spec import ModelSpec


@dataclass(frozen=True)
class ShardSpec:
    """What one shard holds of a model. With a single shard, that is the model itself."""

    shard: Shard
    spec: ModelSpec  # with the shard's own blocks, caches, states and number of tokens
    sites: dict[str, Site]  # in their shapes here, by path; only the first shard has the tower's
    cuts: Cuts  # by a site's path, or a constant's name
    tokens: range  # of the base's vocabulary, for which it has the embedding and the head

    def tokens_of(self, vocab: int) -> range:
        """Returns its tokens among an adapter's vocabulary. The last shard takes added ones."""
        stop = vocab if self.shard.is_last else min(self.tokens.stop, vocab)
        return range(min(self.tokens.start, stop), stop)


def divide(spec: ModelSpec, shard: Shard) -> ShardSpec:
    """Returns a shard's part of a model, or raises a SetupError that names the counts that fit."""
    try:
        return _divide(spec, shard)
    except Indivisible as error:
        raise SetupError(
            f"--tensor-parallel-size {shard.count} cannot divide the model's {error}. It can be "
            f"{', '.join(map(str, shard_counts(spec)))}."
        ) from None


def shard_counts(spec: ModelSpec) -> list[int]:
    """Returns every number of shards among which a model can be divided."""

    def fits(count: int) -> bool:
        try:
            _divide(spec, Shard(0, count))
        except Indivisible:
            return False
        return True

    return [count for count in range(1, spec.attention.heads + 1) if fits(count)]


def tokens_by_shard(spec: ModelSpec, count: int) -> list[range]:
    return [Shard(index, count).run_of(spec.vocab, "tokens") for index in range(count)]


def _divide(spec: ModelSpec, shard: Shard) -> ShardSpec:
    if shard.count == 1:
        return ShardSpec(shard, spec, {s.path: s for s in list_sites(spec)}, {}, range(spec.vocab))
    divided = [layer.divide(spec.layer_path(i), shard) for i, layer in enumerate(spec.stack)]
    cuts = {name: cut for _, own in divided for name, cut in own.items()}
    tokens = tokens_by_shard(spec, shard.count)[shard.index]
    narrow = replace(spec, vocab=len(tokens), own_layers=tuple(layer for layer, _ in divided))
    sites = {site.path: site for site in list_sites(narrow) if not (site.tower and shard.index)}
    by_kind = {"embedding": Cut(inputs=tokens), "head": Cut(outputs=(tokens,))}
    cuts |= {path: by_kind[site.kind] for path, site in sites.items() if site.kind in by_kind}
    return ShardSpec(shard, narrow, sites, cuts, tokens)
