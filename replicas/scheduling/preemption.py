"""Chooses the running request that gives way when lanes or pages are short. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter

from lorafleet.replicas.scheduling.fairness import TenantAccount, hoards, priority
from lorafleet.replicas.scheduling.sequence import RUNNING, Sequence

_RoomOf = Callable[[Sequence], int]
_ROOM: _RoomOf = attrgetter("cache.room")


def victim_for_growth(
    running: list[Sequence], grower: Sequence, room_of: _RoomOf = _ROOM
) -> Sequence | None:
    """Returns the last request of the tenant with most pages, by weight, unless that is `grower`.

    The one that was admitted first is always spared, so that some request gets to its end.
    """
    if _leaving(running):
        return None
    held = _room(running, room_of)
    victim = max(
        running[1:], key=lambda s: (held[s.account] / s.account.weight, priority(s)), default=None
    )
    return None if victim is grower else victim


def victim_for_admission(
    running: list[Sequence], account: TenantAccount, room: int | None, room_of: _RoomOf = _ROOM
) -> Sequence | None:
    """Returns the last request of a tenant that has been served more and holds far more.

    `account` lacks this much `room` in the cache, or else a lane. Every tenant keeps one lane.
    """
    lanes = Counter([sequence.account for sequence in running])
    others = [other for other, n in lanes.items() if n > 1 and other.served > account.served]
    if not others:
        return None
    held = lanes if room is None else _room(running, room_of)
    hoarder = max(others, key=lambda other: held[other] / other.weight)
    if not hoards(hoarder, account, held, room or 1) or _leaving(running):
        return None
    return max((s for s in running if s.account is hoarder), key=priority)


def _leaving(running: list[Sequence]) -> bool:
    """Whether a lane and pages are about to come back anyway."""
    return any(sequence.state is not RUNNING for sequence in running)


def _room(running: list[Sequence], room_of: _RoomOf) -> dict[TenantAccount, int]:
    held: dict[TenantAccount, int] = defaultdict(int)
    for sequence in running:
        held[sequence.account] += room_of(sequence)
    return held
