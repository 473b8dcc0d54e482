"""Decides which requests run. Lanes and pages go to the tenant that has been served least."""

import heapq
import math
from collections import Counter

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling.fairness import TenantAccount, TenantAccounts, hoards
from lorafleet.replicas.scheduling.kv_pages import PagePool, extend_hashes
from lorafleet.replicas.scheduling.sequence import Sequence


class Admission:
    """Moves requests between the tenants' queues and the running list, with lanes and pages."""

    def __init__(
        self, limits: Limits, pages: PagePool, accounts: TenantAccounts, counters: Counters
    ) -> None:
        self.running: list[Sequence] = []  # oldest first
        self._limits, self._pages = limits, pages
        self._accounts, self._counters = accounts, counters
        self._lanes = list(range(limits.max_sequences))

    def grow(self, run_ahead: bool) -> bool:
        """Gives decoding requests their next page, at the cost of younger ones.

        It returns False if pages were short, and then no request should be admitted.
        """
        enough = True
        for sequence in [s for s in self.running if s.scheduled >= len(s.pages) * PAGE]:
            if sequence.lane is None or not sequence.unscheduled(run_ahead):
                continue
            if not self._pages.free:
                enough = False
                self._make_room(sequence)
            if self._pages.free:
                sequence.pages += self._pages.take(1)
        return enough

    def admit(self, now: float) -> None:
        """Starts waiting requests, until those that go first have a step's worth of work."""
        if not self._accounts.waiting or not (self._lanes or self._accounts.shared):
            return
        backlog: Counter[TenantAccount] = Counter()
        for s in self.running:
            if not s.pending:
                backlog[s.account] += len(s.tokens) - s.scheduled
        turns = [
            (account.served, i, account, iter(list(account.waiting)))
            for i, account in enumerate(self._accounts.in_order())
        ]
        while turns:
            served, i, account, queue = heapq.heappop(turns)
            ahead = sum(count for other, count in backlog.items() if other.served <= account.served)
            if ahead >= self._limits.max_tokens:
                continue
            if (sequence := next((s for s in queue if s.loaded), None)) is None:
                continue
            if not (self._start(sequence, now) or self._displace(sequence, now)):
                return
            count = len(sequence.tokens) - sequence.scheduled
            backlog[account] += count
            heapq.heappush(turns, (served + count / account.weight, i, account, queue))

    def preempt(self, sequence: Sequence) -> None:
        """Sends a running request back to its queue, once its steps in flight are back.

        It keeps its tokens, and what the prefix cache loses meanwhile is computed again.
        """
        sequence.yielding = sequence.in_flight > 0
        if not sequence.yielding:
            self.leave(sequence)
            self._accounts.enqueue(sequence, first=True)
            self._counters.preemptions += 1

    def leave(self, sequence: Sequence) -> None:
        """Takes a request off the running list, and gives back its lane and pages."""
        assert sequence.lane is not None
        self.running.remove(sequence)
        self._lanes.append(sequence.lane)
        self._pages.release(sequence.pages)
        sequence.lane, sequence.pages, sequence.pages_sent = None, [], 0
        sequence.history_sent = sequence.yielding = False

    def _make_room(self, sequence: Sequence) -> None:
        """Preempts the youngest of the tenant with most pages, but never the oldest of all."""
        while not self._pages.free and not any(s.yielding for s in self.running):
            held = self._held(pages=True)
            weighed = {account: count / account.weight for account, count in held.items()}
            victim = max(self.running[:0:-1], key=lambda s: weighed[s.account], default=sequence)
            if victim is sequence:
                return
            self.preempt(victim)

    def _start(self, sequence: Sequence, now: float) -> bool:
        """Gives a request a lane and the pages for its tokens, or returns False if it cannot."""
        if not self._lanes:
            return False
        pages, prompt = self._pages, len(sequence.request.prompt)
        extend_hashes(sequence.hashes, sequence.tokens, sequence.request.images)
        reused = pages.reuse(sequence.hashes[1 : sequence.reusable() // PAGE + 1])
        needed = math.ceil(len(sequence.tokens) / PAGE) - len(reused)
        if needed + len(self.running) > pages.free:  # those running each get room to grow
            pages.release(reused)
            return False
        sequence.lane, sequence.pages = self._lanes.pop(), reused + pages.take(needed)
        sequence.published, sequence.scheduled = len(reused), len(reused) * PAGE
        self._accounts.admit(sequence)
        self.running.append(sequence)
        if not sequence.started:
            sequence.started, sequence.cached_tokens = True, min(sequence.scheduled, prompt)
            counters = self._counters
            counters.prompt_tokens += prompt
            counters.cached_tokens += sequence.cached_tokens
            counters.queue_wait.add(now - sequence.arrived)
            if slot := sequence.slot:
                counters.slot_wait.add(max(sequence.leased, slot.loaded_at) - sequence.arrived)
        return True

    def _displace(self, sequence: Sequence, now: float) -> bool:
        """Preempts the youngest request of a tenant who has had more, and holds far more."""
        if not self._accounts.shared or any(s.yielding for s in self.running):
            return False
        account, lanes, short_of_pages = sequence.account, self._held(), bool(self._lanes)
        held = self._held(pages=True) if short_of_pages else lanes
        wanted = math.ceil(len(sequence.tokens) / PAGE) if short_of_pages else 1
        hoarder = max(
            (
                other
                for other, count in lanes.items()
                if count > 1 and other.served > account.served
                if hoards(other, account, held, wanted)
            ),
            key=lambda other: held[other] / other.weight,
            default=None,
        )
        if hoarder is None:
            return False
        self.preempt(next(s for s in reversed(self.running) if s.account is hoarder))
        return self._start(sequence, now)

    def _held(self, pages: bool = False) -> Counter[TenantAccount]:
        held: Counter[TenantAccount] = Counter()
        for sequence in self.running:
            held[sequence.account] += len(sequence.pages) if pages else 1
        return held
