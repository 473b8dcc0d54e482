"""A write to the catalogue is also told to the routers' mirrors and to the audit trail.

Both happen in the write's own transaction, so neither can miss a change or invent one.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.record import Record

CHANGES_KEPT = 256  # a router that falls further behind reads everything anew
TOLD_BYTES = 65_536  # a longer record is told as empty, so a mirror drops its copy and reads anew
AUDIT_KEPT = 100_000  # entries of each tenant

OPERATOR = "operator"  # the actor of what no request asked for, such as --lora-modules


@dataclass(frozen=True)
class AuditedAction:
    """Says who does what, for the audit trail. The actor is an API key's id, or a role."""

    actor: str
    action: str


def publish(transaction: Any, place: str, value: bytes) -> None:
    """Queues the write of a Redis key that routers mirror, and its entry in the change feed."""
    transaction.set(place, value)
    told = b"" if len(value) > TOLD_BYTES and place.startswith(redis_keys.RECORD) else value
    transaction.xadd(redis_keys.CHANGES, {"place": place, "value": told}, maxlen=CHANGES_KEPT)


def retract(transaction: Any, place: str) -> None:
    """Queues the removal of a Redis key that routers mirror."""
    transaction.delete(place)
    transaction.xadd(redis_keys.CHANGES, {"place": place, "value": b""}, maxlen=CHANGES_KEPT)


def audit(transaction: Any, tenant_id: str, deed: AuditedAction, facts: dict[str, Any]) -> None:
    """Queues an entry in a tenant's audit trail."""
    entry = msgspec.json.encode({"actor": deed.actor, "action": deed.action} | facts)
    transaction.xadd(redis_keys.AUDIT + tenant_id, {"entry": entry}, maxlen=AUDIT_KEPT)


def difference(before: Record, after: Record) -> dict[str, Any]:
    """Describes, for the audit trail, what changed between two states of a record."""
    facts: dict[str, Any] = {}
    for number, version in after.versions.items():
        if version != before.versions.get(number):
            facts |= {"version": number, "digest": version.digest}
    for field in ("traffic", "pinned", "keep_versions"):
        if getattr(after, field) != getattr(before, field):
            facts[field] = getattr(after, field)
    if removed := sorted(before.versions.keys() - after.versions.keys()):
        facts["removed"] = removed
    return facts


async def audit_trail(
    redis: Any, tenant_id: str, after: str | None, limit: int, newest_first: bool = False
) -> list[dict[str, Any]]:
    """Returns a tenant's audit entries that follow the id `after`, by default oldest first."""
    read, first, last = (redis.xrevrange, "+", "-") if newest_first else (redis.xrange, "-", "+")
    entries = await read(redis_keys.AUDIT + tenant_id, f"({after}" if after else first, last, limit)
    return [
        {"id": at, "time": int(at.partition("-")[0]) / 1000} | msgspec.json.decode(fields["entry"])
        for at, fields in entries
    ]
