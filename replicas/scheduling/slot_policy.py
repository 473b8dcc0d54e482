"""Chooses who gets an idle slot, and which busy slots to empty. These functions change nothing."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable

from lorafleet.replicas.scheduling.fairness import TenantAccount, hoards
from lorafleet.replicas.scheduling.queues import Queues
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_leases import Claim, SlotLeases
from lorafleet.replicas.scheduling.slot_table import Slot

# A review ends when this many tenants have found no slot. Those that hold slots are being served,
# and so fall back in line, which brings every waiting tenant to the front in time.
_REFUSALS = 4

_Owners = dict[Slot, TenantAccount]


def first_for_idle_slot(queues: Queues, leases: SlotLeases) -> Sequence | None:
    """Returns the first request in line that some idle, unclaimed slot would fit.

    A tenant is passed over if the slot would make it a hoarder, since it would lose it at once.
    """
    if not (idle := leases.table.idle(leases.claims)):
        return None
    held, chosen = leases.held, None
    for line in queues.slot_lines() if any(s.wide for s in idle) else queues.narrow.lines():
        if not (first := next((s for s in line if not leases.is_closed(s.adapter.key)), None)):
            continue
        other = first.account
        if chosen is None or hoards(chosen.account, other, held, 1, gained=1):
            chosen = first
        if not held[other]:  # so the search never passes more tenants than there are slots
            break
    return chosen


def new_claims(
    lines: Iterable[list[Sequence]], leases: SlotLeases, aged: float, front: float = math.inf
) -> dict[Slot, Claim]:
    """Returns the claims to make for waiting adapters that have none.

    A hoarded slot is claimed at once, by force. Any other is claimed only for a request that
    arrived by the time `aged`, and is left to drain. A tenant that has been served more than
    `front` could not get a lane yet, and claims nothing.
    """
    busy, made, refusals = _BusySlots(leases), {}, 0
    for line in itertools.takewhile(lambda line: line[0].account.served <= front, lines):
        for sequence in line:
            key = sequence.adapter.key
            if key in leases.claimed or leases.table.holds(key):
                continue
            hoarded = busy.hoarded(sequence)
            slot = hoarded or (busy.soonest_free(sequence) if sequence.arrived <= aged else None)
            if slot is None:  # those behind it are younger, and would find none either
                refusals += 1
                break
            made[slot] = Claim(key, sequence.account, forced=hoarded is not None)
            busy.note(slot, made[slot])
        if refusals >= _REFUSALS or not busy.open:
            break
    return made


def must_yield(leases: SlotLeases, front: float = math.inf) -> list[Sequence]:
    """Returns the waiting requests whose slot leases should end, for the sake of a claim.

    Unless forced, a claim undoes a load only if its tenant has been served less than `front`.
    """
    return [
        sequence
        for slot, claim in leases.claims.items()
        if claim.forced or claim.account.served < front
        if (holders := leases.holders.get(slot))
        if claim.forced or (claim.account.served < _owner(holders).served and slot.ready)
        for sequence in holders
        if sequence.lane is None and sequence.revocable
    ]


def to_read_ahead(
    in_line: Iterable[Sequence], first_for: Callable[[str], Sequence], leases: SlotLeases
) -> list[Sequence]:
    """Returns requests whose adapters are next for a slot, and should go into the host caches."""
    claimants = map(first_for, leases.claimed)
    upcoming = itertools.chain(claimants, itertools.islice(in_line, len(leases.table.slots)))
    return [
        sequence
        for sequence in dict.fromkeys(s for s in upcoming if not s.fetched)
        if not leases.table.holds(key := sequence.adapter.key)
        if key not in leases.claimed or not leases.claims[leases.claimed[key]].forced
    ]


def _owner(holders: Iterable[Sequence]) -> TenantAccount:
    return next(iter(holders)).account


class _BusySlots:
    """The busy slots during one review, as they would be with the claims made so far."""

    def __init__(self, leases: SlotLeases) -> None:
        self._holders, claims = leases.holders, leases.claims
        self._claimed = set(claims)
        owners = {slot: _owner(holders) for slot, holders in self._holders.items()}
        heirs = [claims[slot].account if slot in claims else own for slot, own in owners.items()]
        self._held = Counter(heirs)
        self._many = [account for account, count in self._held.items() if count > 1]
        # A slot that its own tenant has claimed may still be claimed by another.
        self.open: _Owners = {
            slot: owner
            for (slot, owner), heir in zip(owners.items(), heirs, strict=True)
            if heir is owner and not slot.pinned
        }
        self._tokens_left = functools.cache(
            lambda slot: sum(s.max_tokens - s.generated for s in leases.holders[slot])
        )

    def note(self, slot: Slot, claim: Claim) -> None:
        self._claimed.add(slot)
        if claim.account is not self.open[slot]:
            self._held[self.open.pop(slot)] -= 1
            self._held[claim.account] += 1

    def hoarded(self, sequence: Sequence) -> Slot | None:
        """Returns the youngest slot of a tenant that holds far more than this request's, if any.

        A tenant keeps one slot, that of its oldest request, so each request gets its turn.
        """
        held, account = self._held, sequence.account
        hoarders = {o for o in self._many if held[o] > 1 and hoards(o, account, held, 1)}
        if not hoarders:
            return None
        slots = [slot for slot, owner in self._fitting(sequence).items() if owner in hoarders]
        slots.sort(key=lambda slot: next(iter(self._holders[slot])).order, reverse=True)
        return next((s for s in slots if all(h.revocable for h in self._holders[s])), None)

    def soonest_free(self, sequence: Sequence) -> Slot | None:
        """Returns the slot that would be free soonest if it took no more requests.

        A tenant that has slots, or claims on them, drains only those of a tenant that has more.
        """
        held, account, owners = self._held, sequence.account, self._fitting(sequence)
        lacks_wide = sequence.adapter.wide and account not in owners.values()
        least = 0 if lacks_wide else held[account] / account.weight
        slots = [
            slot
            for slot, owner in owners.items()
            if slot not in self._claimed or account.served < owner.served
            if owner is account or held[owner] / owner.weight > least
        ]
        return min(slots, key=self._tokens_left, default=None)

    def _fitting(self, sequence: Sequence) -> _Owners:
        if sequence.adapter.wide:
            return {slot: owner for slot, owner in self.open.items() if slot.wide}
        return self.open
