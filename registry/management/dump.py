"""A dump is the catalogue as lines of JSON, which any version of Redis can take back.

Indexes are left out and built anew, so they agree with the records whenever those were read.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from lorafleet.registry.management.tenant_admin import write_tenant
from lorafleet.registry.storage import redis_keys
from lorafleet.registry.storage.catalogue import Catalogue, write_record
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.tenant_record import Tenant, name_of

_BATCH = 1000
_PRIMARY = redis_keys.RECORD, redis_keys.TENANT


async def dump(catalogue: Catalogue) -> bytes:
    """Returns the tenants, records, usage and audit trails, each as a line [kind, place, value]."""
    redis = catalogue.redis
    records, tenants = [await _strings(redis, prefix) for prefix in _PRIMARY]
    rows: list[tuple[str, str, Any]] = [("tenant", *tenant) for tenant in tenants.items()]
    for place, record in records.items():
        tenant_id = place.partition(":")[0]
        owner = Tenant.decode(tenants.get(name_of(tenant_id)), name_of(tenant_id))
        if owner.id == tenant_id and not owner.deleted:
            rows.append(("record", place, record))
    # These are read after the records, so a digest that leaves one meanwhile is not missed.
    hashes = [redis_keys.REJECTIONS]
    for prefix in (redis_keys.PAST, redis_keys.METADATA, redis_keys.USAGE):
        hashes += await _places(redis, prefix)
    for place in hashes:
        rows.append(("counts", place, await redis.hgetall(place)))
    for place in await _places(redis, redis_keys.DAYS):
        rows.append(("days", place, await redis.zrange(place, 0, -1)))
    for place in await _places(redis, redis_keys.AUDIT):
        entries: list[Any] = []
        while page := await redis.xrange(
            place, f"({entries[-1][0]}" if entries else "-", "+", _BATCH
        ):
            entries += page
        rows.append(("trail", place, entries))
    return msgspec.json.Encoder().encode_lines(rows)


async def load(catalogue: Catalogue, lines: bytes) -> None:
    """Writes a dump into the catalogue. Loading the same lines again changes nothing."""
    batch = catalogue.redis.pipeline()
    for kind, place, value in _rows(lines):
        if kind == "tenant":
            write_tenant(batch, Tenant.decode(value, place))
        elif kind == "record":
            tenant_id, _, name = place.partition(":")
            write_record(batch, tenant_id, name, Record(), Record.decode(value), 0)
            batch.delete(redis_keys.BYTES + tenant_id)  # it is counted on first need
        elif kind == "days":
            batch.zadd(place, dict.fromkeys(value, 0))
        elif kind == "trail":
            batch.delete(place)
            for at, fields in value:
                batch.xadd(place, fields, at)
        elif value:
            batch.hset(place, mapping=value)
        if len(batch) >= _BATCH:
            await batch.execute()
    await batch.execute()


def used_keys(lines: bytes) -> dict[str, list[str]]:
    """Returns the adapter key of every upload that a dump needs, with the versions that have it."""
    users = defaultdict(list)
    for kind, place, value in _rows(lines):
        if kind == "record":
            tenant_id, _, name = place.partition(":")
            for number, version in Record.decode(value).versions.items():
                users[adapter_key(tenant_id, version.digest)].append(
                    f"{name}@{number} of {name_of(tenant_id)}"
                )
    return users


async def is_blank(catalogue: Catalogue) -> bool:
    """Says whether the catalogue has neither records nor tenants."""
    return not any([await _places(catalogue.redis, prefix) for prefix in _PRIMARY])


def _rows(lines: bytes) -> Iterator[tuple[str, str, Any]]:
    return map(msgspec.json.Decoder(tuple[str, str, Any]).decode, lines.splitlines())


async def _places(redis: Any, prefix: str) -> list[str]:
    return sorted({place async for place in redis.scan_iter(f"{prefix}*", 10 * _BATCH)})


async def _strings(redis: Any, prefix: str) -> dict[str, str]:
    places, found = await _places(redis, prefix), {}
    for at in range(0, len(places), _BATCH):
        page = places[at : at + _BATCH]
        for place, value in zip(page, await redis.mget(page), strict=True):
            if value:
                found[place.removeprefix(prefix)] = value
    return found
