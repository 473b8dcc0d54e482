"""At a start, records that the first release stored are written again in today's form.

That release can still read them, so both can share one Redis during an upgrade. A record that it
writes meanwhile is upgraded by its next change here, or by the next start.
"""

import logging

from lorafleet.registry.storage import long_records, redis_client, redis_keys
from lorafleet.registry.storage.catalogue import Catalogue, write_record
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.tenant_record import Tenant, name_of
from lorafleet.registry.storage.traffic_history import recover_history

log = logging.getLogger(__name__)
_ATTEMPTS = 3


async def upgrade_records(catalogue: Catalogue) -> None:
    """Gives old records their history of traffic, and makes long ones cheap to call."""
    for tenant in await catalogue.tenants():
        async for page in catalogue.pages(tenant):
            if names := [name for name, record in page.items() if _is_outdated(record)]:
                await _upgrade(catalogue, tenant, names)


def _is_outdated(record: Record) -> bool:
    """Says whether a record gains from an upgrade. A short one with one version does not."""
    return record.served is None and (
        len(record.versions) > 1 or len(long_records.encode(record)) > long_records.LONG
    )


async def _upgrade(catalogue: Catalogue, tenant: str, names: list[str]) -> None:
    """Upgrades these records in one transaction, unless other writers keep coming between."""
    places = [redis_keys.TENANT + name_of(tenant), *(redis_keys.record(tenant, n) for n in names)]
    await catalogue.storage(tenant)  # or writing a record would start a missing total from zero
    for _ in range(_ATTEMPTS):
        async with catalogue.redis.pipeline() as transaction:
            with redis_client.ignoring_conflicts():
                await transaction.watch(*places)
                stored_owner, *stored = await transaction.mget(places)
                owner = Tenant.decode(stored_owner, name_of(tenant))
                if owner.deleted or owner.id != tenant:
                    return
                records = dict(zip(names, map(Record.decode, stored), strict=True))
                await recover_history(catalogue.redis, tenant, records)
                transaction.multi()
                for name, record in records.items():
                    write_record(transaction, tenant, name, record, record, 0)
                await transaction.execute()
                return
    log.info("%d old records of %s are busy, and are upgraded as they change.", len(names), tenant)
