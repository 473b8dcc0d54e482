"""Runs a stage, or a shard of one, as a Serve replica. Routers ask stage 0 for its address."""

import asyncio
import contextlib
import os

import ray
import torch
from ray import serve

from lorafleet.cluster.common.logs import configure_logs
from lorafleet.cluster.common.memory import tune_collector
from lorafleet.cluster.common.periodic import repeat
from lorafleet.cluster.config.blueprint import Blueprint
from lorafleet.cluster.config.settings import PIPELINE_DRAIN_SECONDS
from lorafleet.cluster.deploy import autoscaling, discovery, known_weights, startup_progress
from lorafleet.cluster.deploy.rendezvous import RedisRendezvous
from lorafleet.cluster.dispatch.pipeline_server import PipelineServer
from lorafleet.cluster.dispatch.protocol import Address
from lorafleet.cluster.text.largest_image import largest_image
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.checksums import OtherWeights
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.replicas.execution.cards import find_cards
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import Output
from lorafleet.replicas.pipeline.assembly import Place
from lorafleet.replicas.pipeline.engine import Engine
from lorafleet.replicas.pipeline.worker import Worker

DRAIN_SECONDS = PIPELINE_DRAIN_SECONDS  # the default, under its released name


class StageReplica:
    """One member of a pipeline's gang. Its rank and its node decide what it holds of the model.

    The first shard of stage 0 runs the engine and serves the routers. The others follow its steps.
    """

    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        configure_logs(blueprint.settings)
        context = serve.get_replica_context()
        gang = context.gang_context
        self._rank = gang.rank if gang else 0
        self._pipeline = gang.gang_id if gang else context.replica_id.unique_id
        self._server: PipelineServer | None = None
        self._worker: Worker | None = None
        self._healthy, self._drain_seconds = True, blueprint.settings.pipeline_drain_seconds
        self._redis = Catalogue(blueprint.redis_url).redis
        try:
            self._worker = await self._start(blueprint)
        except SetupError as error:
            if isinstance(error, OtherWeights):
                await asyncio.to_thread(known_weights.forget, blueprint)
            key = discovery.fatal_key(blueprint.cluster)
            await self._redis.set(key, str(error), ex=60, nx=True)  # later ones may follow from it
            raise
        tune_collector()
        if isinstance(self._worker, Engine):
            server = PipelineServer(self._worker, blueprint.settings.max_queued_requests)
            self._address = await server.open(ray.util.get_node_ip_address())
            self._server = server
            self._announcing = repeat(
                "Announcing the pipeline",
                discovery.ANNOUNCE_SECONDS,
                lambda: discovery.announce(self._redis, blueprint.cluster, self._pipeline),
            )

    async def _start(self, blueprint: Blueprint) -> Worker:
        """Proves its links, loads its part, and starts the thread that runs the steps."""
        device = torch.device("cuda", 0) if blueprint.on_gpu else torch.device("cpu")
        torch.set_num_threads(_threads(blueprint))
        if blueprint.on_gpu:  # the start has looked at only one node of many
            await asyncio.to_thread(find_cards)
        place = await self._join(blueprint, device)
        counted = place.collectives.shard.index == 0  # every shard reads its stage's weights
        with startup_progress.reporting(blueprint) if counted else contextlib.nullcontext():
            stage = await asyncio.to_thread(self._load, blueprint, device, place)
        loop = asyncio.get_running_loop()

        def emit(outputs: list[Output]) -> None:
            if self._server:
                loop.call_soon_threadsafe(self._server.distribute, outputs)

        worker = place.worker(stage, emit)
        await asyncio.to_thread(worker.start)
        return worker

    def _load(self, blueprint: Blueprint, device: torch.device, place: Place) -> Stage:
        deployment, options, image = blueprint.deployment, blueprint.engine_options(), None
        if blueprint.on_gpu and place.leads:
            image = largest_image(deployment, blueprint.settings.max_image_pixels)
        own = place.stage, options, blueprint.store, device
        return Stage(deployment, *own, image=image, collectives=place.collectives)

    async def _join(self, blueprint: Blueprint, device: torch.device) -> Place:
        prefix = discovery.rendezvous_prefix(blueprint.cluster, self._pipeline)
        store, host = RedisRendezvous(blueprint.redis_url, prefix), ray.util.get_node_ip_address()
        options, node = blueprint.engine_options(), ray.get_runtime_context().get_node_id()
        return await asyncio.to_thread(
            Place, store, self._rank, blueprint.deployment, options, host, device, node
        )

    async def record_replica_metadata(self) -> dict[str, str]:
        """Tells Serve which pipeline this replica leads, for GangRouter to read."""
        return {"leads": self._pipeline if isinstance(self._worker, Engine) else ""}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return autoscaling.stats(self._server.counters()) if self._server else {}

    async def check_health(self) -> None:
        """Raises if the worker has failed, and remembers that, so that it is not drained."""
        if self._worker:
            self._healthy = False
            self._worker.check_health()
            self._healthy = True

    async def __del__(self) -> None:
        """Lets running requests finish, then stops. Serve calls it before it ends the replica."""
        if isinstance(self._worker, Engine):
            if self._server:
                self._announcing.cancel()
                await self._server.drain(self._drain_seconds if self._healthy else 0)
            await asyncio.to_thread(self._worker.stop)
        elif self._worker:  # Serve calls this early on a follower, which looks idle to it
            await asyncio.to_thread(self._worker.join)

    async def address(self, pipeline: str) -> Address | None:
        """Returns where routers connect, or None if this replica does not lead that pipeline."""
        return self._address if pipeline == self._pipeline and self._server else None


def _threads(blueprint: Blueprint) -> int:
    """Returns how many threads torch may use in this stage.

    In a pod the affinity shows all the node's cores, so whole CPUs that Ray assigned come first.
    """
    if blueprint.on_gpu:
        return 1
    given = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    return int(given) or max(1, int(len(os.sched_getaffinity(0)) * blueprint.device_share))
