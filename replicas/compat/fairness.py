"""The released tenants' queues, as plain lists, for programs that drive Admission or Leasing."""

from dataclasses import dataclass, field

from lorafleet.replicas.scheduling.fairness import TenantAccount, hoards
from lorafleet.replicas.scheduling.sequence import Sequence

__all__ = ["Account", "Accounts", "hoards"]


@dataclass(eq=False)
class Account(TenantAccount):
    """A tenant's account, with its waiting requests."""

    waiting: list[Sequence] = field(default_factory=list)


class Accounts:
    """The accounts of all tenants that have sent a request since the last `settle`."""

    def __init__(self) -> None:
        self.waiting = 0
        self.queued: dict[TenantAccount, list[Sequence]] = {}  # those with a request waiting
        self._by_tenant: dict[str, Account] = {}
        self._level = 0.0  # the most that a tenant had been served when its turn came

    @property
    def shared(self) -> bool:
        return len(self._by_tenant) > 1

    def open(self, tenant: str, weight: float) -> Account:
        account = self._by_tenant.setdefault(tenant, Account())
        account.weight = weight
        if not account.waiting:
            level = min([self._level, *(other.served for other in self.queued)])
            account.served = max(account.served, level)
        return account

    def in_order(self) -> list[TenantAccount]:
        return sorted(self.queued, key=lambda account: account.served)

    def enqueue(self, sequence: Sequence, first: bool = False) -> None:
        assert isinstance(sequence.account, Account)
        line = self.queued[sequence.account] = sequence.account.waiting
        line.insert(0 if first else len(line), sequence)
        self.waiting += 1

    def dequeue(self, sequence: Sequence) -> None:
        self.queued[sequence.account].remove(sequence)
        if not self.queued[sequence.account]:
            del self.queued[sequence.account]
        self.waiting -= 1

    def admit(self, sequence: Sequence) -> None:
        self.dequeue(sequence)
        self._level = max(self._level, sequence.account.served)

    def settle(self) -> None:
        self._by_tenant.clear()
        self._level = 0.0
