"""Who holds each slot, and which adapter each claimed slot goes to next."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from lorafleet.replicas.scheduling.fairness import TenantAccount
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_table import Slot, SlotTable


@dataclass(frozen=True)
class Claim:
    """A reservation of a busy slot: it takes no more requests, and then goes to this adapter."""

    key: str
    account: TenantAccount
    forced: bool  # its running requests are preempted, and not waited for


class SlotLeases:
    """The record of leases and claims on a SlotTable. It decides nothing."""

    def __init__(self, table: SlotTable) -> None:
        self.table = table
        self.holders: dict[Slot, dict[Sequence, None]] = {}  # of the slots that have any
        self.held: Counter[TenantAccount] = Counter()  # how many of those each tenant has
        self.claims: dict[Slot, Claim] = {}
        self.claimed: dict[str, Slot] = {}  # the same, by the key of the adapter that waits

    def is_closed(self, key: str) -> bool:
        """Whether this adapter is in a slot that has been claimed for another."""
        return self.table.slot_of(key) in self.claims

    def lease(self, sequence: Sequence, now: float) -> Slot | None:
        """Leases its adapter's slot, or else an idle one that is not claimed for another."""
        adapter = sequence.adapter
        own = self.claimed.get(adapter.key)
        closed: Collection[Slot] = self.claims.keys() - {own} if own else self.claims
        if slot := self.table.lease(adapter, closed):
            sequence.slot, sequence.leased = slot, now
            self.held[sequence.account] += slot not in self.holders
            self.holders.setdefault(slot, {})[sequence] = None
        return slot

    def release(self, sequence: Sequence) -> None:
        if slot := sequence.slot:
            sequence.slot = None
            del self.holders[slot][sequence]
            if not self.holders[slot]:
                del self.holders[slot]
                self.held[sequence.account] -= 1
                if not self.held[sequence.account]:
                    del self.held[sequence.account]
            self.table.release(slot)

    def claim(self, slot: Slot, claim: Claim) -> None:
        """Claims a slot, in place of any claim that it had."""
        self.unclaim(slot)
        self.claims[slot], self.claimed[claim.key] = claim, slot

    def unclaim(self, slot: Slot) -> None:
        if claim := self.claims.pop(slot, None):
            del self.claimed[claim.key]
