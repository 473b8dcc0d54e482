"""The catalogue keeps each plan's verdict beside its summary.

Listings and metrics can so tell which versions today's flags bar without reading a plan.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec

from lorafleet.registry.errors import Refusal
from lorafleet.registry.planning.plan import Plan, Refused
from lorafleet.registry.storage import redis_keys

_BATCH = 1000
# Returns one JSON text: the client takes longer over 1,000 replies than Redis does.
_READ = """
local found = {}
for at, place in ipairs(KEYS) do
    local both = redis.call('hmget', place, ARGV[1], ARGV[2])
    found[at] = both[1] and both[2] or 'null'
end
return cjson.encode(found)
"""


class StoredVerdict(msgspec.Struct, omit_defaults=True):
    """Holds as much of a plan as decides whether a version is served, and answers as a Plan does.

    For an adapter that applies in full it is empty.
    """

    refused: Refused | None = None
    short: Refused | None = None
    lost: list[str] = []

    @classmethod
    def of(cls, plan: Plan) -> "StoredVerdict":
        if plan.refused:
            return cls(plan.refused)
        short = plan.shortfall()
        return cls(None, Refused(short.code, short.message) if short else None, plan.lost)

    def shortfall(self) -> Refusal | None:
        return Refusal(self.short.code, self.short.message) if self.short else None

    def verdict(self, strict: bool) -> Refusal | None:
        found = self.refused or (self.short if strict else None)
        return Refusal(found.code, found.message) if found else None


async def read_verdicts(
    redis: Any, keys: Sequence[str], fingerprint: str
) -> list[StoredVerdict | None]:
    """Returns the verdict for each adapter key, or None if it is yet to be planned."""
    decode = functools.cache(msgspec.json.Decoder(StoredVerdict | None).decode)
    found: list[StoredVerdict | None] = []
    for at in range(0, len(keys), _BATCH):
        places = [redis_keys.SUMMARIES + key for key in keys[at : at + _BATCH]]
        fields = fingerprint, fingerprint + redis_keys.VERDICT
        found += map(
            decode, msgspec.json.decode(await redis.eval(_READ, len(places), *places, *fields))
        )
    return found
