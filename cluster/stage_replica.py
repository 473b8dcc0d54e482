"""A stage as a Serve replica. Only stage 0 takes calls; their first argument names the pipeline."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import msgspec
import ray
import torch
from ray import serve

from lorafleet.cluster import live
from lorafleet.cluster.blueprint import Blueprint
from lorafleet.cluster.chores import repeat
from lorafleet.cluster.logs import configure_logs
from lorafleet.cluster.rendezvous import RedisRendezvous
from lorafleet.registry.catalogue import Catalogue
from lorafleet.registry.errors import SetupError
from lorafleet.replicas.engine import Engine
from lorafleet.replicas.follower import Follower
from lorafleet.replicas.messages import Output, Request
from lorafleet.replicas.ring import Ring
from lorafleet.replicas.stage import Stage
from lorafleet.replicas.worker import Worker


@dataclass
class _Listener:
    """A router's stream: what it has yet to hear, and its unfinished requests."""

    outputs: list[Output] = field(default_factory=list)
    requests: set[str] = field(default_factory=set)
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class StageReplica:
    async def __init__(self, blueprint: Blueprint) -> None:  # type: ignore[misc]
        configure_logs()
        context = serve.get_replica_context()
        gang = context.gang_context
        self._rank = gang.rank if gang else 0
        self._pipeline = gang.gang_id if gang else context.replica_id.unique_id
        self._listeners: dict[str, _Listener] = {}
        self._owners: dict[str, _Listener] = {}
        self._worker: Worker | None = None
        self._redis = Catalogue(blueprint.redis_url).redis
        try:
            self._worker = await self._start(blueprint)
        except SetupError as error:
            await self._redis.set(live.fatal_key(blueprint.cluster), str(error), ex=60)
            raise
        if self._rank == 0:
            self._announcing = repeat(
                "Announcing the pipeline",
                live.ANNOUNCE_SECONDS,
                lambda: live.announce(self._redis, blueprint.cluster, self._pipeline),
            )

    async def _start(self, blueprint: Blueprint) -> Worker:
        device = torch.device("cuda", 0) if blueprint.on_gpu else torch.device("cpu")
        threads = 1 if blueprint.on_gpu else len(os.sched_getaffinity(0)) * blueprint.device_share
        torch.set_num_threads(max(1, int(threads)))
        stage = await asyncio.to_thread(
            Stage,
            blueprint.deployment,
            self._rank,
            blueprint.engine_options(),
            blueprint.store,
            device,
        )
        ring = await self._join(blueprint, device) if blueprint.deployment.stages > 1 else None
        loop = asyncio.get_running_loop()

        def emit(outputs: list[Output]) -> None:
            loop.call_soon_threadsafe(self._distribute, outputs)

        worker = Follower(stage, ring) if self._rank else Engine(stage, ring, emit)
        await asyncio.to_thread(worker.start)
        return worker

    async def _join(self, blueprint: Blueprint, device: torch.device) -> Ring:
        prefix = live.rendezvous_prefix(blueprint.cluster, self._pipeline)
        store, host = RedisRendezvous(blueprint.redis_url, prefix), ray.util.get_node_ip_address()
        return await asyncio.to_thread(
            Ring, store, self._rank, blueprint.deployment.stages, host, device
        )

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"leads": self._pipeline if self._rank == 0 else ""}

    async def check_health(self) -> None:
        if self._worker:
            self._worker.check_health()

    async def __del__(self) -> None:
        if isinstance(self._worker, Engine):
            self._announcing.cancel()
            await asyncio.to_thread(self._worker.stop)
        elif self._worker:  # Serve calls this early on a follower, which looks idle to it
            await asyncio.to_thread(self._worker.join)

    async def listen(self, pipeline: str, stream: str) -> AsyncIterator[bytes]:
        engine, residency = self._engine(pipeline), None
        self._listeners[stream] = listener = _Listener()
        try:
            while True:
                outputs, listener.outputs = listener.outputs, []
                news = live.News(engine.scheduler.limits.max_len, len(self._owners), outputs)
                if engine.residency is not residency:
                    news.residency = residency = engine.residency
                yield msgspec.msgpack.encode(news)
                if engine.error and not listener.outputs:
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(live.ANNOUNCE_SECONDS):
                        await listener.woken.wait()
                listener.woken.clear()
        finally:  # the router is gone, and nobody waits for its requests
            del self._listeners[stream]
            await self.abort(pipeline, list(listener.requests))

    async def submit(self, pipeline: str, stream: str, encoded: bytes) -> None:
        engine, listener = self._engine(pipeline), self._listeners[stream]
        for request in msgspec.msgpack.decode(encoded, type=list[Request]):
            self._owners[request.id] = listener
            listener.requests.add(request.id)
            engine.submit(request)

    async def abort(self, pipeline: str, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if listener := self._owners.pop(request_id, None):
                listener.requests.remove(request_id)
                self._engine(pipeline).abort(request_id)

    async def forget(self, pipeline: str, keys: list[str]) -> None:
        for key in keys:
            self._engine(pipeline).forget(key)

    def _engine(self, pipeline: str) -> Engine:
        if pipeline != self._pipeline or not isinstance(self._worker, Engine):
            raise LookupError(f"This replica does not lead the pipeline {pipeline}.")
        return self._worker

    def _distribute(self, outputs: list[Output]) -> None:
        for output in outputs:
            if listener := self._owners.get(output.id):
                listener.outputs.append(output)
                listener.woken.set()
                if output.finish or output.failure:
                    del self._owners[output.id]
                    listener.requests.remove(output.id)
