"""All that the scheduler knows of the KV cache: a request acquires, grows, commits and releases.

The rest of scheduling counts in tokens and reads only a hold's `room` and `committed`.
state_cache.py extends this to recurrent models, and window_cache.py to sliding layers.
"""

import itertools
import math
from typing import TYPE_CHECKING

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Chunk
from lorafleet.replicas.scheduling.kv_pages import PagePool, extend_hashes, root_hash

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence
    from lorafleet.replicas.scheduling.state_cache import StateHold
    from lorafleet.replicas.scheduling.window_cache import WindowHold


class CacheHold:
    """What one request holds of the cache. It is empty while the request has no lane."""

    def __init__(self) -> None:
        self.room = 0  # tokens that it has space for
        self.committed = 0  # leading tokens that came from the prefix cache or were offered to it
        self.pages: list[int] = []
        self.unsent = 0  # how many of the last pages the stages have not been told of
        self.hashes: list[bytes] = []  # the root, and then one for each whole page
        # At its last failed attempt: the pages that were cached, and the free ones that it needed.
        self.found = self.needed = 0
        self.lacked: PagePool | None = None  # where it needed them
        self.window: WindowHold | None = None  # on a model with sliding layers
        self.state: StateHold | None = None  # on a recurrent model

    def send(self, chunk: Chunk) -> None:
        """Writes into a chunk the entries that its lane's page table lacks."""
        chunk.first_page = len(self.pages) - self.unsent
        chunk.pages, self.unsent = self.pages[chunk.first_page :], 0


class KvCache:
    """Gives requests their pages, and lets them reuse each other's sound ones.

    With `reuse_prefixes` off, only requests with one SharedPrompt do so, and only for that prompt.
    """

    def __init__(self, pool: PagePool, reuse_prefixes: bool) -> None:
        self._pool, self._reuse_prefixes = pool, reuse_prefixes

    @property
    def fullest(self) -> PagePool:
        """The pool whose share of held pages says how full the cache is."""
        return self._pool

    def room_for(self, sequence: "Sequence") -> int:
        """Returns the room that a request would start with, in the pool that last ran short."""
        return math.ceil(len(sequence.tokens) / PAGE) * PAGE

    def room_of(self, sequence: "Sequence") -> int:
        """Returns the room that a request holds there."""
        return sequence.cache.room

    def acquire(self, sequence: "Sequence", running: int) -> bool:
        """Makes room for all its tokens, if each of `running` others could then still grow.

        Afterwards `committed` says how many leading tokens need not be computed.
        """
        pool, hold = self._pool, sequence.cache
        hashes = self._hashes(sequence)
        if self._still_short(sequence, running):
            return False
        free = pool.free
        reused = pool.reuse(itertools.islice(hashes, 1, self._reusable_pages(sequence) + 1))
        fresh = math.ceil(len(sequence.tokens) / PAGE) - len(reused)
        if fresh + running > pool.free:
            self._note_lack(sequence, pool, fresh + free - pool.free)
            pool.release(reused)
            return False
        hold.pages = reused + pool.take(fresh)
        hold.room, hold.committed = len(hold.pages) * PAGE, len(reused) * PAGE
        hold.unsent, hold.lacked = len(hold.pages), None
        return True

    def grow(self, sequence: "Sequence") -> bool:
        """Makes room for a request's next token, or returns False if the cache is full."""
        if not self._pool.free:
            return False
        hold = sequence.cache
        hold.pages += self._pool.take(1)
        hold.room += PAGE
        hold.unsent += 1
        return True

    def commit(self, sequence: "Sequence") -> None:
        """Lets other requests reuse the whole pages among its sound tokens."""
        hold, hashes = sequence.cache, self._hashes(sequence)
        pages = min(sequence.sound, len(sequence.tokens)) // PAGE
        for i in range(hold.committed // PAGE, min(pages, len(hashes) - 1)):
            self._pool.publish(hold.pages[i], hashes[i + 1])
        hold.committed = pages * PAGE

    def slide(self, sequence: "Sequence", end: int) -> None:
        """Gives back the window pages that no step reads, now that those up to `end` are done."""

    def release(self, sequence: "Sequence") -> None:
        """Gives back all that it holds. No step in flight may still use it."""
        hold = sequence.cache
        self._pool.release(hold.pages)
        hold.pages, hold.room, hold.committed, hold.unsent = [], 0, 0, 0

    def _note_lack(self, sequence: "Sequence", pool: PagePool, needed: int) -> None:
        hold = sequence.cache
        hold.lacked, hold.needed, hold.found = pool, needed, self._cached(sequence)

    def _still_short(self, sequence: "Sequence", running: int) -> bool:
        """Whether its last attempt would fail again. This spares a walk along a long prefix."""
        hold = sequence.cache
        if hold.lacked is None or hold.needed + running <= hold.lacked.free:
            return False
        return not any(map(self._pool.has, hold.hashes[hold.found + 1 : hold.found + 2]))

    def _reusable_pages(self, sequence: "Sequence") -> int:
        """Returns how many leading pages it could start after, if they are cached."""
        return sequence.reusable() // PAGE

    def _cached(self, sequence: "Sequence") -> int:
        """Returns how many of the leading pages that it need not compute are cached."""
        hashes = sequence.cache.hashes[1 : sequence.reusable() // PAGE + 1]
        return len(list(itertools.takewhile(self._pool.has, hashes)))

    def _hashes(self, sequence: "Sequence") -> list[bytes]:
        """Returns the root and the hashes of the pages that may be shared, which can be none."""
        prompt, hold, request = sequence.prompt, sequence.cache, sequence.request
        key = request.adapter.key if request.adapter else None
        activation = (request.active_from, key) if key and request.active_from else None
        if not hold.hashes and (self._reuse_prefixes or prompt.shared):
            if not prompt.hashes:
                root = root_hash(request.tenant, None if activation else key, request.cache_salt)
                prompt.hashes = [
                    root if self._reuse_prefixes else root + prompt.request.id.encode()
                ]
                extend_hashes(prompt.hashes, request.prompt, request.images, activation)
            hold.hashes = prompt.hashes.copy()
        if self._reuse_prefixes and len(sequence.tokens) >= len(hold.hashes) * PAGE:
            extend_hashes(hold.hashes, sequence.tokens, request.images, activation)
        return hold.hashes
