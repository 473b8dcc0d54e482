"""Where each request is kept in each state, so that no decision has to scan those that wait."""

import bisect
import heapq
from collections.abc import Iterable, Iterator
from operator import attrgetter

from lorafleet.replicas.scheduling.fairness import Priority, TenantAccount, priority
from lorafleet.replicas.scheduling.sequence import (
    ENDED,
    FOLLOWING,
    NEEDS_SLOT,
    NEW,
    READY,
    RUNNING,
    Sequence,
    State,
)

_order = attrgetter("order")


class FairQueue:
    """Requests in order of `priority`, as one line for each tenant.

    Being served moves a tenant back, and that happens in every step. Its place is therefore
    corrected only when a reader gets to it. Whoever moves a tenant forward must call `rerank`.
    """

    def __init__(self) -> None:
        self._lines: dict[TenantAccount, list[Sequence]] = {}
        self._rank_of: dict[TenantAccount, Priority] = {}
        self._ranks: list[tuple[Priority, TenantAccount]] = []  # sorted
        self.tenants = 0  # how many have a line

    def add(self, sequence: Sequence) -> None:
        line = self._lines.setdefault(sequence.account, [])
        bisect.insort(line, sequence, key=_order)
        if line[0] is sequence:
            self.rerank(sequence.account)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.account]
        del line[at := bisect.bisect_left(line, sequence.order, key=_order)]
        if at == 0:
            self.rerank(sequence.account)

    def rerank(self, account: TenantAccount) -> None:
        if rank := self._rank_of.pop(account, None):
            del self._ranks[bisect.bisect_left(self._ranks, (rank,))]
        if line := self._lines.get(account):
            rank = self._rank_of[account] = priority(line[0])
            bisect.insort(self._ranks, (rank, account))
        else:
            self._lines.pop(account, None)
        self.tenants = len(self._ranks)

    def first(self) -> Sequence | None:
        line = self._line_at(0)
        return line[0] if line else None

    def lines(self) -> Iterator[list[Sequence]]:
        """Yields each tenant's line, in order. The queue must not change meanwhile."""
        at = 0
        while line := self._line_at(at):
            yield line
            at += 1

    def _line_at(self, at: int) -> list[Sequence] | None:
        """Returns the line in this place, once the places before it have been corrected."""
        ranks = self._ranks
        while at < len(ranks):
            rank, account = ranks[at]
            if rank == (true := priority((line := self._lines[account])[0])):
                return line
            del ranks[at]
            self._rank_of[account] = true
            bisect.insort(ranks, (true, account))
        return None


class Queues:
    """Files every open request by its state. It decides nothing: `Lifecycle` calls `move`."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # those with a lane, in the order of their admission
        self.waiting: dict[Sequence, None] = {}  # all the others
        self.ready = FairQueue()
        self.by_adapter: dict[str, list[Sequence]] = {}  # those that need a slot, oldest first
        # The oldest of those for each adapter. Wide adapters queue apart, as fewer slots fit them.
        self.narrow, self.wide = FairQueue(), FairQueue()

    def move(self, sequence: Sequence, state: State) -> None:
        """Changes a request's state, and files it under the new one."""
        before = sequence.state
        sequence.move(state)
        if NEW < before < RUNNING:
            self._take_out(sequence, before)
        elif before >= RUNNING and not RUNNING <= state < ENDED:
            self.running.remove(sequence)
        if state < RUNNING:
            self._put_in(sequence, state)
        elif state is RUNNING:
            self.running.append(sequence)

    def slot_lines(self) -> Iterable[list[Sequence]]:
        """Yields the tenants' lines in order, with the oldest request for each waiting adapter."""
        if not self.wide.tenants:
            return self.narrow.lines()
        return heapq.merge(self.narrow.lines(), self.wide.lines(), key=lambda s: priority(s[0]))

    def least_served(self, level: float) -> float:
        """Returns the least that a tenant in line has been served, or `level` if that is less."""
        for queue in (self.ready, self.narrow, self.wide):
            if queue.tenants and (first := queue.first()):
                level = min(level, first.account.served)
        return level

    def rerank(self, account: TenantAccount) -> None:
        for queue in (self.ready, self.narrow, self.wide):
            queue.rerank(account)

    def _put_in(self, sequence: Sequence, state: State) -> None:
        self.waiting[sequence] = None
        sequence.account.queued += 1
        if state is READY:
            self.ready.add(sequence)
        elif state is FOLLOWING:
            sequence.prompt.followers[sequence] = None
        elif state is NEEDS_SLOT:
            line = self.by_adapter.setdefault(sequence.adapter.key, [])
            bisect.insort(line, sequence, key=_order)
            if line[0] is sequence:
                if len(line) > 1:
                    self._slot_queue(line[1]).remove(line[1])
                self._slot_queue(sequence).add(sequence)

    def _take_out(self, sequence: Sequence, state: State) -> None:
        del self.waiting[sequence]
        sequence.account.queued -= 1
        if state is READY:
            self.ready.remove(sequence)
        elif state is FOLLOWING:
            del sequence.prompt.followers[sequence]
        elif state is NEEDS_SLOT:
            line = self.by_adapter[key := sequence.adapter.key]
            del line[at := bisect.bisect_left(line, sequence.order, key=_order)]
            if at == 0:
                self._slot_queue(sequence).remove(sequence)
                if line:
                    self._slot_queue(line[0]).add(line[0])
                else:
                    del self.by_adapter[key]

    def _slot_queue(self, sequence: Sequence) -> FairQueue:
        return self.wide if sequence.adapter.wide else self.narrow
