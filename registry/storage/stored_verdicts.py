"""The catalogue keeps each plan's verdict beside its summary.

Listings and metrics can so tell which versions today's flags bar without reading a plan.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from lorafleet.registry.errors import Refusal
from lorafleet.registry.planning.plan import Plan, Refused
from lorafleet.registry.storage import redis_keys

_BATCH = 1000
# It takes and returns one JSON text, since the client takes longer over 1,000 values than Redis
# does. Adapters trained alike have equal verdicts, so each is sent once, and keys get an index.
_READ = f"""
local distinct, index_of, indexes = {{}}, {{}}, {{}}
for at, key in ipairs(cjson.decode(ARGV[1])) do
    local both = redis.call('hmget', '{redis_keys.SUMMARIES}' .. key, ARGV[2], ARGV[3])
    local verdict = both[1] and both[2] or 'null'
    if not index_of[verdict] then
        index_of[verdict] = #distinct
        table.insert(distinct, verdict)
    end
    indexes[at] = index_of[verdict]
end
return '[[' .. table.concat(distinct, ',') .. '],' .. cjson.encode(indexes) .. ']'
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
    fields = fingerprint, fingerprint + redis_keys.VERDICT
    found: list[StoredVerdict | None] = []
    for at in range(0, len(keys), _BATCH):
        reply = await redis.eval(_READ, 0, msgspec.json.encode(keys[at : at + _BATCH]), *fields)
        distinct, indexes = msgspec.json.decode(
            reply, type=tuple[list[StoredVerdict | None], list[int]]
        )
        found += (distinct[index] for index in indexes)
    return found
