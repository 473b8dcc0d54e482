"""The first release kept no history of which version had all traffic. Its audit trail has one."""

from collections.abc import Mapping
from typing import Any

from lorafleet.registry.storage.change_feed import audit_trail
from lorafleet.registry.storage.record import Record

_BATCH = 1000


async def recover_history(redis: Any, tenant: str, records: Mapping[str, Record]) -> None:
    """Fills in `served` on each of a tenant's records that lacks it, in one pass over the trail.

    That release rolled back by moving the traffic, so a change that returns it to an earlier holder
    counts as a rollback. Where the trail has been trimmed, the history begins later: a rollback may
    then be refused, but goes to no version that did not serve.
    """
    lacking = {name: record for name, record in records.items() if record.served is None}
    replays = {name: Record() for name, record in lacking.items() if len(record.versions) > 1}
    after = None
    while replays and (page := await audit_trail(redis, tenant, after, _BATCH)):
        after = page[-1]["id"]
        for entry in page:
            if len(entry.get("traffic", ())) == 1 and (past := replays.get(entry["adapter"])):
                (number,) = map(int, entry["traffic"])
                returns = entry["action"] == "change" and number in (past.served or ())
                past.serve(number, rolling_back=returns or entry["action"] == "rollback")
    for name, record in lacking.items():
        record.served = replays.get(name, record).served
        record.note_traffic()
