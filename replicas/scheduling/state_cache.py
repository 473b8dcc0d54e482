"""The cache of a recurrent model, whose prefixes are reused from snapshots of a lane's state.

A state cannot be turned back, so cached pages help only up to a position that has a snapshot. A
request leaves one at a page border near its prompt's end, for its other choices and its next turn.
It leaves another where its prompt parts from the cached pages, which is where a system prompt ends.
Each snapshot ends a chunk and so costs its request a step, which a short prefix does not repay.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Chunk
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.kv_pages import PagePool

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence

_REWRITTEN = 5  # a prompt's last tokens, such as an opening <think>, may be gone in its next turn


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

    def __init__(
        self, pool: PagePool, reuse_prefixes: bool, snapshots: int, least_saved: int = 0
    ) -> None:
        """A snapshot must spare a later request at least `least_saved` tokens."""
        super().__init__(pool, reuse_prefixes)
        self._snapshots = PagePool(snapshots + 1)
        self._least_saved = least_saved

    def acquire(self, sequence: "Sequence", running: int) -> bool:
        hold, pool, hashes = sequence.cache, self._snapshots, self._hashes(sequence)
        if self._still_short(sequence, running):
            return False
        parting = self._cached(sequence)  # before its own pages push those out
        if not super().acquire(sequence, running):
            return False
        start = hold.committed // PAGE
        resumed, leaves = pool.reuse([hashes[start]] if start else []), {}
        for border in self._borders(sequence, start, parting):
            if pool.free and not pool.has(hashes[border]):
                [leaves[border * PAGE]] = pool.take(1)
        hold.state = StateHold(hold.committed, resumed, leaves)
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

    def _borders(self, sequence: "Sequence", start: int, parting: int) -> Iterator[int]:
        """Yields, in rising order, the counts of pages after which a snapshot would pay."""
        prompt = sequence.prompt
        choices = prompt.length // PAGE if prompt.shared else 0  # where they wait to go on
        last = min(len(sequence.cache.hashes) - 1, (len(sequence.tokens) - _REWRITTEN) // PAGE)
        for border in () if sequence.alone else sorted({parting, last, choices}):
            saved, end = (border - start) * PAGE, border * PAGE
            pays = saved > 0 and (saved >= self._least_saved or border == choices)
            if pays and prompt.cuts_around(end) == (end, end):
                yield (start := border)
