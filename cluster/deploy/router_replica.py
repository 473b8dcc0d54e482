"""A router is a Serve replica that runs its own uvicorn on the public port.

Serve's proxy is not used, because it buffers request bodies without limit.
"""

import asyncio
import logging
from typing import Any

import uvicorn
from redis import RedisError

from lorafleet.cluster.accounting import call_counters, refusals, usage, version_stats
from lorafleet.cluster.common.logs import configure_logs
from lorafleet.cluster.common.memory import tune_collector
from lorafleet.cluster.common.periodic import repeat
from lorafleet.cluster.common.turns import tune_process
from lorafleet.cluster.config.blueprint import Blueprint
from lorafleet.cluster.config.settings import ROUTER_DRAIN_SECONDS
from lorafleet.cluster.deploy import discovery
from lorafleet.cluster.host.locks import bind
from lorafleet.cluster.http.app import create_app
from lorafleet.cluster.http.connection import BoundedConnection
from lorafleet.cluster.http.middleware.request_log import RequestLog
from lorafleet.cluster.monitoring.traces import Traces
from lorafleet.cluster.serving.context import FleetContext
from lorafleet.registry.management import maintenance
from lorafleet.registry.management.maintainer import RENEW_SECONDS
from lorafleet.registry.uploads.scratch import sweep

log = logging.getLogger(__name__)
DRAIN_SECONDS = ROUTER_DRAIN_SECONDS  # the default, under its released name


def start_tasks(fleet: FleetContext) -> list[asyncio.Task[None]]:
    """Starts a router's periodic tasks. While nothing happens, few of them ask Redis anything."""
    catalogue, maintainer = fleet.registry.catalogue, fleet.maintainer
    fingerprint, pipelines = fleet.deployment.fingerprint, fleet.pipelines

    async def meet_pipelines() -> None:
        pipelines.meet(await discovery.announced(catalogue.redis, fleet.cluster))
        if len(pipelines.ready) >= fleet.settings.pipelines:
            await asyncio.sleep(0.75)  # none is missing, so there is no hurry

    async def tidy_pipelines() -> None:
        if any(each.counters.slot_loads for each in pipelines.ready):
            await pipelines.forget(await catalogue.unused(await catalogue.marked()))
            await fleet.keep_pinned()

    async def lease_files() -> None:
        await catalogue.lease(fleet.in_use, maintenance.LEASE_SECONDS)

    return [
        repeat("Following the catalogue", 0, fleet.mirror.follow),
        repeat("Settling quotas", 0, fleet.quotas.follow),
        repeat("Counting usage", usage.FLUSH_SECONDS, fleet.ledger.flush),
        repeat("Counting calls", call_counters.FLUSH_SECONDS, fleet.meters.flush),
        repeat("Counting by version", version_stats.FLUSH_SECONDS, fleet.stats.flush),
        repeat("Counting refusals", refusals.FLUSH_SECONDS, fleet.refusals.flush),
        repeat("Looking for pipelines", 0.25, meet_pipelines),
        repeat("Keeping pins and freeing deleted adapters", 1, tidy_pipelines),
        repeat("Leasing files", 1, lease_files),
        repeat("Keeping the packed forms", 60, lambda: catalogue.renew_fingerprint(fingerprint)),
        repeat("Listing the stored versions", 5, fleet.inventory.keep_up),
        repeat("Leasing the maintenance", RENEW_SECONDS, maintainer.renew),
        repeat("Planning stored adapters", 1, maintainer.plan),
        repeat("Collecting unused files", 1, maintainer.collect),
        repeat("Collecting packed forms", 10, maintainer.collect_packed),
    ]


class Router:
    """Serves HTTP, and runs the periodic tasks that keep the router in step with Redis."""

    async def __init__(self, blueprint: Blueprint, stages: Any) -> None:  # type: ignore[misc]
        configure_logs(blueprint.settings)
        sweep(blueprint.scratch_root)
        self._fleet = fleet = FleetContext(blueprint, stages)
        self._tasks = start_tasks(fleet)
        endpoint = blueprint.settings.otlp_traces_endpoint
        self._traces = Traces(endpoint) if endpoint else None
        config = uvicorn.Config(
            RequestLog(create_app(fleet), self._traces, fleet.refusals),
            http=BoundedConnection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=blueprint.settings.router_drain_seconds,
        )
        self._server = uvicorn.Server(config)
        listener = bind(blueprint.settings.host, blueprint.settings.port, shared=True)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        tune_collector()
        tune_process()

    async def count_pipelines(self) -> int:
        return len(self._fleet.pipelines.ready)

    async def check_health(self) -> None:
        """Has Serve replace this replica if its HTTP server has stopped unasked."""
        if self._serving.done() and not self._server.should_exit:
            raise RuntimeError("The HTTP server has stopped.") from self._serving.exception()

    async def drain(self) -> None:
        """Stops listening, lets running requests finish, then lets go of the pipelines."""
        self._server.should_exit = True
        await self._serving
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        fleet = self._fleet
        try:
            async with fleet.mirror.patience():
                for flush in (fleet.ledger.flush, fleet.quotas.settle, fleet.meters.flush):
                    await flush()
                await fleet.stats.flush()
                await fleet.refusals.flush()
                await fleet.maintainer.release()
        except RedisError as error:
            log.error("Redis did not take the last counts: %r. %s", error, fleet.ledger.unwritten())
        await fleet.close()
        if self._traces:
            await asyncio.to_thread(self._traces.close)

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):  # Serve calls this after a failed start too
            await self.drain()
