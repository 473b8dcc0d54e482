"""Stage 0's loop: it takes requests, schedules the whole pipeline, and reports the results."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.execution.memory import count_snapshots
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import (
    PIPELINE_DOWN,
    Load,
    Loaded,
    Message,
    Output,
    Pages,
    Request,
    Residency,
    Step,
    StepResult,
    Stop,
)
from lorafleet.replicas.options import Limits
from lorafleet.replicas.pipeline.image_features import ImageEncoder
from lorafleet.replicas.pipeline.pacing import StepPacer
from lorafleet.replicas.pipeline.ring import Delivery, Ring
from lorafleet.replicas.pipeline.shard_links import ShardLinks
from lorafleet.replicas.pipeline.worker import Worker
from lorafleet.replicas.scheduling.byte_pool import BytePool
from lorafleet.replicas.scheduling.kv_pages import PagePool
from lorafleet.replicas.scheduling.scheduler import Scheduler
from lorafleet.replicas.scheduling.slot_table import SlotTable

_POLL_SECONDS = 0.1  # while requests wait, since they age and their loads have deadlines


class Engine(Worker):
    """The worker of stage 0. It hands outputs to `emit`, on its own thread.

    Its public methods may be called from any thread, since they only post to the inbox.
    """

    scheduler: Scheduler

    def __init__(
        self,
        stage: Stage,
        ring: Ring | None,
        emit: Callable[[list[Output]], None],
        shards: ShardLinks | None = None,
    ) -> None:
        super().__init__(stage, ring, shards)
        self.host_changes: deque[tuple[str, bool]] = deque(maxlen=1 << 16)  # adapter key, is held
        stage.loader.cache.on_change = lambda key, held: self.host_changes.append((key, held))
        self._emit = emit
        self._stopping = False

    @property
    def residency(self) -> Residency:
        return self.scheduler.slots.residency() if hasattr(self, "scheduler") else Residency()

    def submit(self, *requests: Request) -> None:
        """Queues requests together, so that one step sees them all and equal prompts are shared."""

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

    def demote(self, key: str) -> None:
        self._inbox.put(lambda: self.scheduler.slots.demote(key))

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)
        self.join(30)

    def _work(self) -> None:
        self._prepare()
        while not self._stopping:
            self._turn()
        if self.ring:
            self.ring.send(Stop())

    def _prepare(self) -> None:
        """Agrees with the other stages on pages, lanes and pools, and builds the scheduler."""
        stage, options, stages = self.stage, self.stage.options, self.stage.deployment.stages
        least = self._round_trip(
            Pages(stage.most_pages, options.max_num_seqs, (stage.pool.nbytes,))
        )
        pages, options = least.count, replace(options, max_num_seqs=least.lanes)
        stage.prepare(pages)
        self._round_trip(least)
        self._pacer = StepPacer(stage)
        limits = Limits(
            min(stage.positions, (pages - 1) * PAGE),
            options.max_num_seqs,
            options.step_tokens(stage.device.type == "cuda"),
            stages,
            options.enable_prefix_caching,
            load_seconds=options.lora_load_timeout,
            snapshots=count_snapshots(stage.deployment, options),
            window=stage.split.window if stage.window_pages else None,
            window_pages=stage.window_pages or 0,
            drafts=options.speculative_tokens,
            large_step=options.large_step or 0,
        )
        slots = (
            BytePool(options.slots, least.pools)
            if options.pool_by_bytes
            else SlotTable(options.slots, stage.deployment.saved_module_slots, stages, least.pools)
        )
        self.scheduler = Scheduler(limits, PagePool(pages), slots)
        self._images = ImageEncoder(stage, self.scheduler.fail)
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

    def _turn(self) -> None:
        """Goes once round the loop: schedule, run, postprocess."""
        step = self._schedule()
        if step:
            self._run(step)
            self._report()
        self._give_orders()
        self._postprocess(launched=step is not None)

    def _schedule(self) -> Step | None:
        """Takes in what has arrived, and plans a step if the pipeline has room for one."""
        scheduler, pacer = self.scheduler, self._pacer
        if pacer.early:
            self._report()
            time.sleep(pacer.seconds_left)
        for _ in range(self._inbox.qsize()):
            self._receive(self._next(0))
        if not pacer.launch_first:
            self._report()
        if not scheduler.in_flight:
            self._beat = time.monotonic()
        step = scheduler.schedule() if len(scheduler.in_flight) < pacer.depth else None
        if not pacer.device_busy:  # else after the launch, which is due and which loaders slow
            self._give_orders()
        return step

    def _run(self, step: Step) -> None:
        result = self.stage.run(step, None, self._images.features(self.scheduler.in_flight[-1]))
        if isinstance(result, Tensor):
            assert self.ring is not None
            self.ring.send_step(step, result)
        else:
            self._pacer.launched(result)

    def _postprocess(self, launched: bool) -> None:
        """Retires a lone stage's oldest step. A longer pipeline's results come by the inbox."""
        if self._pacer.device_busy:
            if result := self._pacer.collect(launched):
                self._retire(result)
        elif not launched:
            self._report()
            self._receive(self._await(_POLL_SECONDS, self.scheduler.idle))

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
        """Emits the outputs."""
        scheduler = self.scheduler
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
            failed = [Output(i, failure=PIPELINE_DOWN) for i in self.scheduler.unfinished]
            self._emit(self.scheduler.outputs + failed)
        super()._ended()
