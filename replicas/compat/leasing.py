"""The released Leasing, for programs that drive it themselves, on today's slot policy."""

import itertools
from collections.abc import Callable

from lorafleet.replicas.compat.fairness import Accounts
from lorafleet.replicas.messages import Fetch
from lorafleet.replicas.scheduling import slot_policy
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_leases import SlotLeases
from lorafleet.replicas.scheduling.slot_table import SlotTable


class Leasing:
    """Leases slots to waiting requests, and claims busy slots for those that find none."""

    def __init__(
        self,
        slots: SlotTable,
        accounts: Accounts,
        running: list[Sequence],
        preempt: Callable[[Sequence], None],
        patience: float,
    ) -> None:
        self.stale = False  # set by whatever may let a waiting request have a slot
        self._leases, self._accounts, self._running = SlotLeases(slots), accounts, running
        self._preempt, self._patience, self._lacking = preempt, patience, False

    def review(self, now: float) -> None:
        leases, table = self._leases, self._leases.table
        self.stale |= self._lacking
        while self.stale:
            self.stale, firsts = False, self._lease(now)
            self._lacking = bool(firsts)
            for slot, claim in list(leases.claims.items()):
                if claim.key not in firsts or slot.pinned:
                    leases.unclaim(slot)
                    self.stale = True
            if firsts and not self.stale:
                self._claim(list(firsts.values()), now)
                for sequence in slot_policy.to_read_ahead(
                    firsts.values(), firsts.__getitem__, leases
                ):
                    sequence.fetched = True
                    table.orders.append(Fetch(sequence.adapter.key))

    def release(self, sequence: Sequence) -> None:
        if sequence.slot:
            self._leases.table.release(sequence.slot)
        sequence.slot, self.stale = None, True

    def _lease(self, now: float) -> dict[str, Sequence]:
        """Leases what it can, and returns the first request for each adapter that is left."""
        firsts: dict[str, Sequence] = {}
        self._leases.holders.clear()
        for account in self._accounts.in_order():
            for s in self._accounts.queued[account]:
                if s.request.adapter and not (s.slot or self._leases.lease(s, now)):
                    firsts.setdefault(s.adapter.key, s)
        return firsts

    def _claim(self, firsts: list[Sequence], now: float) -> None:
        leases = self._leases
        everyone = list(itertools.chain(self._running, *self._accounts.queued.values()))
        for sequence in everyone:
            if sequence.slot:
                leases.holders.setdefault(sequence.slot, {})[sequence] = None
        lines = [list(line) for _, line in itertools.groupby(firsts, lambda s: s.account)]
        for slot, claim in slot_policy.new_claims(lines, leases, now - self._patience).items():
            leases.claim(slot, claim)
        for s in list(self._running):
            if s.slot in leases.claims and leases.claims[s.slot].forced:
                self._preempt(s)
        for sequence in slot_policy.must_yield(leases):
            sequence.revoked_at = len(sequence.tokens)
            self.release(sequence)
