"""The words in which a block says how it divides among the shards of a stage."""

from dataclasses import dataclass

from lorafleet.kernels.layout import cdiv

Spans = tuple[range, ...]  # pieces of one axis, which a shard lays side by side

_UNITS = (128, 64, 32, 16)  # the groups of quantised weights, down to the least that kernels take
_UNEVEN = 1.125  # the most that a larger unit may add to the widest shard


class Indivisible(ValueError):
    """Some part of a model cannot be divided among so many shards."""


@dataclass(frozen=True)
class Shard:
    """One of the `count` processes that compute a stage together. The first leads them."""

    index: int = 0
    count: int = 1

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def name(self, stage: int) -> str:
        """Returns what messages call it. The first shard speaks for its stage."""
        return f"Shard {self.index} of stage {stage}" if self.index else f"Stage {stage}"

    def heads(self, total: int, what: str) -> range:
        """Returns its equal share of some heads."""
        if total % self.count:
            raise Indivisible(f"{total} {what}")
        each = total // self.count
        return range(self.index * each, (self.index + 1) * each)

    def shared_heads(self, total: int, what: str) -> range:
        """Likewise for heads that others read. If they are too few, several shards hold each."""
        if self.count % total:
            return self.heads(total, what)
        own = self.index // (self.count // total)
        return range(own, own + 1)

    def run_of(self, total: int, what: str) -> range:
        """Returns its share of a width that can be cut anywhere, such as a feed-forward block's.

        The shares may differ a little, so that they end where a quantised weight's groups do.
        """
        unit = 2  # the kernel for experts' adapters takes its outputs in two halves
        if total >= _UNITS[-1] * self.count:
            even = (u for u in _UNITS if cdiv(total, u * self.count) * u <= self._most(total))
            unit = next(even, _UNITS[-1])
        each, odd = divmod(cdiv(total, unit), self.count)
        if not each:
            raise Indivisible(f"{total} {what}")
        start, stop = (unit * (i * each + min(i, odd)) for i in (self.index, self.index + 1))
        return range(start, min(stop, total))

    def _most(self, total: int) -> float:
        return _UNEVEN * total / self.count


@dataclass(frozen=True)
class Cut:
    """What a shard holds of one site or constant. An axis that is not named is held whole.

    The outputs of a constant or a norm are its first axis. A `partial` result is one term of a
    sum over the shards, so only the first shard adds a bias to it.
    """

    outputs: Spans = ()
    inputs: range | None = None
    partial: bool = False


Cuts = dict[str, Cut]


def by_outputs(*pieces: tuple[range, int, int]) -> Cut:
    """Cuts outputs that lie side by side: each is some heads, of so many, of such a size."""
    spans, start = [], 0
    for own, total, size in pieces:
        spans.append(range(start + own.start * size, start + own.stop * size))
        start += total * size
    return Cut(outputs=tuple(spans))


def by_inputs(own: range, size: int = 1) -> Cut:
    """Cuts the inputs of the projection that ends a block."""
    return Cut(inputs=range(own.start * size, own.stop * size), partial=True)


def within(path: str, cuts: Cuts) -> Cuts:
    return {f"{path}.{name}": cut for name, cut in cuts.items()}
