"""Chooses who gets an idle slot, and which busy slots to empty. These functions change nothing."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from lorafleet.replicas.scheduling.fairness import TenantAccount, hoards
from lorafleet.replicas.scheduling.queues import Queues
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_leases import Claim, SlotLeases
from lorafleet.replicas.scheduling.slot_table import Bytes, Slot

# A review ends when this many tenants have found no slot. Those that hold slots are being served,
# and so fall back in line, which brings every waiting tenant to the front in time.
_REFUSALS = 4
_TOO_LARGE = 16  # likewise, for the tenants whose next adapter the spare bytes would not hold

_Owners = dict[Slot, TenantAccount]


def first_for_idle_slot(queues: Queues, leases: SlotLeases) -> Sequence | None:
    """Returns the first request in line that some idle, unclaimed slot would fit.

    A tenant is passed over if the slot would make it a hoarder, since it would lose it at once.
    """
    table = leases.table
    if not (idle := table.idle(leases.claims)):
        return None
    held, chosen, spare, too_large = leases.held, None, leases.spares(idle)[None], 0
    for line in queues.slot_lines() if any(s.wide for s in idle) else queues.narrow.lines():
        if not (first := next((s for s in line if not leases.is_closed(s.adapter.key)), None)):
            continue
        if spare and not table.holds(first.adapter.key) and table.lacking(first.adapter, (), spare):
            if (too_large := too_large + 1) < _TOO_LARGE:
                continue
            break
        other, wanted = first.account, table.weight(first.adapter)
        if not chosen or hoards(chosen.account, other, held, wanted, table.weight(chosen.adapter)):
            chosen = first
        if not held[other]:  # so the search never passes more tenants than there are slots
            break
    return chosen


def new_claims(
    lines: Iterable[list[Sequence]], leases: SlotLeases, aged: float, front: float = math.inf
) -> dict[Slot, Claim]:
    """Returns the claims to make for waiting adapters that have none, or too few for their size.

    A hoarded slot is claimed at once, by force. Any other is claimed only for a request that
    arrived by the time `aged`, and is left to drain. A tenant that has been served more than
    `front` could not get a lane yet, and claims nothing.
    """
    busy, refusals = _BusySlots(leases), 0
    for line in itertools.takewhile(lambda line: line[0].account.served <= front, lines):
        for sequence in line:
            if leases.table.holds(sequence.adapter.key) or busy.has_enough(sequence):
                continue
            before = len(busy.made)
            busy.take(sequence, busy.hoarded(sequence), forced=True)
            if sequence.arrived <= aged and not busy.has_enough(sequence):
                busy.take(sequence, busy.soonest_free(sequence), forced=False)
            if len(busy.made) == before and not busy.has_enough(sequence):
                refusals += 1  # those behind it are younger, and would find none either
                break
            busy.promise(sequence)
        if refusals >= _REFUSALS or not busy.open:
            break
    return busy.made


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
        if key not in leases.claimed or not leases.claims[leases.claimed[key][0]].forced
    ]


def _owner(holders: Iterable[Sequence]) -> TenantAccount:
    return next(iter(holders)).account


class _BusySlots:
    """The busy slots during one review, as they would be with the claims that it has `made`."""

    def __init__(self, leases: SlotLeases) -> None:
        self.made: dict[Slot, Claim] = {}
        self._table, self._holders, claims = leases.table, leases.holders, leases.claims
        self._claimed = set(claims)
        self._of_adapter = {key: [*slots] for key, slots in leases.claimed.items()}
        by_bytes = bool(self._table.spare(()))
        self._spares = leases.spares(self._table.idle(claims) if by_bytes else [])
        owners = {slot: _owner(holders) for slot, holders in self._holders.items()}
        heirs = [claims[slot].account if slot in claims else own for slot, own in owners.items()]
        self._count, self._held = Counter(heirs), Counter[TenantAccount]()
        for slot, heir in zip(owners, heirs, strict=True):
            self._held[heir] += slot.weight
        self._many = [account for account, count in self._count.items() if count > 1]
        # A slot that its own tenant has claimed may still be claimed by another.
        self.open: _Owners = {
            slot: owner
            for (slot, owner), heir in zip(owners.items(), heirs, strict=True)
            if heir is owner and not slot.pinned
        }
        self._tokens_left = functools.cache(
            lambda slot: sum(s.max_tokens - s.generated for s in leases.holders[slot])
        )

    def has_enough(self, sequence: Sequence) -> bool:
        """Whether a request's adapter will have room once the slots that it has claimed drain."""
        own = self._of_adapter.get(sequence.adapter.key)
        return bool(own) and not self._table.lacking(
            sequence.adapter, own or (), self._spare(sequence)
        )

    def take(self, sequence: Sequence, slots: Iterable[Slot], forced: bool) -> None:
        """Claims these slots in turn, until they are enough."""
        claim = Claim(sequence.adapter, sequence.account, forced)
        for slot in slots:
            self.made[slot] = claim
            self._claimed.add(slot)
            self._of_adapter.setdefault(claim.key, []).append(slot)
            if claim.account is not self.open[slot]:
                for account, sign in ((self.open.pop(slot), -1), (claim.account, 1)):
                    self._count[account] += sign
                    self._held[account] += sign * slot.weight
            if self.has_enough(sequence):
                return

    def promise(self, sequence: Sequence) -> None:
        """Sets aside the spare bytes that a new claimant needs beside its claims."""
        key = sequence.adapter.key
        if key not in self._spares:
            spare = self._spares[key] = self._spares[None]
            if needed := self._table.lacking(sequence.adapter, self._of_adapter[key]):
                self._spares[None] = tuple(map(operator.sub, spare, needed))

    def hoarded(self, sequence: Sequence) -> Iterator[Slot]:
        """Yields the slots of tenants that hold far more than this request's, the youngest first.

        A tenant keeps one slot, that of its oldest request, so each request gets its turn.
        """
        count, account = self._count, sequence.account
        wanted = self._table.weight(sequence.adapter) - self._claimed_weight(sequence)
        hoarders = {
            o for o in self._many if count[o] > 1 and hoards(o, account, self._held, wanted)
        }
        if not hoarders - {account}:
            return
        owners = {s: o for s, o in self._fitting(sequence).items() if o in hoarders - {account}}
        for slot in sorted(owners, key=lambda s: next(iter(self._holders[s])).order, reverse=True):
            if count[owners[slot]] > 1 and all(h.revocable for h in self._holders[slot]):
                yield slot

    def soonest_free(self, sequence: Sequence) -> list[Slot]:
        """Returns the slots that it may drain, in the order in which they would be free.

        A tenant that has slots, or claims on them, drains only those of a tenant that has more.
        A claimed slot is shut until the last has drained, so one that is not needed is left out.
        """
        held, account, owners = self._held, sequence.account, self._fitting(sequence)
        lacks_wide = sequence.adapter.wide and account not in owners.values()
        others = 0 if lacks_wide else held[account] - self._claimed_weight(sequence)
        slots = [
            slot
            for slot, owner in owners.items()
            if slot not in self._claimed or account.served < owner.served
            if owner is account or held[owner] / owner.weight > others / account.weight
        ]
        own = self._of_adapter.get(sequence.adapter.key, ())
        lacks = self._table.lacking(sequence.adapter, own, self._spare(sequence))
        return self._table.fewest(sorted(slots, key=self._tokens_left), lacks)

    def _spare(self, sequence: Sequence) -> Bytes:
        return self._spares.get(sequence.adapter.key, self._spares[None])

    def _claimed_weight(self, sequence: Sequence) -> int:
        """Returns the weight of the busy slots that a request's adapter has claimed."""
        own = self._of_adapter.get(sequence.adapter.key, ())
        return sum(slot.weight for slot in own if slot in self._holders)

    def _fitting(self, sequence: Sequence) -> _Owners:
        if sequence.adapter.wide:
            return {slot: owner for slot, owner in self.open.items() if slot.wide}
        return self.open
