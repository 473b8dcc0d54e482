"""This module is a router's end of the links: one to each pipeline, with the requests on it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from cachetools import FIFOCache

from lorafleet.cluster.dispatch import protocol, submission
from lorafleet.cluster.dispatch.routing import PipelineLoad, route
from lorafleet.cluster.dispatch.throughput import Throughput
from lorafleet.replicas.messages import PIPELINE_DOWN, AdapterRef, Failure, Output, Request, Scored
from lorafleet.replicas.sampling.support import ENTRY_BYTES

log = logging.getLogger(__name__)

_DOUBT_SECONDS = 2.0  # of silence, after which new requests go elsewhere if they can
_REDIAL_SECONDS = 120.0
_MOST_UNREAD = 1 << 20  # tokens and alternatives that wait for one call's client
_TOO_SLOW = Failure("client_too_slow", "The answer is made faster than it is read. Ask for less.")
_uploads = itertools.count()


@dataclass(eq=False)
class Pipeline(PipelineLoad):
    """This is one pipeline as a router sees it: the link, its last update and its open requests."""

    id: str
    writer: asyncio.StreamWriter | None = None
    max_len: int = 0  # 0 until its first update
    open: bool = False  # to new requests
    trusted_until: float = 0.0
    tickets: dict[str, "Ticket"] = field(default_factory=dict)  # by request
    dropped: set[str] = field(default_factory=set)  # adapter keys that it was told to forget
    busy: set[str] = field(default_factory=set)  # tenants, as of its last beat
    throughput: Throughput = field(default_factory=Throughput)
    _sending: asyncio.Lock = field(default_factory=asyncio.Lock)
    _senders: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def state(self) -> Literal["ready", "draining", "stalled", "silent"]:
        if self.trusted_until > time.monotonic():
            return "ready" if self.open else "draining"
        return "silent" if self.trusted_until else "stalled"

    def send(self, command: protocol.Command) -> None:
        assert self.writer is not None
        protocol.send(self.writer, command)

    def take(self, ticket: "Ticket", requests: Sequence[Request]) -> None:
        """Submits requests, whose outputs will go to `ticket`."""
        ids = [request.id for request in requests]
        encoded, repeated, pixels = submission.pack(requests)
        if pixels or len(encoded) > protocol.FRAGMENT_BYTES:
            submit = protocol.Submit(ids, msgspec.Raw(b"\x90"), repeated, next(_uploads))
            self._senders.add(sender := asyncio.create_task(self._upload(submit, encoded, *pixels)))
            sender.add_done_callback(self._senders.discard)
        else:
            self.send(protocol.Submit(ids, msgspec.Raw(encoded), repeated))
        self.tickets |= dict.fromkeys(ids, ticket)
        self.load += len(ids)
        self.expected.update(request.adapter.key for request in requests if request.adapter)

    async def _upload(self, submit: protocol.Submit, *blobs: bytes) -> None:
        """Sends a large call a fragment at a time, each once the link has taken the last."""
        assert self.writer is not None and submit.upload is not None
        size, ids = protocol.FRAGMENT_BYTES, submit.request_ids
        with contextlib.suppress(OSError):  # the reading side learns of it too, and retries
            for index, blob in enumerate(memoryview(blob) for blob in blobs):
                for start in range(0, len(blob), size):
                    async with self._sending:
                        if self.tickets.keys().isdisjoint(ids):
                            return self.send(protocol.Discard(submit.upload))
                        self.send(protocol.Fragment(submit.upload, index, blob[start:][:size]))
                        await self.writer.drain()
                        await asyncio.sleep(0)
            self.send(submit)
            if aborted := [i for i in ids if i not in self.tickets]:
                self.send(protocol.Abort(aborted))

    def let_go(self, request: Request) -> None:
        """Stops counting a request that has ended or was aborted."""
        del self.tickets[request.id]
        self.load -= 1
        if adapter := request.adapter:
            self.expected[adapter.key] -= 1
            if not self.expected[adapter.key]:
                del self.expected[adapter.key]

    def hear(self, news: protocol.PipelineUpdate) -> None:
        """Applies an update from stage 0, and hands each output to its ticket."""
        self.max_len, self.open = news.max_len, not news.draining
        self.load = news.others + len(self.tickets)
        self.trusted_until = 0.0 if news.stalled else time.monotonic() + _DOUBT_SECONDS
        self.counters, self.loss = news.counters or self.counters, news.loss
        if news.counters:
            self.throughput.add(time.monotonic(), news.counters)
        self.busy = self.busy if news.busy is None else news.busy
        if news.residency:
            self.residency = msgspec.structs.replace(news.residency, host=self.residency.host)
        if news.slots:
            self.residency = self.residency.after(news.slots)
        for key, held in news.host.items():
            (self.residency.host.add if held else self.residency.host.discard)(key)
        for output in news.outputs:
            if ticket := self.tickets.get(output.id):
                ticket.deliver(output)


class PipelineClient:
    """The client keeps a link to every pipeline, and chooses one for each call.

    `stages` is the Serve handle of the stages' deployment, which is asked only for addresses.
    """

    def __init__(self, stages: Any) -> None:
        self.retries = 0
        self.lost: FIFOCache[str, float] = FIFOCache(32)  # by id: when its link broke
        self._stages = stages
        self._linked: dict[str, Pipeline] = {}
        self._link_tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def ready(self) -> list[Pipeline]:
        return [pipeline for pipeline in self._linked.values() if pipeline.open]

    @property
    def linked(self) -> list[Pipeline]:
        """Every pipeline that has reported, by id. Those that drain are among them."""
        return [pipeline for _, pipeline in sorted(self._linked.items()) if pipeline.max_len]

    @property
    def max_len(self) -> int | None:
        """The longest request that every ready pipeline takes."""
        return min((pipeline.max_len for pipeline in self.ready), default=None)

    def pools(self) -> tuple[int, ...]:
        """Returns the bytes that every ready pipeline has for adapters in each stage, if known."""
        known = [pipeline.counters.pools for pipeline in self.ready if pipeline.counters.pools]
        return tuple(map(min, zip(*known, strict=True)))

    def meet(self, pipeline_ids: Iterable[str]) -> None:
        """Links to those pipelines that are new. Others stay for as long as their links hold."""
        for pipeline_id in set(pipeline_ids) - self._link_tasks.keys():
            self._link_tasks[pipeline_id] = asyncio.create_task(self._link(pipeline_id))

    def choose(self, adapter: AdapterRef | None, avoid: Pipeline | None = None) -> Pipeline | None:
        """Picks a ready pipeline. One that is silent or stalled is picked only if all are."""
        ready, now = [p for p in self.ready if p is not avoid], time.monotonic()
        return route([p for p in ready if p.trusted_until > now] or ready, adapter)

    def submit(self, pipeline: Pipeline, requests: Sequence[Request]) -> "Ticket":
        """Submits one tenant's requests. If `pipeline` has closed meanwhile, another takes them."""
        return Ticket(
            self, pipeline if pipeline.open else self.choose(requests[0].adapter), requests
        )

    async def forget(self, keys: set[str]) -> None:
        """Tells the pipelines to free every copy of the adapters with these adapter keys.

        A router sees only what stage 0 holds, and a later stage may have kept what stage 0 has
        evicted. So each key is sent once in any case, and again while it is held or asked for.
        """
        for pipeline in self.ready:
            slots, host = pipeline.residency.slots, pipeline.residency.host
            if due := [k for k in keys if k not in pipeline.dropped or k in slots or k in host]:
                pipeline.send(protocol.Drop(due))
            pipeline.dropped = keys - pipeline.expected.keys()

    def demote(self, keys: set[str]) -> None:
        """Has the pipelines evict these superseded adapters before any other."""
        for pipeline in self.ready if keys else ():
            pipeline.send(protocol.Demote([*keys]))

    def is_busy(self, tenant: str) -> bool:
        """Whether any pipeline, at its last beat, had a request of the tenant from any router."""
        return any(tenant in pipeline.busy for pipeline in self._linked.values())

    async def keep_pinned(self, keys: set[str]) -> None:
        """Pins those of these adapters that are in a slot, and unpins all others."""
        for pipeline in self.ready:
            residency = pipeline.residency
            if wrong := (keys & residency.slots.keys()) ^ {*residency.pinned}:
                pipeline.send(protocol.Pin({key: key in keys for key in wrong}))

    async def close(self) -> None:
        for task in (tasks := list(self._link_tasks.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _link(self, pipeline_id: str) -> None:
        try:
            async with asyncio.timeout(protocol.SILENCE_SECONDS):
                address = await self._stages.address.remote(pipeline_id)
            if address:  # or else Serve does not route to it, yet or any more
                await self._stay_linked(pipeline_id, address)
        except Exception as error:  # noqa: BLE001 (Ray has many ways to say that an actor is gone)
            log.warning("Pipeline %s is out of reach: %r", pipeline_id, error)
        finally:
            del self._link_tasks[pipeline_id]

    async def _stay_linked(self, pipeline_id: str, address: protocol.Address) -> None:
        """Holds the link, and redials if it breaks. It needs no Redis, which may be away too."""
        deadline = time.monotonic() + _REDIAL_SECONDS
        while time.monotonic() < deadline:
            try:
                async with asyncio.timeout(protocol.SILENCE_SECONDS):
                    reader, writer = await asyncio.open_connection(
                        address.host, address.port, limit=protocol.BUFFER
                    )
            except ConnectionRefusedError:
                return
            except OSError as error:
                log.warning("Cannot connect to pipeline %s at %s: %r", pipeline_id, address, error)
            else:
                writer.write(address.secret)
                pipeline = Pipeline(pipeline_id, writer)
                try:
                    if await self._listen(pipeline, reader):
                        return
                finally:
                    writer.transport.abort()
                if pipeline.max_len:
                    deadline = time.monotonic() + _REDIAL_SECONDS
            await asyncio.sleep(1)

    async def _listen(self, pipeline: Pipeline, reader: asyncio.StreamReader) -> bool:
        """Applies updates, and returns True once the pipeline has drained or False if the link
        broke.
        """
        decoder = msgspec.msgpack.Decoder(protocol.PipelineUpdate)
        self._linked[pipeline.id] = pipeline
        try:
            while pipeline.open or pipeline.tickets or not pipeline.max_len:
                async with asyncio.timeout(protocol.SILENCE_SECONDS):
                    pipeline.hear(decoder.decode(await protocol.receive(reader)))
        except Exception as error:  # noqa: BLE001
            if pipeline.max_len:
                log.warning("Pipeline %s is gone: %r", pipeline.id, error)
            if pipeline.open:
                self.lost[pipeline.id] = time.time()
            return False
        finally:
            del self._linked[pipeline.id]
            pipeline.open = False
            for request_id, ticket in list(pipeline.tickets.items()):
                ticket.deliver(Output(request_id, failure=PIPELINE_DOWN))
        log.info("Pipeline %s has drained.", pipeline.id)
        return True


class Ticket:
    """A ticket stands for requests that were submitted together, and queues their outputs.

    A request whose pipeline goes down before its first token is sent to another, once.
    """

    def __init__(
        self, pipelines: PipelineClient, pipeline: Pipeline | None, requests: Sequence[Request]
    ) -> None:
        self._pipelines = pipelines
        self._arrived: list[Output] = []
        self._unread = 0
        self._woken = asyncio.Event()
        self._open: dict[str, tuple[Request, Pipeline]] = {}
        # Requests that may be sent again, with the prompt's scores, held back so none comes twice.
        self._unanswered: dict[str, list[Scored]] = {request.id: [] for request in requests}
        self._second: Pipeline | None = None
        self.pipeline_id = ""  # of the one that it was last sent to
        self._send(pipeline, requests)

    async def outputs(self) -> list[Output]:
        """Waits for an output, and returns all that have arrived."""
        await self._woken.wait()
        self._woken.clear()
        arrived, self._arrived, self._unread = self._arrived, [], 0
        return arrived

    def abort(self, *request_ids: str) -> None:
        for request_id in request_ids:
            if request_id in self._open:
                self._let_go(request_id)[1].send(protocol.Abort([request_id]))

    def close(self) -> None:
        self.abort(*self._open)

    def cut_short(self) -> None:
        """Ends each open request where it is, with the finish reason `abort`."""
        self._arrived += [Output(request_id, finish="abort") for request_id in self._open]
        self.close()
        self._woken.set()

    def deliver(self, output: Output) -> None:
        if output.id in self._unanswered and self._withholds(output):
            return
        if output.finish or output.failure:
            self._let_go(output.id)
        self._arrived.append(output)
        scored = output.scored
        self._unread += 1 + (len(scored.top) + len(scored.support) // ENTRY_BYTES if scored else 0)
        if self._unread > _MOST_UNREAD and self._open:
            self._arrived += [Output(request_id, failure=_TOO_SLOW) for request_id in self._open]
            self.close()
        self._woken.set()

    def _withholds(self, output: Output) -> bool:
        """Says whether an output is held back, since its request is or may be retried."""
        if output.token is None and not (output.finish or output.failure):
            self._unanswered[output.id] += output.prompt_scores
            return True
        output.prompt_scores = self._unanswered.pop(output.id) + output.prompt_scores
        if output.failure != PIPELINE_DOWN:
            return False
        request, first = self._let_go(output.id)
        if not (self._second and self._second.open):
            self._second = self._pipelines.choose(request.adapter, avoid=first)
        self._pipelines.retries += self._second is not None
        self._send(self._second, [request])
        return True

    def _send(self, pipeline: Pipeline | None, requests: Sequence[Request]) -> None:
        if pipeline:
            pipeline.take(self, requests)
            self.pipeline_id = pipeline.id
            self._open |= {request.id: (request, pipeline) for request in requests}
        else:
            self._arrived += [Output(request.id, failure=PIPELINE_DOWN) for request in requests]
            self._woken.set()

    def _let_go(self, request_id: str) -> tuple[Request, Pipeline]:
        request, pipeline = self._open.pop(request_id)
        pipeline.let_go(request)
        return request, pipeline
