"""The catalogue keeps each plan's verdict beside its summary.

Listings and metrics can so tell which versions today's flags bar without reading a plan.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec

from lorafleet.registry.errors import Refusal
from lorafleet.registry.planning.plan import Plan, Refused, Summary
from lorafleet.registry.storage import redis_keys

_BATCH = 1000
# It takes and returns one JSON text, since the client takes longer over 1,000 values than Redis
# does. Adapters trained alike have equal plans, so each is sent once, and keys get an index.
_READ = f"""
local distinct, index_of, indexes = {{}}, {{}}, {{}}
for at, key in ipairs(cjson.decode(ARGV[1])) do
    local both = redis.call('hmget', '{redis_keys.SUMMARIES}' .. key, ARGV[2], ARGV[3])
    local pair = both[1] and '[' .. both[1] .. ',' .. (both[2] or 'null') .. ']' or '[null,null]'
    if not index_of[pair] then
        index_of[pair] = #distinct
        table.insert(distinct, pair)
    end
    indexes[at] = index_of[pair]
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


Outcome = tuple[Summary | None, StoredVerdict | None]  # the first release stored no verdicts


async def read_outcomes(redis: Any, keys: Sequence[str], fingerprint: str) -> list[Outcome]:
    """Returns the summary and the verdict of each adapter key, or None where it lacks one."""
    fields = fingerprint, fingerprint + redis_keys.VERDICT
    found: list[Outcome] = []
    for at in range(0, len(keys), _BATCH):
        reply = await redis.eval(_READ, 0, msgspec.json.encode(keys[at : at + _BATCH]), *fields)
        texts, indexes = msgspec.json.decode(reply, type=tuple[list[msgspec.Raw], list[int]])
        distinct = [_outcome(bytes(text)) for text in texts]
        found += (distinct[index] for index in indexes)
    return found


@functools.lru_cache(1024)  # so that versions which are kept in memory share one
def _outcome(text: bytes) -> Outcome:
    return msgspec.json.decode(text, type=Outcome)
