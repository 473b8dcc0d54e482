"""Which waiting request gets a slot, and which busy slot is emptied for one that finds none."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from lorafleet.replicas.messages import AdapterRef, Fetch
from lorafleet.replicas.scheduling.fairness import TenantAccount, TenantAccounts, hoards
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_table import Slot, SlotTable

_REVIEW_SECONDS = 0.05  # requests age, and tenants change places, while nothing else happens

_Holders = dict[Slot, list[Sequence]]
_Lacking = dict[TenantAccount, dict[str, Sequence]]  # the first in line for each adapter


@dataclass(frozen=True)
class _Claim:
    """A reservation of a busy slot: it takes no more requests, and then goes to this adapter."""

    key: str
    account: TenantAccount
    forced: bool  # its running requests are preempted, and not waited for


class SlotPolicy:
    """Leases slots to waiting requests, and claims busy slots for those that find none."""

    def __init__(
        self,
        slots: SlotTable,
        accounts: TenantAccounts,
        running: list[Sequence],
        preempt: Callable[[Sequence], None],
        patience: float,
    ) -> None:
        self.stale = False  # set by whatever may let a waiting request have a slot
        self._slots, self._accounts, self._running = slots, accounts, running
        self._preempt, self._patience = preempt, patience
        self._claims: dict[Slot, _Claim] = {}
        self._due: float | None = None

    def review(self, now: float) -> None:
        """Looks at the waiting requests again, if anything has changed or some time has passed."""
        self.stale |= self._due is not None and now >= self._due
        while self.stale:
            self.stale = False
            lacking = self._lease(now)
            wanted = {key for firsts in lacking.values() for key in firsts}
            for slot, claim in list(self._claims.items()):
                if claim.key not in wanted or slot.pinned:
                    del self._claims[slot]
                    self.stale = True
            self._due = now + _REVIEW_SECONDS if lacking else None
            if lacking and not self.stale:
                holders = self._holders()
                self._claim(lacking, holders, now)
                self._enforce(holders)
                self._fetch(lacking)

    def release(self, sequence: Sequence) -> None:
        if sequence.slot:
            self._slots.release(sequence.slot)
        sequence.slot, self.stale = None, True

    def _lease(self, now: float) -> _Lacking:
        """Leases what it can, and returns the adapters that still lack a slot.

        All who wait for an adapter get it together, before its slot can be claimed again.
        """
        slots, lacking = self._slots, defaultdict[TenantAccount, dict[str, Sequence]](dict)
        claimed = {claim.key: slot for slot, claim in self._claims.items()}
        idle = any(slot.idle for slot in slots.slots)
        for account in self._accounts.in_order():
            for sequence in account.waiting:
                if sequence.slot or not (adapter := sequence.request.adapter):
                    continue
                if idle or slots.holds(adapter.key):
                    own = claimed.get(adapter.key)
                    closed = self._claims.keys() - {own} if own else self._claims
                    sequence.slot, sequence.leased = slots.lease(adapter, closed), now
                    if sequence.slot and own:
                        del self._claims[claimed.pop(adapter.key)]
                        self.stale |= sequence.slot is not own
                if not sequence.slot:
                    lacking[account].setdefault(adapter.key, sequence)
        return lacking

    def _holders(self) -> _Holders:
        holders: _Holders = defaultdict(list)
        for sequences in (self._running, *(account.waiting for account in self._accounts.queued)):
            for sequence in sequences:
                if sequence.slot:
                    holders[sequence.slot].append(sequence)
        return dict(holders)

    def _claim(self, lacking: _Lacking, holders: _Holders, now: float) -> None:
        """Claims a slot for each lacking adapter: a hoarded one now, or another after a wait."""
        claims = self._claims

        def heir(slot: Slot) -> TenantAccount:
            return claims[slot].account if slot in claims else holders[slot][0].account

        held = Counter(map(heir, holders))
        claimed = {claim.key for claim in claims.values()}
        for account, firsts in lacking.items():
            for key, sequence in firsts.items():
                if key in claimed or self._slots.holds(key):
                    continue
                adapter = sequence.request.adapter
                assert adapter is not None
                hoarded = self._hoarded(adapter, account, holders, held)
                aged = now - sequence.arrived >= self._patience
                slot = hoarded or (aged and self._to_drain(adapter, account, holders, held))
                if slot:
                    held[heir(slot)] -= 1
                    held[account] += 1
                    claims[slot] = _Claim(key, account, hoarded is not None)
                    claimed.add(key)
                elif not adapter.wide:
                    break  # those behind it are younger, and would find none either

    def _open(self, adapter: AdapterRef, holders: _Holders) -> dict[Slot, TenantAccount]:
        """Returns busy slots that no tenant but their own has claimed, each with that tenant."""
        owners = {s: holders[s][0].account for s in self._slots.takeable(adapter) if s in holders}
        return {
            slot: owner
            for slot, owner in owners.items()
            if slot not in self._claims or self._claims[slot].account is owner
        }

    def _hoarded(
        self,
        adapter: AdapterRef,
        account: TenantAccount,
        holders: _Holders,
        held: Counter[TenantAccount],
    ) -> Slot | None:
        """Returns the youngest slot of a tenant that holds far more than `account`, if any.

        A tenant keeps one slot, that of its oldest request, so each request gets its turn.
        """
        return max(
            (
                slot
                for slot, owner in self._open(adapter, holders).items()
                if held[owner] > 1 and hoards(owner, account, held, 1)
                if all(sequence.revocable for sequence in holders[slot])
            ),
            key=lambda slot: min(sequence.arrived for sequence in holders[slot]),
            default=None,
        )

    def _to_drain(
        self,
        adapter: AdapterRef,
        account: TenantAccount,
        holders: _Holders,
        held: Counter[TenantAccount],
    ) -> Slot | None:
        """Returns the slot that would be free soonest if it took no more requests.

        A tenant that has slots does not drain those of a tenant that has fewer.
        """
        owners = self._open(adapter, holders)
        least = held[account] / account.weight if account in owners.values() else 0
        return min(
            (
                slot
                for slot, owner in owners.items()
                if (owner is account or held[owner] / owner.weight > least)
                and (slot not in self._claims or account.served < owner.served)
            ),
            key=lambda slot: sum(s.sampling.max_tokens - s.generated for s in holders[slot]),
            default=None,
        )

    def _enforce(self, holders: _Holders) -> None:
        """Preempts the requests in slots claimed by force, and ends the leases that must yield."""
        for slot, claim in self._claims.items():
            for sequence in holders.get(slot, ()):
                if claim.forced and sequence.lane is not None:
                    self._preempt(sequence)
                outranked = slot.ready and claim.account.served < sequence.account.served
                if sequence.lane is None and sequence.revocable and (claim.forced or outranked):
                    sequence.revoked_at = len(sequence.tokens)
                    self.release(sequence)

    def _fetch(self, lacking: _Lacking) -> None:
        """Has the next few adapters of each tenant read into the host caches while they wait."""
        imminent = {claim.key for claim in self._claims.values() if claim.forced}
        for firsts in lacking.values():
            for key, sequence in list(firsts.items())[: len(self._slots.slots)]:
                if not (sequence.fetched or key in imminent or self._slots.holds(key)):
                    sequence.fetched = True
                    self._slots.orders.append(Fetch(key))
