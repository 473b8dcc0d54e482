"""A real registry without a cluster, and a check that its catalogue and store agree."""

import contextlib
import tempfile
from pathlib import Path

from lorafleet.registry.management import maintenance
from lorafleet.registry.management.service import Registry
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.storage.catalogue import Catalogue, keys_of
from lorafleet.registry.storage.store import Store, adapter_key
from lorafleet.registry.storage.tenant_record import DEFAULT_TENANT
from lorafleet.replicas.lora.host_cache import read_share


@contextlib.asynccontextmanager
async def opened(deployment, url, store):
    with tempfile.TemporaryDirectory() as scratch:
        registry = Registry(deployment, Catalogue(url), Store(str(store)), Path(scratch), slots=3)
        try:
            await registry.pair(allow_base_change=False)
            yield registry
        finally:
            await registry.close()


def plan_files(registry, files, space):
    for file, content in files.items():
        (space.folder("upload") / file).write_bytes(content)
    return make_plan(space.folder("upload"), registry.deployment, space.folder("packed"))


async def register(registry, name, files, tenant=DEFAULT_TENANT, **options):
    async with registry.workspace() as space:
        plan = plan_files(registry, files, space)
        return await registry.register(tenant, name, plan, space, **options)


async def load(registry, name, number=None, tenant=DEFAULT_TENANT):
    """Reads a version as a router and a stage do, with every checksum. Returns its bytes."""
    record = await registry.catalogue.record(tenant, name)
    version, deployment = record.versions[number or record.current], registry.deployment
    plan, _ = await registry.plan_of(tenant, version)
    key = adapter_key(tenant, version.digest)
    share = read_share(registry.store, deployment, deployment.stage_layers[0], key)
    assert len(share.sites) == len(plan.applied) > 0
    return share.data.numpy().tobytes()


def stored_keys(registry):
    top = Path(registry.store.location, "adapters")
    return {str(folder.relative_to(top)) for folder in top.glob("*/*")}


async def assert_in_step(registry):
    """After a collection every version loads, no other file is left, and the sums are right."""
    await maintenance.collect(registry, grace=0)
    catalogue, used = registry.catalogue, set()
    for tenant in await catalogue.tenants():
        records = await catalogue.page(tenant)
        for name, record in records.items():
            used |= keys_of(tenant, record)
            for number in record.versions:
                await load(registry, name, number, tenant)
        size = sum(record.upload_bytes for record in records.values())
        assert await catalogue.storage(tenant) == {"adapters": len(records), "bytes": size}
    assert stored_keys(registry) == used
    assert await catalogue.marked() == []
    for index in ("users", "summaries"):
        assert len(await catalogue.redis.keys(f"lorafleet:{index}:*")) == len(used)
