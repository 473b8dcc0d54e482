"""The cache of a model with sliding layers, whose pages are given back as the window moves.

Those layers have a pool and a page table of their own. A request is promised the window pages for
its prompt when it starts, so a chunk never lacks them. It takes them as its chunks are scheduled,
and each one that leaves its window renews the promise. Decoding then grows a page at a time.

A prefix can be reused only where the window before its end is still cached. Pages that have left a
window stay cached, but are the first to be taken unless some request is likely to resume there.
"""

import math
from collections import deque
from typing import TYPE_CHECKING

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import Chunk
from lorafleet.replicas.options import Window
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.kv_pages import PagePool

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence


class WindowHold:
    """The window pages of one request. Places in its page table keep the order of its fields."""

    def __init__(self, pool: PagePool, reused: list[int], start: int, total: int) -> None:
        self._pool, self.pages = pool, deque(reused)
        self.first = self.sent = start - len(reused)  # the places of pages[0], and of the unsent
        self.start = self.published = start  # where its own pages begin, and those not on offer
        self.total = total  # places that it has room for
        self.promised = 0  # pages that the pool keeps free for it
        self.borders = [start]  # places at which another request may well resume

    @property
    def lacking(self) -> int:
        return self.total - self.first - len(self.pages)

    @property
    def reach(self) -> int:
        """The length up to which its chunks can be given pages now."""
        return (self.first + len(self.pages) + self.promised) * PAGE

    def promise(self, count: int) -> None:
        self.promised += count
        self._pool.promised += count

    def send(self, chunk: Chunk) -> None:
        """Takes the pages that a chunk writes, and tells it the entries that its table lacks."""
        if self.sent == self.total:
            return
        if (count := self.lacking) > self.promised:
            end = math.ceil((chunk.start + len(chunk.tokens)) / PAGE)
            count = end - self.first - len(self.pages)
        self.promise(-count)
        self.pages += self._pool.take(count)
        start, self.sent = self.sent, self.first + len(self.pages)
        chunk.first_window_page = start
        chunk.window_pages = [self.pages[i] for i in range(start - self.sent, 0)]


class WindowCache(KvCache):
    """A KvCache that also hands out window pages. Where all layers slide, only they take memory."""

    def __init__(self, pool: PagePool, reuse_prefixes: bool, window: Window, pages: int) -> None:
        super().__init__(pool, reuse_prefixes)
        self._window, self._windows = window, PagePool(pages)
        self._short = False  # whether it was window pages that a request last lacked

    @property
    def fullest(self) -> PagePool:
        return min(self._windows, self._pool, key=lambda pool: pool.free / pool.capacity)

    def room_for(self, sequence: "Sequence") -> int:
        room = super().room_for(sequence)
        return min(room, self._window.promise * PAGE) if self._short else room

    def room_of(self, sequence: "Sequence") -> int:
        if self._short and (own := sequence.cache.window):
            return (len(own.pages) + own.promised) * PAGE
        return super().room_of(sequence)

    def acquire(self, sequence: "Sequence", running: int) -> bool:
        hold, pool, hashes = sequence.cache, self._windows, self._hashes(sequence)
        if self._still_short(sequence, running):
            self._short = hold.lacked is pool
            return False
        start, total = self._reusable_pages(sequence), math.ceil(len(sequence.tokens) / PAGE)
        free, promise = pool.free, min(total - start, self._window.promise)
        reused = pool.reuse(hashes[max(0, start - self._window.behind) + 1 : start + 1])
        self._short = promise + running > pool.free
        if self._short:
            self._note_lack(sequence, pool, promise + free - pool.free)
        parting = self._cached(sequence)
        if self._short or not super().acquire(sequence, running):
            pool.release(reused)
            return False
        hold.window = own = WindowHold(pool, reused, start, total)
        own.promise(promise)
        # A template may write the end of a prompt differently once it has been answered.
        own.borders += parting, sequence.prompt.length // PAGE, sequence.prompt.length // PAGE - 1
        return True

    def grow(self, sequence: "Sequence") -> bool:
        self._short, own = not self._windows.free, sequence.cache.window
        if self._short or not super().grow(sequence):
            return False
        assert own is not None
        own.total += 1
        own.promise(1)
        return True

    def slide(self, sequence: "Sequence", end: int) -> None:
        own, behind = sequence.cache.window, self._window.behind
        assert own is not None
        # Its last token may run again, if its grammar was not ready.
        while own.first < (end - 1) // PAGE - behind:
            if own.first >= own.start and own.promised < own.lacking:
                own.promise(1)
            place, own.first = own.first, own.first + 1
            likely = any(border - behind <= place < border for border in own.borders)
            self._give_back(sequence, own.pages.popleft(), place, likely)
        # A page that it must get back for its promise may not gain another holder.
        if own.published * PAGE < sequence.cache.committed and own.promised == own.lacking:
            sound, hashes = sequence.cache.committed // PAGE, sequence.cache.hashes
            for place in range(max(own.published, own.first), min(sound, len(hashes) - 1)):
                self._windows.publish(own.pages[place - own.first], hashes[place + 1])
            own.published = sound

    def release(self, sequence: "Sequence") -> None:
        if own := sequence.cache.window:
            own.promise(-own.promised)
            while own.pages:
                self._give_back(sequence, own.pages.pop(), own.first + len(own.pages), True)
        sequence.cache.window = None
        super().release(sequence)

    def _give_back(self, sequence: "Sequence", page: int, place: int, likely: bool) -> None:
        """Releases a page. If it is sound it stays cached, for long if it is `likely` to serve."""
        pool, hold = self._windows, sequence.cache
        if sound := place < min(hold.committed // PAGE, len(hold.hashes) - 1):
            pool.publish(page, hold.hashes[place + 1])
        pool.release([page])
        if not likely:
            pool.demote(page)
        elif sound:  # the cached page may be another request's copy
            pool.release(pool.reuse([hold.hashes[place + 1]]))

    def _reusable_pages(self, sequence: "Sequence") -> int:
        hashes, behind = sequence.cache.hashes, self._window.behind
        start = place = self._cached(sequence)
        while place > max(0, start - behind):
            place -= 1
            if not self._windows.has(hashes[place + 1]):
                start = place
        return start
