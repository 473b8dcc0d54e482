"""Who holds each slot, and which adapter each claimed slot goes to next."""

import operator
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lorafleet.replicas.messages import AdapterRef
from lorafleet.replicas.scheduling.fairness import TenantAccount
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_table import Bytes, Slot, SlotTable


@dataclass(frozen=True)
class Claim:
    """A reservation of a busy slot: it takes no more requests, and then goes to this adapter.

    In a pool by bytes an adapter may claim several, and is promised the spare bytes that it needs
    beside theirs. Those promises are kept in the order in which they were made.
    """

    adapter: AdapterRef
    account: TenantAccount
    forced: bool  # its running requests are preempted, and not waited for

    @property
    def key(self) -> str:
        return self.adapter.key


class SlotLeases:
    """The record of leases and claims on a SlotTable. It decides nothing."""

    def __init__(self, table: SlotTable) -> None:
        self.table = table
        self.holders: dict[Slot, dict[Sequence, None]] = {}  # of the slots that have any
        self.held: Counter[TenantAccount] = Counter()  # the weight of those, by tenant
        self.claims: dict[Slot, Claim] = {}
        self.claimed: dict[str, list[Slot]] = {}  # the same, by the waiting adapter's key

    def is_closed(self, key: str) -> bool:
        """Whether this adapter is in a slot that has been claimed for another."""
        return self.table.slot_of(key) in self.claims

    def lease(self, sequence: Sequence, now: float) -> Slot | None:
        """Leases its adapter's slot, or else an idle one that is not claimed for another."""
        adapter = sequence.adapter
        own = self.claimed.get(adapter.key)
        closed: Collection[Slot] = self.claims.keys() - own if own else self.claims
        promised = () if self.table.holds(adapter.key) else self._promised_before(adapter.key)
        if slot := self.table.lease(adapter, closed, promised):
            sequence.slot, sequence.leased = slot, now
            self.held[sequence.account] += slot.weight * (slot not in self.holders)
            self.holders.setdefault(slot, {})[sequence] = None
        return slot

    def release(self, sequence: Sequence) -> None:
        if slot := sequence.slot:
            sequence.slot = None
            del self.holders[slot][sequence]
            if not self.holders[slot]:
                del self.holders[slot]
                self.held[sequence.account] -= slot.weight
                if not self.held[sequence.account]:
                    del self.held[sequence.account]
            self.table.release(slot)

    def spares(self, idle: list[Slot]) -> dict[str | None, Bytes]:
        """Returns the bytes that each claimant may have beside its claims. None is anyone else.

        `idle` are the idle slots that nobody has claimed.
        """
        spare = self.table.spare(idle)
        return {key: _less(spare, ahead) for key, ahead in self._promises()}

    def can_lease(self, key: str, idle: list[Slot], spare: Bytes) -> bool:
        """Whether the slots that an adapter has claimed have drained far enough."""
        own = self.claimed[key]
        drained = [slot for slot in own if slot.idle]
        has_slot = drained or (spare and idle)
        return bool(has_slot) and not self.table.lacking(
            self.claims[own[0]].adapter, drained, spare
        )

    def blockers(self) -> list[str]:
        """Returns later claimants whose drained slots the first one needs, and would do with.

        Otherwise two large adapters could each wait for ever with a part of the pool.
        """
        first, *later = self.claimed
        own = self.claimed[first]
        if not all(slot.idle for slot in own):
            return []
        spare = self.table.spare(self.table.idle())
        if self.table.lacking(self.claims[own[0]].adapter, (), spare):
            return []
        return [key for key in later if any(slot.idle for slot in self.claimed[key])]

    def claim(self, slot: Slot, claim: Claim) -> None:
        """Claims a slot, in place of any claim that it had."""
        self.unclaim(slot)
        self.claims[slot] = claim
        self.claimed.setdefault(claim.key, []).append(slot)

    def unclaim(self, slot: Slot) -> None:
        if claim := self.claims.pop(slot, None):
            self.claimed[claim.key].remove(slot)
            if not self.claimed[claim.key]:
                del self.claimed[claim.key]

    def _promised_before(self, key: str) -> Bytes:
        """Returns the spare bytes that an adapter must leave. Its own claims are not spare."""
        if not (ahead := next(ahead for own, ahead in self._promises() if own in (key, None))):
            return ()
        return tuple(map(min, ahead, self.table.spare(self.table.idle(self.claims))))

    def _promises(self) -> Iterator[tuple[str | None, Bytes]]:
        """Yields each claimant, and then None, with the bytes that are promised to those before."""
        ahead: Bytes = ()
        for key, slots in self.claimed.items():
            yield key, ahead
            if own := self.table.lacking(self.claims[slots[0]].adapter, slots):
                ahead = tuple(map(operator.add, ahead, own)) if ahead else own
        yield None, ahead


def _less(spare: Bytes, promised: Bytes) -> Bytes:
    return tuple(map(operator.sub, spare, promised)) if promised else spare
