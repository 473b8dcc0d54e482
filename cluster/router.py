"""A router as a Serve replica: its own uvicorn on the public port, and its background chores."""

import asyncio
from typing import Any

import uvicorn

from lorafleet.cluster import live
from lorafleet.cluster.blueprint import Blueprint
from lorafleet.cluster.chores import repeat
from lorafleet.cluster.claims import bind
from lorafleet.cluster.fleet import Fleet
from lorafleet.cluster.http.app import create_app
from lorafleet.cluster.logs import configure_logs
from lorafleet.registry import upkeep
from lorafleet.registry.scratch import sweep

DRAIN_SECONDS = 60


class Router:
    async def __init__(self, blueprint: Blueprint, stages: Any) -> None:  # type: ignore[misc]
        configure_logs()
        sweep(blueprint.scratch_root)
        self._fleet = fleet = Fleet(blueprint, stages)
        registry, catalogue = fleet.registry, fleet.registry.catalogue

        async def meet_pipelines() -> None:
            fleet.pipelines.meet(await live.announced(catalogue.redis, blueprint.cluster))

        async def free_deleted() -> None:
            unused = {key for key in await catalogue.marked() if not await catalogue.is_used(key)}
            await fleet.pipelines.forget(unused)
            await upkeep.collect(registry)

        self._chores = [
            repeat("Looking for pipelines", 0.25, meet_pipelines),
            repeat(
                "Renewing leases", 1, lambda: catalogue.lease(fleet.in_use, upkeep.LEASE_SECONDS)
            ),
            repeat("Freeing deleted adapters", 0.5, free_deleted),
            repeat("Planning stored adapters", 60, lambda: upkeep.plan_all(registry)),
        ]
        config = uvicorn.Config(
            create_app(fleet),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        listener = bind(blueprint.settings.host, blueprint.settings.port, shared=True)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def count_pipelines(self) -> int:
        return len(self._fleet.pipelines.ready)

    async def check_health(self) -> None:
        if self._serving.done() and not self._server.should_exit:
            raise RuntimeError("The HTTP server has stopped.") from self._serving.exception()

    async def drain(self) -> None:
        """Stops listening, lets running requests finish, then lets go of the pipelines."""
        self._server.should_exit = True
        await self._serving
        for chore in self._chores:
            chore.cancel()
        await self._fleet.close()

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):  # Serve calls this after a failed start too
            await self.drain()
