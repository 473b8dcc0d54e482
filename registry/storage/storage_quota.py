"""These checks say whether a tenant may make a change to the catalogue.

They run inside the change's transaction, so two changes at once cannot both take the last room.
"""

from typing import Any

from lorafleet.registry.errors import Denied
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.tenant_record import KEY_ID_PREFIX, Tenant

QUOTA_EXCEEDED = "quota_exceeded"


def check_actor(owner: Tenant, tenant_id: str, actor: str) -> None:
    """Refuses a change whose API key or tenant has gone, as can happen during a long upload."""
    revoked = actor.startswith(KEY_ID_PREFIX) and all(key.id != actor for key in owner.keys)
    if revoked or owner.deleted or owner.id != tenant_id:
        raise Denied("invalid_api_key", 401, "The key was revoked, or its tenant deleted.")


async def check_limits(
    transaction: Any, owner: Tenant, before: Record, after: Record, most_pins: int
) -> None:
    """Refuses a change that takes a tenant past a quota, or the server past `most_pins`.

    Only growth is refused, so a tenant above a lowered quota can still roll back and delete.
    """
    quota = owner.quota
    if quota.adapters is not None and after.versions and not before.versions:
        await transaction.watch(names := redis_keys.NAMES + owner.id)
        if await transaction.zcard(names) >= quota.adapters:
            raise _exceeded(f"{quota.adapters} adapter names", "Delete one")
    if quota.bytes is not None and (growth := after.upload_bytes - before.upload_bytes) > 0:
        await transaction.watch(place := redis_keys.BYTES + owner.id)
        if (held := int(await transaction.get(place) or 0)) + growth > quota.bytes:
            limit = f"{quota.bytes} bytes of uploads; it has {held}, and this adds {growth}"
            raise _exceeded(limit, "Delete versions, or set keep_versions")
    if after.pinned and not before.pinned:
        await transaction.watch(redis_keys.PINS)
        pins = await transaction.hkeys(redis_keys.PINS)
        own = sum(pin.startswith(f"{owner.id}:") for pin in pins)
        if quota.pinned is not None and own >= quota.pinned:
            raise _exceeded(f"{quota.pinned} pinned adapters", "Unpin one")
        if len(pins) >= most_pins:
            raise no_slot_to_pin("--max-loras")


def no_slot_to_pin(flag: str) -> Denied:
    return Denied(
        "no_slot_to_pin",
        409,
        f"Pinning cannot take the last slot. Unpin an adapter, or ask for more {flag}.",
    )


def _exceeded(limit: str, advice: str) -> Denied:
    return Denied(
        QUOTA_EXCEEDED, 403, f"This tenant's quota is {limit}. {advice}, or ask for more."
    )
