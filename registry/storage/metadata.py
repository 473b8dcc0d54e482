"""A version's metadata is a few strings of its owner's, such as a trainer's step or a commit."""

from collections.abc import Sequence
from typing import Any

import msgspec

from lorafleet.registry import limits
from lorafleet.registry.errors import Denied
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.storage_quota import QUOTA_EXCEEDED

TENANT_BYTES = 16 * limits.MIB
NONE = msgspec.Raw(b"{}")
_TOTAL = ""


def encode(strings: dict[str, str]) -> bytes:
    return msgspec.json.encode(strings) if strings else b""


async def check_room(redis: Any, tenant: str, growth: int) -> None:
    held = int(await redis.hget(redis_keys.METADATA + tenant, _TOTAL) or 0)
    if growth > 0 and held + growth > TENANT_BYTES:
        message = f"A tenant's versions may have {TENANT_BYTES} bytes of metadata. Remove some."
        raise Denied(QUOTA_EXCEEDED, 403, message)


def write(transaction: Any, tenant: str, name: str, number: int, encoded: bytes) -> None:
    """Queues the write of what `encode` gave. The version's `metadata_bytes` must be its size."""
    if encoded:
        transaction.hset(redis_keys.METADATA + tenant, f"{name}@{number}", encoded)


def follow_record(transaction: Any, tenant: str, name: str, before: Record, after: Record) -> None:
    """Queues the removal of the metadata that a record no longer has, and the new total."""
    had, has = _sizes(before), _sizes(after)
    if gone := [f"{name}@{number}" for number in had.keys() - has.keys()]:
        transaction.hdel(redis_keys.METADATA + tenant, *gone)
    if growth := sum(has.values()) - sum(had.values()):
        transaction.hincrby(redis_keys.METADATA + tenant, _TOTAL, growth)


async def read(
    redis: Any, tenant: str, versions: Sequence[tuple[str, int]]
) -> dict[tuple[str, int], msgspec.Raw]:
    """Returns the metadata of those of these names and numbers that have any, as JSON."""
    fields = [f"{name}@{number}" for name, number in versions]
    stored = fields and await redis.hmget(redis_keys.METADATA + tenant, fields)
    return {own: msgspec.Raw(text) for own, text in zip(versions, stored, strict=True) if text}


def _sizes(record: Record) -> dict[int, int]:
    return {n: own.metadata_bytes for n, own in record.versions.items() if own.metadata_bytes}
