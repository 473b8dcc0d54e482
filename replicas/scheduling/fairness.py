"""Fair queuing between tenants: each one's queue, and how many tokens it has had for its weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence


@dataclass(eq=False)
class TenantAccount:
    """The scheduler's record of what one tenant has been served, with its waiting requests."""

    weight: float = 1.0
    served: float = 0.0  # tokens computed, over the weight. Whoever has least goes first
    waiting: list["Sequence"] = field(default_factory=list)


class TenantAccounts:
    """The accounts of all tenants that have sent a request since the pipeline was last idle."""

    def __init__(self) -> None:
        self.waiting = 0
        self.queued: dict[TenantAccount, None] = {}  # those with a request waiting
        self._by_tenant: dict[str, TenantAccount] = {}
        self._level = 0.0  # the most that a tenant had been served when its turn came

    @property
    def shared(self) -> bool:
        """Whether more than one tenant uses the pipeline."""
        return len(self._by_tenant) > 1

    def open(self, tenant: str, weight: float) -> TenantAccount:
        """Returns a tenant's account, for a new request.

        A tenant with nothing waiting is brought level with the others: idle time earns no credit.
        """
        if (account := self._by_tenant.get(tenant)) is None:
            account = self._by_tenant[tenant] = TenantAccount()
        account.weight = weight
        if not account.waiting:
            level = min([self._level, *(other.served for other in self.queued)])
            account.served = max(account.served, level)
        return account

    def in_order(self) -> list[TenantAccount]:
        return sorted(self.queued, key=lambda account: account.served)

    def enqueue(self, sequence: "Sequence", first: bool = False) -> None:
        queue = sequence.account.waiting
        queue.insert(0 if first else len(queue), sequence)
        self.queued[sequence.account] = None
        self.waiting += 1

    def dequeue(self, sequence: "Sequence") -> None:
        sequence.account.waiting.remove(sequence)
        if not sequence.account.waiting:
            del self.queued[sequence.account]
        self.waiting -= 1

    def admit(self, sequence: "Sequence") -> None:
        self.dequeue(sequence)
        self._level = max(self._level, sequence.account.served)

    def settle(self) -> None:
        """Forgets all accounts. Once the pipeline is idle, nobody owes anything."""
        self._by_tenant.clear()
        self._level = 0.0


def hoards(
    holder: TenantAccount, claimant: TenantAccount, held: Mapping[TenantAccount, int], wanted: int
) -> bool:
    """Whether `holder` has, by weight, twice what `claimant` would have with `wanted` more.

    The margin keeps two tenants from taking the same thing from each other in turn.
    """
    return held[holder] / holder.weight >= 2 * (held[claimant] + wanted) / claimant.weight
