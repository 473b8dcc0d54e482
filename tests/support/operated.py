"""A router in the test's process as an operator runs it, and ways to put it into a state."""

import contextlib
import time

from lorafleet.cluster.dispatch.pipeline_server import PipelineServer
from lorafleet.registry.management import maintenance
from lorafleet.registry.storage.catalogue import write_record
from lorafleet.registry.storage.record import Record
from support import shelf
from support.cluster import eventually
from support.local_router import local_router
from support.models import deploy
from support.tenants import ADMIN_KEY

TARGETS = ["qkv_proj", "o_proj", "gate_up_proj"]


@contextlib.contextmanager
def operated(base, state):
    """It has two stages of four slots, and does not serve `down_proj`."""
    flags = {"pipeline_parallel_size": 2, "lora_target_modules": TARGETS, "metrics_key": "watcher"}
    with local_router(base, state, flags | {"max_loras": 4}, max_loras=4, max_num_seqs=4) as site:
        site.base = base
        yield site


def view_of(site):
    response = site.line.call(ADMIN_KEY, "GET", "/admin/cluster")
    assert response.status_code == 200, response.text
    return response.json()


def problems_of(site):
    return {problem["code"]: problem for problem in view_of(site)["problems"]}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("adapter_*")}


def store(site, tenant, named_files):
    """Registers many adapters, faster than the route could."""

    async def register():
        async with shelf.opened(site.deployment, site.redis.url, site.store.location) as registry:
            for name, files in named_files:
                await shelf.register(registry, name, files, tenant)

    site.run(register())


def copy_name(site, tenant, name, others):
    """Gives each of `others` the versions that `name` has."""

    async def copy():
        catalogue = site.fleet.registry.catalogue
        record, batch = await catalogue.record(tenant, name), catalogue.redis.pipeline()
        for other in others:
            write_record(batch, tenant, other, Record(), record, time.time())
        await batch.execute()

    site.run(copy())


def store_under_wider_flags(site, tenant, name, folder):
    """Registers a version as a server did that served every module, so that today's may bar it."""

    async def register():
        async with shelf.opened(deploy(site.base), site.redis.url, site.store.location) as wide:
            await shelf.register(wide, name, files_of(folder), tenant)
        await maintenance.plan_all(site.fleet.registry)

    site.run(register())


@contextlib.contextmanager
def pipeline_down(site):
    """Ends stage 0's side of the link, and afterwards has the router meet a new one."""

    async def close():
        site._server.close()

    async def reopen():
        site._server = PipelineServer(site.engine)
        site.address = await site._server.open("127.0.0.1")
        site.fleet.pipelines.meet(["successor"])

    site.run(close())
    eventually(lambda: not site.fleet.pipelines.ready)
    try:
        yield
    finally:
        site.run(reopen())
        eventually(lambda: site.fleet.pipelines.ready)
