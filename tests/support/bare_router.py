"""A router in the test's own event loop: its routes and periodic tasks, but no Ray or pipeline."""

import asyncio
import contextlib
import time
import uuid

import httpx

from lorafleet.cluster.config.blueprint import Blueprint, describe
from lorafleet.cluster.config.settings import load_settings
from lorafleet.cluster.deploy.router_replica import start_tasks
from lorafleet.cluster.http.app import create_app
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.storage.store import Store
from support.tenants import ADMIN_KEY, bearer


class BareRouter:
    def __init__(self, fleet):
        self.fleet, self.tasks = fleet, start_tasks(fleet)
        transport = httpx.ASGITransport(create_app(fleet))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    def call(self, key, method, path, headers=None, **options):
        return self.http.request(method, path, headers=bearer(key) | (headers or {}), **options)

    def put(self, key, name, files):
        parts = [("files", file) for file in files.items()]
        return self.call(key, "PUT", f"/v1/adapters/{name}", files=parts)

    def admin(self, method, path="", **options):
        return self.call(ADMIN_KEY, method, f"/admin/tenants{path}", **options)

    async def new_tenant(self, **body):
        """Returns its API key."""
        response = await self.admin("POST", json={"name": f"t{uuid.uuid4().hex[:8]}"} | body)
        assert response.status_code == 201, response.text
        return response.json()["api_key"]

    async def die(self):
        """Stops its tasks with no last word to Redis."""
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def bare_router(base, redis_url, state, **flags):
    flags = {"model": str(base), "state_dir": state, "admin_key": ADMIN_KEY} | flags
    settings, store = load_settings(flags), Store(str(state / "store"))
    blueprint = Blueprint(
        "c", settings, describe(settings, False), redis_url, store, None, False, 1
    )
    fleet = FleetContext(blueprint, None)
    await fleet.registry.pair(allow_base_change=False)
    router = BareRouter(fleet)
    try:
        yield router
    finally:
        await router.die()
        await fleet.close()


async def soon(condition, seconds=20):
    """Awaits `condition()` until it is true."""
    deadline = time.monotonic() + seconds
    while not (found := await condition()):
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        await asyncio.sleep(0.05)
    return found
