"""The released Admission, for programs that drive it themselves, on today's cache and rules."""

import itertools
from collections import Counter
from weakref import WeakSet

from lorafleet.replicas.compat.fairness import Accounts
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling import preemption
from lorafleet.replicas.scheduling.fairness import TenantAccount
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.kv_pages import PagePool
from lorafleet.replicas.scheduling.sequence import Sequence, State


class Admission:
    """Moves requests between the tenants' queues and the running list, with lanes and pages."""

    def __init__(
        self, limits: Limits, pages: PagePool, accounts: Accounts, counters: Counters
    ) -> None:
        self.running: list[Sequence] = []
        self._limits, self._cache = limits, KvCache(pages, reuse_prefixes=True)
        self._accounts, self._counters = accounts, counters
        self._lanes, self._admissions = list(range(limits.max_sequences)), itertools.count()
        self._begun: WeakSet[Sequence] = WeakSet()

    def grow(self, run_ahead: bool) -> bool:
        enough = True
        for s in list(self.running):
            if s.lane is not None and s.scheduled >= s.cache.room and s.unscheduled(run_ahead):
                while not self._cache.grow(s):
                    enough = False
                    if not (victim := preemption.victim_for_growth(self.running, s)):
                        break
                    self.preempt(victim)
        return enough

    def admit(self, now: float) -> None:
        promised: Counter[TenantAccount] = Counter()
        lines = {
            account: [s for s in line if (s.slot.ready if s.slot else not s.request.adapter)]
            for account, line in self._accounts.queued.items()
        }
        while waiting := [account for account, line in lines.items() if line]:
            account = min(waiting, key=lambda a: a.served + promised[a] / a.weight)
            ahead = (s for s in self.running if s.account.served <= account.served)
            backlog = sum(len(s.tokens) - s.scheduled for s in ahead if not s.pending)
            sequence = lines[account].pop(0)
            if backlog >= self._limits.max_tokens:
                del lines[account]
            elif self._start(sequence, now) or self._displace(sequence, now):
                promised[account] += len(sequence.tokens) - sequence.scheduled
            else:
                return

    def preempt(self, sequence: Sequence) -> None:
        sequence.state = max(sequence.state, State.YIELDING)
        if not sequence.in_flight:
            self.leave(sequence)
            self._accounts.enqueue(sequence, first=True)
            self._counters.preemptions += 1

    def leave(self, sequence: Sequence) -> None:
        assert sequence.lane is not None
        self.running.remove(sequence)
        self._lanes.append(sequence.lane)
        self._cache.release(sequence)
        sequence.lane, sequence.history_sent = None, False
        sequence.state = State.ENDED if sequence.state >= State.ENDING else State.READY

    def _start(self, sequence: Sequence, now: float) -> bool:
        if not (self._lanes and self._cache.acquire(sequence, len(self.running))):
            return False
        sequence.lane, sequence.scheduled = self._lanes.pop(), sequence.cache.committed
        sequence.state, sequence.order = State.RUNNING, next(self._admissions)
        self._accounts.admit(sequence)
        self.running.append(sequence)
        if sequence not in self._begun:
            self._begun.add(sequence)
            sequence.begin(self._counters, now)
        return True

    def _displace(self, sequence: Sequence, now: float) -> bool:
        room = self._cache.room_for(sequence) if self._lanes else None
        if victim := preemption.victim_for_admission(self.running, sequence.account, room):
            self.preempt(victim)
        return victim is not None and self._start(sequence, now)
