"""This module is stage 0's end of the links: it takes requests and sends the routers updates."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec

from lorafleet.cluster.common.periodic import repeat
from lorafleet.cluster.dispatch import protocol, submission
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import Failure, Output, Residency, SlotChange
from lorafleet.replicas.pipeline.engine import Engine

log = logging.getLogger(__name__)

_STALLED_SECONDS = 5.0
_LINGER_SECONDS = 2.0  # for requests that a router sent before it heard of the drain
_MOST_UNSENT = 256 << 20
# `loss` looks at every slot, with the GIL that the steps need. More than so many wait for a beat.
_WEIGHED_EACH_STEP = 64
_QUEUE_FULL = Failure("queue_full", "Too many of your requests are waiting. Try again shortly.")
_OVERLOADED = Failure("overloaded", "The server's queue is full. Try again shortly.")


@dataclass(eq=False)
class _Router:
    """This is one linked router: what its next update must say, and its unfinished requests."""

    writer: asyncio.StreamWriter
    host: dict[str, bool]
    residency: Residency | None = None  # until its first update
    outputs: list[Output] = field(default_factory=list)
    requests: dict[str, str] = field(default_factory=dict)  # id → tenant
    uploads: dict[int, defaultdict[int, bytearray]] = field(default_factory=dict)  # their blobs
    slots: list[SlotChange] = field(default_factory=list)


class PipelineServer:
    """The server passes routers' commands to the engine, and refuses requests when it is full.

    It listens on a port of its own, and serves only those who send its secret first.
    """

    def __init__(self, engine: Engine, most_queued: int | None = None) -> None:
        lanes = engine.scheduler.limits.max_sequences
        self._engine = engine
        self._allowance = lanes + (max(128, 4 * lanes) if most_queued is None else most_queued)
        self._secret = secrets.token_bytes(32)
        self._routers: set[_Router] = set()
        self._owners: dict[str, _Router] = {}
        self._unfinished: Counter[str] = Counter()  # by tenant
        self._host: set[str] = set()
        self._refusals = 0
        self._loss: float | None = 0.0
        self._draining = False

    async def open(self, host: str) -> protocol.Address:
        self._server = await asyncio.start_server(self._accept, host, 0, limit=protocol.BUFFER)
        self._beating = repeat("Telling the routers", protocol.BEAT_SECONDS, self._beat)
        return protocol.Address(host, self._server.sockets[0].getsockname()[1], self._secret)

    async def drain(self, seconds: float) -> None:
        """Turns routers away, and closes once the running requests are done or after `seconds`."""
        self._draining = True
        began = busy = time.monotonic()
        while self._routers and (now := time.monotonic()) < began + seconds:
            busy = now if self._owners else busy
            if now > busy + _LINGER_SECONDS:
                break
            await asyncio.sleep(0.05)
        if self._owners:
            log.warning("%d requests did not finish within the drain.", len(self._owners))
        self.close()

    def close(self) -> None:
        self._beating.cancel()
        self._server.close()
        for router in self._routers:
            router.writer.close()

    def counters(self) -> Counters:
        return msgspec.structs.replace(self._engine.scheduler.counters(), refusals=self._refusals)

    def distribute(self, outputs: list[Output]) -> None:
        """Sends each of the engine's outputs to the router that submitted its request."""
        for output in outputs:
            if router := self._owners.get(output.id):
                router.outputs.append(output)
                if output.finish or output.failure:
                    self._let_go(output.id)
        if len((table := self._engine.scheduler.slots).slots) <= _WEIGHED_EACH_STEP:
            self._loss = table.loss()
        for router in self._routers:
            if router.outputs:
                self._tell(router)

    async def _beat(self) -> None:
        """Sends every router an update with counters, and drops any that has stopped reading."""
        if self._engine.error:
            return self.close()
        counters, self._loss = self.counters(), self._engine.scheduler.slots.loss()
        self._note_changes()
        for router in self._routers:
            self._tell(router, counters)
            if router.writer.transport.get_write_buffer_size() > _MOST_UNSENT:
                router.writer.transport.abort()

    def _tell(self, router: _Router, counters: Counters | None = None) -> None:
        """Sends a router all that has changed since its last update."""
        self._note_changes()
        engine, others = self._engine, len(self._owners) - len(router.requests)
        update = protocol.PipelineUpdate(
            engine.scheduler.limits.max_len, others, router.outputs, host=router.host
        )
        update.counters, update.loss, update.draining = counters, self._loss, self._draining
        update.busy = set(self._unfinished) if counters else None
        update.stalled = engine.stalled_seconds > _STALLED_SECONDS
        update.residency, update.slots = router.residency, router.slots
        router.outputs, router.host, router.residency, router.slots = [], {}, None, []
        protocol.send(router.writer, update)

    def _note_changes(self) -> None:
        while self._engine.host_changes:
            key, held = self._engine.host_changes.popleft()
            (self._host.add if held else self._host.discard)(key)
            for router in self._routers:
                router.host[key] = held
        while news := self._engine.scheduler.slots.news:
            change = news.popleft()
            for router in self._routers:
                router.slots.append(change)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Whichever way a router goes, all there is to do is to drop its requests.
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(protocol.SILENCE_SECONDS):
                given = await reader.readexactly(len(self._secret))
            if hmac.compare_digest(given, self._secret):
                protocol.limit_silence(writer.get_extra_info("socket"), protocol.SILENCE_SECONDS)
                await self._serve(_Router(writer, dict.fromkeys(self._host, True)), reader)

    async def _serve(self, router: _Router, reader: asyncio.StreamReader) -> None:
        decoder = msgspec.msgpack.Decoder(protocol.Command)
        self._note_changes()  # first, so that it is told of every change since its residency
        self._routers.add(router)
        router.residency = self._engine.residency
        try:
            self._tell(router, self.counters())
            while True:
                match command := decoder.decode(await protocol.receive(reader)):
                    case protocol.Submit():
                        self._submit(router, command)
                    case protocol.Fragment():
                        blobs = router.uploads.setdefault(command.upload, defaultdict(bytearray))
                        blobs[command.blob] += command.data
                    case protocol.Discard():
                        router.uploads.pop(command.upload, None)
                    case protocol.Abort():
                        self._abort(command.request_ids)
                    case protocol.Drop():
                        for key in command.keys:
                            self._engine.forget(key)
                    case protocol.Pin():
                        for key, pinned in command.pinned.items():
                            self._engine.pin(key, pinned)
                    case protocol.Demote():
                        for key in command.keys:
                            self._engine.demote(key)
        finally:
            self._routers.remove(router)
            self._abort(list(router.requests))

    def _submit(self, router: _Router, command: protocol.Submit) -> None:
        encoded, *pixels = (
            [command.requests]
            if command.upload is None
            else router.uploads.pop(command.upload).values()
        )
        try:
            requests = submission.unpack(encoded, command.repeated, pixels)
        except msgspec.ValidationError as error:
            log.error("A router sent a malformed request: %s", error)
            failure = Failure("internal_error", "The server failed. Its log has the cause.")
            return self._refuse(router, command, failure)
        tenant = requests[0].tenant
        if not has_room(self._unfinished, tenant, len(requests), self._allowance):
            self._refusals += len(requests)
            own = tenant in self._unfinished
            return self._refuse(router, command, _QUEUE_FULL if own else _OVERLOADED)
        self._unfinished[tenant] += len(requests)
        for request in requests:
            self._owners[request.id], router.requests[request.id] = router, tenant
        self._engine.submit(*requests)

    def _refuse(self, router: _Router, command: protocol.Submit, failure: Failure) -> None:
        router.outputs += [Output(i, failure=failure) for i in command.request_ids]
        self._tell(router)

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if request_id in self._owners:
                self._let_go(request_id)
                self._engine.abort(request_id)

    def _let_go(self, request_id: str) -> None:
        tenant = self._owners.pop(request_id).requests.pop(request_id)
        self._unfinished[tenant] -= 1
        if not self._unfinished[tenant]:
            del self._unfinished[tenant]


def has_room(unfinished: Counter[str], tenant: str, count: int, allowance: int) -> bool:
    """Says whether a tenant may add `count` requests to a pipeline's `unfinished` ones.

    Of twice `allowance` places, a tenant may hold as many as it leaves free. So one alone gets
    `allowance`, and however many flood, a newcomer finds a place. A tenant's only call may be
    larger than that.
    """
    count, own = min(count, allowance), unfinished[tenant]
    free = 2 * allowance - count - sum(min(n, allowance) for n in unfinished.values())
    return free >= (own + count if own else 1)
