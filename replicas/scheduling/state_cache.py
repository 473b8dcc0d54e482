"""The cache of a recurrent model, whose prefixes are reused from snapshots of a lane's state.

A state cannot be turned back, so cached pages help only up to a position that has a snapshot. A
request leaves one at the last page border of its prompt, for its other choices and its next turn.
It leaves another where its prompt parts from the cached pages, which is where a system prompt ends.
"""

from typing import TYPE_CHECKING

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Chunk
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.kv_pages import PagePool

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence


class StateHold:
    """How far a lane's state has come, and the snapshots that its request starts from or leaves."""

    def __init__(self, reached: int, resumed: list[int], leaves: dict[int, int]) -> None:
        self.start = self.reached = reached  # tokens that steps have been told to put through it
        self.resumed = resumed  # the snapshot that it starts from, if any, until that is copied
        self.leaves = leaves  # by rising position, until each is known to be sound

    def until_snapshot(self, count: int) -> int:
        """Shortens a count of tokens, so that a chunk ends where a snapshot is due."""
        return min([count, *(end - self.reached for end in self.leaves if end > self.reached)])

    def send(self, chunk: Chunk) -> None:
        """Writes into a chunk what the stages must do with the state, before and after it."""
        end = chunk.start + len(chunk.tokens)
        chunk.repeat = end == self.reached
        if self.resumed and self.reached == self.start:
            chunk.restore = self.resumed[0]
        chunk.save, self.reached = self.leaves.get(end, 0), end


class StateCache(KvCache):
    """A KvCache that also hands out snapshots. They are pooled and reused just as pages are."""

    def __init__(self, pool: PagePool, reuse_prefixes: bool, snapshots: int) -> None:
        super().__init__(pool, reuse_prefixes)
        self._snapshots = PagePool(snapshots + 1)

    def acquire(self, sequence: "Sequence", running: int) -> bool:
        hold, pool, hashes = sequence.cache, self._snapshots, self._hashes(sequence)
        if self._still_short(sequence, running):
            return False
        parting = self._cached(sequence)  # before its own pages push those out
        if not super().acquire(sequence, running):
            return False
        start = hold.committed // PAGE
        resumed, leaves = pool.reuse([hashes[start]] if start else []), {}
        last = 0 if sequence.alone else min(len(hashes) - 1, (len(sequence.tokens) - 1) // PAGE)
        for border in (last, parting):
            new = border > start and border * PAGE not in leaves and not pool.has(hashes[border])
            if new and pool.free and sequence.prompt.cuts_around(border * PAGE)[1] == border * PAGE:
                [leaves[border * PAGE]] = pool.take(1)
        hold.state = StateHold(hold.committed, resumed, dict(sorted(leaves.items())))
        return True

    def commit(self, sequence: "Sequence") -> None:
        super().commit(sequence)
        state, hashes = sequence.cache.state, sequence.cache.hashes
        assert state is not None
        done, state.resumed = state.resumed, []
        for end in [end for end in state.leaves if end <= sequence.sound]:
            done.append(state.leaves.pop(end))
            self._snapshots.publish(done[-1], hashes[end // PAGE])
        self._snapshots.release(done)

    def release(self, sequence: "Sequence") -> None:
        super().release(sequence)
        if state := sequence.cache.state:
            self._snapshots.release([*state.resumed, *state.leaves.values()])
        sequence.cache.state = None

    def _reusable_pages(self, sequence: "Sequence") -> int:
        hashes, cached = sequence.cache.hashes, self._cached(sequence)
        return next((n for n in range(cached, 0, -1) if self._snapshots.has(hashes[n])), 0)
