"""Stage 0's loop: it takes requests, schedules the whole pipeline, and reports the results."""

import bisect
import time
from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import (
    PIPELINE_DOWN,
    Image,
    Load,
    Loaded,
    Message,
    Output,
    Pages,
    Request,
    Residency,
    StepResult,
    Stop,
)
from lorafleet.replicas.options import Limits
from lorafleet.replicas.pipeline.ring import Delivery, Ring
from lorafleet.replicas.pipeline.worker import Worker
from lorafleet.replicas.scheduling.kv_pages import PagePool
from lorafleet.replicas.scheduling.scheduler import Scheduler
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_table import SlotTable
from lorafleet.replicas.transfers import Pending

_LEAD_SECONDS = 0.003  # several times what planning and launching a small step take


class Engine(Worker):
    """The worker of stage 0. It hands outputs to `emit`, on its own thread.

    Its public methods may be called from any thread, since they only post to the inbox.
    """

    scheduler: Scheduler

    def __init__(
        self, stage: Stage, ring: Ring | None, emit: Callable[[list[Output]], None]
    ) -> None:
        super().__init__(stage, ring)
        self.residency = Residency()  # replaced, never changed
        self.host_changes: deque[tuple[str, bool]] = deque(maxlen=1 << 16)  # adapter key, is held
        stage.loader.cache.on_change = lambda key, held: self.host_changes.append((key, held))
        self._emit = emit
        self._local: deque[Pending[StepResult]] = deque()  # steps in flight, with a single stage
        self._encoded: WeakKeyDictionary[Sequence, tuple[Image, Tensor]] = WeakKeyDictionary()
        self._stopping = False
        self._changes_seen = 0
        self._least_seconds = 0.0  # that any step takes, as far as is known
        self._plan_at = 0.0

    def submit(self, *requests: Request) -> None:
        """Queues requests together, so that the same step sees all of them."""

        def submit_all() -> None:
            for request in requests:
                self.scheduler.submit(request)

        self._inbox.put(submit_all)
        if self._stopping:
            self._emit([Output(request.id, failure=PIPELINE_DOWN) for request in requests])

    def abort(self, request_id: str) -> None:
        self._inbox.put(lambda: self.scheduler.abort(request_id))

    def forget(self, key: str) -> None:
        """Frees every copy of the adapter with this key, once no request holds it."""
        self._inbox.put(lambda: self.scheduler.slots.forget(key))

    def pin(self, key: str, pinned: bool) -> None:
        self._inbox.put(lambda: self.scheduler.pin(key, pinned))

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)
        self.join(30)

    def _work(self) -> None:
        self._prepare()
        # One step more than there are stages: the next is prepared while the others run. But a
        # lone stage without graphs is bound by launching, and that would hold back its tokens.
        stages = self.stage.deployment.stages
        depth = stages + (stages > 1 or self.stage.has_graphs)
        while not self._stopping:
            self._turn(depth)
        if self.ring:
            self.ring.send(Stop())

    def _prepare(self) -> None:
        """Agrees with the other stages on a count of pages, and builds the scheduler."""
        stage, options, stages = self.stage, self.stage.options, self.stage.deployment.stages
        pages = self._round_trip(Pages(stage.most_pages)).count
        stage.prepare(pages)
        self._round_trip(Pages(pages))
        if stages == 1 and stage.has_graphs and options.device_share == 1:  # a neighbour slows it
            self._least_seconds = min(stage.runner.time_smallest() for _ in range(5))
        limits = Limits(
            min(stage.positions, (pages - 1) * PAGE),
            options.max_num_seqs,
            options.step_tokens(stage.device.type == "cuda"),
            stages,
            options.enable_prefix_caching,
        )
        slots = SlotTable(options.max_loras, stage.deployment.saved_module_slots, stages)
        self.scheduler = Scheduler(limits, PagePool(pages), slots)
        self._beat = time.monotonic()
        self._ready.set_result(None)

    def _round_trip(self, message: Pages) -> Pages:
        if self.ring is None:
            return message
        self.ring.send(message)
        while (delivery := self._next(1.0)) is None:
            pass
        assert isinstance(delivery.message, Pages)
        return delivery.message

    def _turn(self, depth: int) -> None:
        """Takes in messages, launches a step unless `depth` are in flight, and retires one."""
        scheduler = self.scheduler
        self._await_arrivals()
        for _ in range(self._inbox.qsize()):
            self._receive(self._next(0))
        self._report()
        if not scheduler.in_flight:
            self._beat = time.monotonic()
        step = scheduler.schedule() if len(scheduler.in_flight) < depth else None
        if not self._local:  # else after the launch, which is due and which loaders would slow
            self._give_orders()
        if step:
            result = self.stage.run(step, None, self._features())
            if isinstance(result, Tensor):
                assert self.ring is not None
                self.ring.send_step(step, result)
            else:
                self._local.append(result)
        self._give_orders()
        if self._local:
            if not step or len(self._local) == depth or self._local[0].ready():
                self._retire_local()
        elif not step:
            self._receive(self._next(0.1))  # not for long: waiting requests age

    def _await_arrivals(self) -> None:
        """Sleeps until the running step is nearly over, so that a request that comes meanwhile is
        in the next step and not the one after.

        It does not sleep beside a loader, whose Python can hold up a launch for longer than the
        lead.
        """
        if time.monotonic() < self._plan_at and not self.stage.loader.busy:
            self._report()
            time.sleep(max(0.0, self._plan_at - time.monotonic()))

    def _retire_local(self) -> None:
        pending = self._local.popleft()
        end_is_seen = not pending.ready()
        result = pending.wait()
        if end_is_seen and self._local:  # so the step behind it has only just begun
            self._plan_at = time.monotonic() + self._least_seconds - _LEAD_SECONDS
        self._retire(result)

    def _features(self) -> Tensor | None:
        """Returns the features of the image tokens in the newest step.

        An image that the step ends inside is kept for the next, so that it is encoded once.
        """
        if (tower := self.stage.tower) is None:
            return None
        rows = []
        for sequence, chunk in self.scheduler.in_flight[-1]:
            for image in sequence.request.images:
                first, end = (
                    bisect.bisect_left(image.positions, chunk.start + n)
                    for n in (0, len(chunk.tokens))
                )
                if first < end:
                    kept = self._encoded.pop(sequence, None)
                    encoded = (
                        kept[1] if kept and kept[0] is image else tower.encode(image, chunk.slot)
                    )
                    rows.append(encoded[first:end])
                    if end < len(encoded):
                        self._encoded[sequence] = image, encoded
        return torch.cat(rows) if rows else None

    def _receive(self, delivery: Delivery | None) -> None:
        message: Message | None = delivery.message if delivery else None
        if isinstance(message, StepResult):
            self._retire(message)
        elif isinstance(message, Loaded):
            self.scheduler.confirm(message)

    def _retire(self, result: StepResult) -> None:
        self.scheduler.retire(result)
        self._beat = time.monotonic()

    def _give_orders(self) -> None:
        slots = self.scheduler.slots
        orders, slots.orders = slots.orders, []
        for order in orders:
            if isinstance(order, Load):
                order.beside_steps = bool(self.scheduler.in_flight)
            self._obey(order, lambda loaded: self._inbox.put(Delivery(loaded)))
            if self.ring:
                self.ring.send(order)

    def _report(self) -> None:
        """Publishes the slots' contents if they have changed, and emits the outputs."""
        scheduler, slots = self.scheduler, self.scheduler.slots
        if slots.changes != self._changes_seen:
            self._changes_seen = slots.changes
            ready = (slot for slot in slots.slots if slot.ready)
            held = {s.key: [n for _, n in sorted(s.modules.items())] for s in ready if s.key}
            pinned = [s.key for s in slots.slots if s.pinned and s.key]
            self.residency = Residency(held, pinned=pinned)
        if scheduler.outputs:
            outputs, scheduler.outputs = scheduler.outputs, []
            self._emit(outputs)

    def _ended(self) -> None:
        """Fails every unfinished request, so that its router can try another pipeline."""
        self._stopping = True
        if hasattr(self, "scheduler"):
            while not self._inbox.empty():  # so that requests still in it fail too
                if callable(item := self._inbox.get()):
                    item()
            unfinished = [s for s in self.scheduler.waiting + self.scheduler.running if not s.done]
            failed = [Output(sequence.request.id, failure=PIPELINE_DOWN) for sequence in unfinished]
            self._emit(self.scheduler.outputs + failed)
        super()._ended()
