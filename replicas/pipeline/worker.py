"""What all stages have in common: a thread that works through an inbox, and its health check."""

import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch

from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import Fetch, Forget, Load, Loaded
from lorafleet.replicas.pipeline.ring import Delivery, Ring
from lorafleet.replicas.pipeline.shard_links import ShardLinks

log = logging.getLogger(__name__)

# With CUDA graphs nothing large is left to compile. Without, or on a CPU, a step can take minutes.
_STALL_WITH_GRAPHS, _STALL_WITHOUT = 40.0, 300.0
_SLEEP_SECONDS = 10.0

Item = Delivery | Exception | Callable[[], None]


class Worker(ABC):
    """Runs one stage on a thread of its own, which alone touches the stage's state."""

    def __init__(self, stage: Stage, ring: Ring | None, shards: ShardLinks | None = None) -> None:
        self.stage, self.ring, self.shards = stage, ring, shards
        self.error: BaseException | None = None
        self._inbox: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._ready: Future[None] = Future()
        self._beat = time.monotonic()
        self._quiet = self._asleep = False
        self._thread = threading.Thread(target=self._main, name="stage", daemon=True)

    def start(self) -> None:
        """Returns when this stage can take steps; on stage 0, when the whole pipeline can."""
        if self.ring:
            self.ring.start(self._deliver)
        if self.shards:
            self.shards.start(self._deliver)
        self._thread.start()
        self._ready.result()
        if self.ring:
            self.ring.expect_heartbeats()
        for messenger in self.shards.messengers if self.shards else ():
            messenger.expect_heartbeats()

    @property
    def stalled_seconds(self) -> float:
        """The time since the stage last finished a step or found itself idle."""
        awake = self._thread.is_alive() and not self._asleep
        return time.monotonic() - self._beat if awake else 0.0

    def join(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def check_health(self) -> None:
        """Raises if the stage has failed or is stuck, so that Serve replaces its pipeline."""
        if self.error:
            raise RuntimeError(f"{self.stage.name} failed: {self.error}") from self.error
        self.stage.loader.check_health()
        if self.stalled_seconds > (_STALL_WITH_GRAPHS if self.stage.has_graphs else _STALL_WITHOUT):
            raise RuntimeError(f"A step has not finished for {self.stalled_seconds:.0f} s.")

    def _deliver(self, item: Delivery | Exception) -> None:
        """Notes a broken link at once, since the stage's thread may be stuck in a collective."""
        if isinstance(item, Exception):
            self.error = self.error or item
        self._inbox.put(item)

    def _main(self) -> None:
        try:
            if self.stage.device.type == "cuda":
                torch.cuda.set_device(self.stage.decoder.device)
            with torch.no_grad():
                self._work()
            if self.ring:
                self.ring.join()
            if self.shards:
                self.shards.close()
        except Exception as error:
            log.exception("%s stops", self.stage.name)
            self.error = error
            if not self._ready.done():
                self._ready.set_exception(error)
        finally:
            self.stage.loader.close()
            self._ended()

    def _deliveries(self) -> Iterator[Delivery]:
        """Yields all that arrives, for a worker that only follows. Each is a sign of life."""
        while True:
            self._beat = time.monotonic()
            if delivery := self._await(1.0, idle=True):
                yield delivery

    def _await(self, seconds: float, idle: bool) -> Delivery | None:
        """Waits for the next item like `_next`, but an `idle` stage that has rested then sleeps."""
        loader = self.stage.loader
        if not (idle and self._quiet) or loader.busy or loader.to_lock:
            return self._next(seconds)
        self._asleep = True
        try:
            return self._next(_SLEEP_SECONDS)
        finally:
            self._beat, self._asleep = time.monotonic(), False

    def _next(self, seconds: float) -> Delivery | None:
        """Takes one item from the inbox, waiting up to `seconds`. It runs a call, and returns a
        delivery.
        """
        try:
            item = self._inbox.get(timeout=seconds) if seconds else self._inbox.get_nowait()
        except queue.Empty:
            if seconds:
                self._quiet = True
                self.stage.loader.rest()
            return None
        self._quiet = False
        self.stage.loader.wake()
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Delivery):
            return item
        item()
        return None

    def _obey(self, order: Load | Fetch | Forget, loaded: Callable[[Loaded], None]) -> None:
        if self.shards and self.shards.leads:
            if isinstance(order, Load):
                loaded = self.shards.together(order, loaded)
            self.shards.send(order)
        match order:
            case Load():
                self.stage.loader.start(order, loaded)
            case Fetch():
                self.stage.loader.fetch(order.key)
            case Forget():
                self.stage.loader.forget(order.key)

    @abstractmethod
    def _work(self) -> None: ...

    def _ended(self) -> None:
        log.info("%s has stopped.", self.stage.name)
