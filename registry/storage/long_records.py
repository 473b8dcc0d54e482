"""A call costs the same however long its name's record is, as it is with thousands of versions.

A long record is stored with a stamp, the hash of its text, as its first field. A router that has
decoded it then asks Redis for the stamp alone. A record that an earlier release wrote has none, and
is read whole.
"""

import hashlib
from typing import Any

import msgspec
from cachetools import LRUCache

from lorafleet.registry.storage.record import Record

LONG = 2048  # bytes of JSON, or about ten versions
_KEPT = 32 << 20  # bytes of JSON in one router
_OPENING, _DIGITS = '{"stamp":"', 32
_HEAD = len(_OPENING) + _DIGITS


def encode(record: Record) -> bytes:
    """Returns a record as it is stored: as JSON, with a stamp if it is long."""
    text = msgspec.json.encode(record)
    if len(text) <= LONG:
        return text
    return f'{_OPENING}{hashlib.sha256(text).hexdigest()[:_DIGITS]}",'.encode() + text[1:]


class LongRecords:
    """Keeps the long records that a router last used, decoded. Callers must not change them."""

    def __init__(self) -> None:
        self._known: LRUCache[str, tuple[str, Record]] = LRUCache(
            _KEPT, getsizeof=lambda known: min(len(known[0]), _KEPT)
        )

    async def fetch(self, redis: Any, place: str) -> str | None:
        """Returns the text that is stored at the Redis key `place` now."""
        known = self._known.get(place)
        if known and await redis.getrange(place, 0, _HEAD - 1) == known[0][:_HEAD]:
            return known[0]
        self._known.pop(place, None)
        stored: str | None = await redis.get(place)
        return stored

    def decode(self, place: str, stored: str | None) -> Record:
        if not (stored and stored.startswith(_OPENING)):
            return Record.decode(stored)
        known = self._known.get(place)
        if not (known and known[0][:_HEAD] == stored[:_HEAD]):
            known = self._known[place] = stored, Record.decode(stored)
        return known[1]
