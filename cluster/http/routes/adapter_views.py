"""Writes what the API says of a stored adapter: its row in a listing, and its whole report."""

from collections import defaultdict
from itertools import islice
from typing import Any

from msgspec import Raw
from redis import RedisError

from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.errors import Refusal
from lorafleet.registry.management.barred import Standing, standings
from lorafleet.registry.planning.report import report
from lorafleet.registry.storage import metadata
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.store import adapter_key

_VERSIONS_AT_ONCE = 256  # so that a long listing leaves the event loop to others in between


async def entries(
    fleet: FleetContext, tenant: str, records: dict[str, Record]
) -> list[dict[str, Any]]:
    """Returns each name's row in a listing. It reads no plan, so it is quick and needs no store."""
    found: defaultdict[str, dict[int, Standing]] = defaultdict(dict)
    versions = ((name, number) for name, record in records.items() for number in record.versions)
    described: dict[tuple[str, int], Raw] = {}
    while some := list(islice(versions, _VERSIONS_AT_ONCE)):
        for one in await standings(fleet.registry, tenant, records, some):
            found[one.name][one.number] = one
        having = [(name, n) for name, n in some if records[name].versions[n].metadata_bytes]
        described |= await metadata.read(fleet.registry.catalogue.redis, tenant, having)
    return [_entry(name, record, found[name], described) for name, record in records.items()]


def _entry(
    name: str, record: Record, standing: dict[int, Standing], described: dict[tuple[str, int], Raw]
) -> dict[str, Any]:
    number = record.default_version
    return {
        "name": name,
        "version": number,
        "digest": record.versions[number].digest,
        "active": record.current is not None and not standing[number].objection,
        "refused": notice(standing[number].objection),
        "versions": [
            {"version": n, "digest": v.digest, "created": v.created, "bytes": v.upload_bytes}
            | {"planned": standing[n].planned, "refused": notice(standing[n].objection)}
            | {"metadata": described.get((name, n), metadata.NONE)}
            for n, v in record.versions.items()
        ],
        "traffic": record.traffic,
        "rolls_back_to": record.rolls_back_to,
        "pinned": record.pinned,
        "keep_versions": record.keep_versions,
    }


def notice(objection: Refusal | None) -> dict[str, str] | None:
    return {"code": objection.code, "message": objection.message} if objection else None


async def shown(
    fleet: FleetContext, tenant: str, name: str, record: Record, number: int | None
) -> dict[str, Any]:
    """Returns the entry and report of version `number`, by default the one with most traffic."""
    number = number or record.default_version
    key = adapter_key(tenant, record.versions[number].digest)
    plan, _ = await fleet.registry.plan_of(tenant, record.versions[number])
    objection = fleet.registry.objection(plan, record.versions[number])
    body = await entry_of(fleet, tenant, name, record) | report(
        plan, fleet.deployment, name, number, number in record.traffic and not objection
    )
    body["refused"], body["mix"] = notice(objection), record.versions[number].mix
    body["resident"] = [
        {"pipeline": pipeline.id, "where": "slot" if key in pipeline.residency.slots else "host"}
        for pipeline in fleet.pipelines.ready
        if key in pipeline.residency.slots or key in pipeline.residency.host
    ]
    return body


async def entry_of(fleet: FleetContext, tenant: str, name: str, record: Record) -> dict[str, Any]:
    """Returns one name's row. While Redis is away, it lacks metadata and what is barred."""
    try:
        async with fleet.mirror.patience():
            return (await entries(fleet, tenant, {name: record}))[0]
    except RedisError:
        unknown = Standing(tenant, name, 0, "", has_traffic=False, planned=False, objection=None)
        return _entry(name, record, dict.fromkeys(record.versions, unknown), {})
