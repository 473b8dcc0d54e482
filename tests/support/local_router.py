"""A real router, Redis and engine in the test's own process, without Ray."""

import asyncio
import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from lorafleet.cluster.config.blueprint import Blueprint, describe
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.deploy import router_replica
from lorafleet.cluster.dispatch.pipeline_server import PipelineServer
from support.cluster import BASE, eventually
from support.pipeline import Pipeline
from support.tenants import ADMIN_KEY, Line, OwnRedis


class LocalRouter(Pipeline):
    """Its event loop has a thread of its own, which stage 0's end of the link shares."""

    def _emit(self, outputs):
        self.loop.call_soon_threadsafe(self._server.distribute, outputs)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(120)

    async def open(self, blueprint):
        self._server = PipelineServer(self.engine)
        self.address = await self._server.open("127.0.0.1")

        async def remote(name):
            return self.address

        self.router = object.__new__(_Router)
        await self.router.__init__(
            blueprint, SimpleNamespace(address=SimpleNamespace(remote=remote))
        )
        self.fleet = self.router._fleet
        await self.fleet.registry.pair(allow_base_change=False)
        self.fleet.pipelines.meet(["only"])

    async def close(self):
        await self.router.drain()
        self._server.close()

    @contextlib.contextmanager
    def watched(self):
        """Yields a list that ends up with the processor time of each round of the event loop."""
        rounds = []

        async def watch():
            while True:
                began = time.thread_time()
                await asyncio.sleep(0.001)
                rounds.append(time.thread_time() - began)

        watching = asyncio.run_coroutine_threadsafe(watch(), self.loop)
        try:
            yield rounds
        finally:
            watching.cancel()


class _Router(router_replica.Router):
    def __del__(self):
        """Serve awaits the real one; Python would not."""


@contextlib.contextmanager
def local_router(base, state, flags=None, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own = {"served_model_name": BASE, "state_dir": state, "port": port, "admin_key": ADMIN_KEY}
    settings = Settings(model=str(base), **own | (flags or {}))
    deployment = describe(settings, False)
    options = {"max_loras": settings.max_loras, "lora_pool_gb": settings.lora_pool_gb} | options
    with contextlib.ExitStack() as stack:
        patch, redis = stack.enter_context(pytest.MonkeyPatch.context()), OwnRedis()
        patch.setattr(router_replica, "configure_logs", lambda *settings: None)
        patch.setattr(router_replica, "tune_process", lambda: None)
        stack.enter_context(redis)
        loop = asyncio.new_event_loop()
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        stack.callback(loop.close)
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        local = stack.enter_context(LocalRouter(deployment, **options))
        local.loop, local.url, local.redis = loop, f"http://127.0.0.1:{port}", redis
        local.run(
            local.open(Blueprint("c", settings, deployment, redis.url, local.store, None, False, 1))
        )
        stack.callback(lambda: local.run(local.close()))
        local.line = Line(local.url)
        stack.callback(local.line.http.close)
        eventually(lambda: local.fleet.pipelines.ready and local.router._server.started)
        yield local
