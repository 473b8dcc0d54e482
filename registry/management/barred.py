"""Finds the stored versions that today's flags bar, from the catalogue alone.

A version is barred if it would be refused now, or would cover less than its owner agreed to.
"""

from collections.abc import AsyncIterator, Iterable, Mapping

import msgspec

from lorafleet.registry.errors import Refusal
from lorafleet.registry.management.service import Registry
from lorafleet.registry.planning.plan import Summary
from lorafleet.registry.storage.record import Record
from lorafleet.registry.storage.store import adapter_key
from lorafleet.registry.storage.stored_verdicts import read_outcomes


class Standing(msgspec.Struct, frozen=True, gc=False):
    """Says how one stored version stands under today's flags.

    Until it has been `planned` under them, it is not known whether they bar it.
    """

    tenant: str
    name: str
    number: int
    key: str
    has_traffic: bool
    planned: bool
    objection: Refusal | None
    summary: Summary | None = None


async def standings(
    registry: Registry,
    tenant: str,
    records: Mapping[str, Record],
    only: Iterable[tuple[str, int]] | None = None,
) -> list[Standing]:
    """Returns the standing of every version in `records`, or of `only` these names and numbers."""
    if only is None:
        only = ((name, number) for name, record in records.items() for number in record.versions)
    chosen = [(name, number, records[name].versions[number]) for name, number in only]
    keys = [adapter_key(tenant, version.digest) for *_, version in chosen]
    outcomes = await read_outcomes(registry.catalogue.redis, keys, registry.deployment.fingerprint)
    return [
        Standing(
            tenant,
            name,
            number,
            key,
            has_traffic=number in records[name].traffic,
            planned=verdict is not None,
            objection=registry.objection(verdict, version, summary) if verdict else None,
            summary=summary,
        )
        for (name, number, version), key, (summary, verdict) in zip(
            chosen, keys, outcomes, strict=True
        )
    ]


async def survey(registry: Registry) -> AsyncIterator[list[Standing]]:
    """Yields every tenant's versions that are barred or yet to be planned, a page at a time."""
    for tenant in await registry.catalogue.tenants():
        async for page in registry.catalogue.pages(tenant):
            found = await standings(registry, tenant, page)
            yield [one for one in found if one.objection or not one.planned]


async def served_names(registry: Registry, tenant: str) -> AsyncIterator[tuple[str, int, Record]]:
    """Yields each name that serves, with its record and the version that has most of its traffic.

    A name is left out if it has no traffic, or if that version is barred.
    """
    async for page in registry.catalogue.pages(tenant):
        current = [(name, record.current) for name, record in page.items() if record.current]
        for one in await standings(registry, tenant, page, current):
            if not one.objection:
                yield one.name, one.number, page[one.name]
