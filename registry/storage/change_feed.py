"""What a write tells others, in its own transaction: routers' mirrors, and the audit trail."""

from dataclasses import dataclass
from typing import Any

import msgspec

from lorafleet.registry.storage.record import Record

CHANGES = "lorafleet:changes"
CHANGES_KEPT = 256  # a router that falls further behind reads everything anew
AUDIT_KEPT = 100_000  # entries of each tenant

OPERATOR = "operator"  # the actor of what no request asked for, such as --lora-modules


@dataclass(frozen=True)
class AuditedAction:
    actor: str
    action: str


def publish(transaction: Any, place: str, value: bytes) -> None:
    """Sets a key that routers mirror."""
    transaction.set(place, value)
    transaction.xadd(CHANGES, {"place": place, "value": value}, maxlen=CHANGES_KEPT)


def audit(transaction: Any, tenant_id: str, deed: AuditedAction, facts: dict[str, Any]) -> None:
    entry = msgspec.json.encode({"actor": deed.actor, "action": deed.action} | facts)
    transaction.xadd(f"lorafleet:audit:{tenant_id}", {"entry": entry}, maxlen=AUDIT_KEPT)


def difference(before: Record, after: Record) -> dict[str, Any]:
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
    redis: Any, tenant_id: str, after: str | None, limit: int
) -> list[dict[str, Any]]:
    """Oldest first."""
    start = f"({after}" if after else "-"
    entries = await redis.xrange(f"lorafleet:audit:{tenant_id}", start, "+", limit)
    return [
        {"id": at, "time": int(at.partition("-")[0]) / 1000} | msgspec.json.decode(fields["entry"])
        for at, fields in entries
    ]
