"""A router's view of the pipelines: one stream from each, and the choice among them."""

import asyncio
import logging
import random
import uuid
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lorafleet.cluster.live import News
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import PIPELINE_DOWN, AdapterRef, Output, Request, Residency

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 60.0
_CALL_SECONDS = 60.0
# What a load costs, in requests that one would rather queue behind.
_FROM_HOST, _FROM_STORE = 2, 8


@dataclass(eq=False)
class Pipeline:
    id: str
    stream: str = field(default_factory=lambda: uuid.uuid4().hex)
    max_len: int = 0  # 0 until it has spoken
    load: int = 0
    residency: Residency = field(default_factory=Residency)
    counters: Counters = field(default_factory=Counters)
    inboxes: dict[str, asyncio.Queue[Output]] = field(default_factory=dict)

    def cost(self, adapter: AdapterRef | None) -> int:
        if adapter is None or adapter.key in self.residency.slots:
            return self.load
        return self.load + (_FROM_HOST if adapter.key in self.residency.host else _FROM_STORE)

    def deliver(self, output: Output) -> None:
        if inbox := self.inboxes.get(output.id):
            inbox.put_nowait(output)
            if output.finish or output.failure:
                del self.inboxes[output.id]

    def fail(self, request_ids: Iterable[str]) -> None:
        for request_id in list(request_ids):
            self.deliver(Output(request_id, failure=PIPELINE_DOWN))


class Pipelines:
    def __init__(self, stages: Any) -> None:
        """`stages` is the Serve handle of the stages' deployment."""
        self._stages = stages
        self._known: dict[str, Pipeline] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> list[Pipeline]:
        return [pipeline for pipeline in self._known.values() if pipeline.max_len]

    def meet(self, pipeline_ids: Iterable[str]) -> None:
        for pipeline_id in set(pipeline_ids) - self._known.keys():
            self._known[pipeline_id] = Pipeline(pipeline_id)
            self._spawn(self._listen(self._known[pipeline_id]))

    def choose(self, adapter: AdapterRef | None) -> Pipeline | None:
        return min(self.ready, key=lambda p: (p.cost(adapter), random.random()), default=None)

    def submit(self, pipeline: Pipeline, requests: Sequence[Request]) -> "Ticket":
        inbox: asyncio.Queue[Output] = asyncio.Queue()
        pipeline.inboxes |= {request.id: inbox for request in requests}
        pipeline.load += len(requests)
        return Ticket(
            self,
            pipeline,
            [r.id for r in requests],
            inbox,
            self._spawn(self._submit(pipeline, requests)),
        )

    def abort(self, ticket: "Ticket", request_ids: Iterable[str]) -> None:
        async def after_submission(unfinished: list[str]) -> None:
            await ticket.submitted  # calls may overtake each other
            await self._call("abort", ticket.pipeline, unfinished)

        if unfinished := [i for i in request_ids if ticket.pipeline.inboxes.pop(i, None)]:
            self._spawn(after_submission(unfinished))

    async def forget(self, keys: set[str]) -> None:
        for pipeline in self.ready:
            if held := keys & {*pipeline.residency.slots, *pipeline.residency.host}:
                await self._call("forget", pipeline, list(held))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _submit(self, pipeline: Pipeline, requests: Sequence[Request]) -> None:
        if not await self._call(
            "submit", pipeline, pipeline.stream, msgspec.msgpack.encode(requests)
        ):
            pipeline.fail(request.id for request in requests)

    async def _call(self, method: str, pipeline: Pipeline, *arguments: object) -> bool:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                await getattr(self._stages, method).remote(pipeline.id, *arguments)
        except Exception as error:  # noqa: BLE001 (Ray has many ways to say that an actor is gone)
            log.warning("Pipeline %s did not take %s: %r", pipeline.id, method, error)
            return False
        return True

    async def _listen(self, pipeline: Pipeline) -> None:
        decoder = msgspec.msgpack.Decoder(News)
        stream = self._stages.options(stream=True).listen.remote(pipeline.id, pipeline.stream)
        try:
            while True:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    news = decoder.decode(await anext(stream))
                pipeline.max_len, pipeline.load = news.max_len, news.load
                pipeline.residency = news.residency or pipeline.residency
                pipeline.counters = news.counters or pipeline.counters
                for output in news.outputs:
                    pipeline.deliver(output)
        except Exception as error:  # noqa: BLE001
            if pipeline.max_len:  # or else Serve does not route to it yet, and it is met again
                log.warning("Pipeline %s is gone: %r", pipeline.id, error)
        finally:
            del self._known[pipeline.id]
            pipeline.fail(pipeline.inboxes)
            stream.cancel()


@dataclass(frozen=True)
class Ticket:
    """Requests that were submitted together, and whose outputs arrive in one queue."""

    pipelines: Pipelines
    pipeline: Pipeline
    request_ids: list[str]
    inbox: asyncio.Queue[Output]
    submitted: asyncio.Task[None]

    async def outputs(self) -> list[Output]:
        """Waits for one, and takes all that are there."""
        first = await self.inbox.get()
        return [first, *(self.inbox.get_nowait() for _ in range(self.inbox.qsize()))]

    def abort(self, request_id: str) -> None:
        self.pipelines.abort(self, [request_id])

    def close(self) -> None:
        self.pipelines.abort(self, self.request_ids)
