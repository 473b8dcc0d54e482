"""Fair queuing between tenants: what each has been served, and the one order that follows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorafleet.replicas.scheduling.sequence import Sequence

Priority = tuple[float, int]


@dataclass(eq=False)
class TenantAccount:
    """The scheduler's record of what one tenant has been served."""

    weight: float = 1.0
    served: float = 0.0  # tokens computed, divided by the weight
    # The same measure of the prompts just admitted, so that tenants are admitted in turns.
    promised: float = field(default=0.0, init=False)
    queued: int = field(default=0, init=False)  # how many of its requests are waiting


def priority(sequence: "Sequence") -> Priority:
    """Returns a request's place in line for slots, lanes, pages and a step's tokens alike.

    The lowest goes first: the tenant that has been served least, and then the oldest request.
    """
    account = sequence.account
    return account.served + account.promised, sequence.order


def hoards(
    holder: TenantAccount,
    claimant: TenantAccount,
    held: Mapping[TenantAccount, int],
    wanted: int,
    gained: int = 0,
) -> bool:
    """Whether `holder` with `gained` more has, by weight, twice what `claimant` has with `wanted`.

    The margin keeps two tenants from taking the same thing from each other in turn.
    """
    has, would_have = held[holder] + gained, held[claimant] + wanted
    return has / holder.weight >= 2 * would_have / claimant.weight
