"""The scheduler with no model behind it, and a clock that moves by `tick` in each step."""

from collections import Counter

from lorafleet.replicas.lora.extents import Extents
from lorafleet.replicas.messages import (
    AdapterRef,
    ChunkResult,
    Failure,
    Fetch,
    Load,
    Loaded,
    Request,
    Sampling,
    StepResult,
    Task,
    text_coordinates,
)
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling.byte_pool import BytePool
from lorafleet.replicas.scheduling.kv_pages import PagePool
from lorafleet.replicas.scheduling.scheduler import Scheduler
from lorafleet.replicas.scheduling.slot_table import SlotTable


class Rig:
    def __init__(
        self, slots=1, pages=65, stages=1, budget=32, lanes=8, lag=0, tick=0.1, longest=64, **limits
    ):
        """A load takes `lag` steps, unless its key is in `hung`. It fails if it is in `broken`.

        With `pool`, each stage has so many bytes for adapters.
        """
        pool = limits.pop("pool", None)
        table = BytePool(slots, (pool,) * stages) if pool else SlotTable(slots, 1, stages)
        self.extents = [Extents(pool) for _ in range(stages)] if pool else []
        self.hung, self.broken, self.unanswered = set(), set(), []
        self.now, self.count, self.turns, self.lag, self.tick = 0.0, 0, 0, lag, tick
        self.loads, self.loading, self.fetched, self.contents = [], [], [], {}
        self.arrived, self.first, self.ended, self.failures, self.wanted = {}, {}, {}, {}, {}
        self.tokens = Counter()
        limits = Limits(longest, lanes, budget, stages, **limits)
        self.scheduler = Scheduler(limits, PagePool(pages), table, lambda: self.now)

    def submit(
        self,
        key,
        length=4,
        wide=False,
        tokens=5,
        tenant="t",
        weight=1,
        pinned=False,
        prompt=None,
        task=Task.GENERATE,
        images=(),
        size=0,
        predict=None,
        **sampling,
    ):
        """`images` has the start and end of each run of tokens that see each other both ways.

        `predict` makes the prediction from the request.
        """
        self.count += 1
        sizes = size if isinstance(size, tuple) else (size,) * len(self.extents)
        adapter = key and AdapterRef(key, (1,), wide, pinned, sizes=sizes)
        sampling = Sampling(max_tokens=tokens, **sampling)
        prompt = prompt or [7] * length
        request = Request(
            str(self.count), tenant, prompt, sampling, adapter, weight=weight, task=task
        )
        request.coordinates = text_coordinates(0, len(prompt) if images else 0)
        for start, end in images:
            request.coordinates[start:end] = [(at, at, at, end - at) for at in range(start, end)]
        request.prediction = predict(request) if predict else []
        self.arrived[request.id], self.wanted[request.id] = self.now, tokens
        self.scheduler.submit(request)
        return request.id

    def turn(self, depth=1):
        self.now += self.tick
        self.turns += 1
        scheduler = self.scheduler
        step = scheduler.schedule()
        sizes, limits = [len(c.tokens) for c in step.chunks] if step else [], scheduler.limits
        assert sum(sizes) <= limits.max_tokens or sizes == [limits.large_step]
        self._obey()
        for sequence, chunk in (pair for flight in scheduler.in_flight for pair in flight):
            assert not chunk.coordinates or chunk.coordinates[-1][3] <= 1
            adapter = sequence.request.adapter
            assert self.contents.get(chunk.slot) == (adapter and adapter.key)
        if len(scheduler.in_flight) >= depth or (scheduler.in_flight and not step):
            scheduler.retire(StepResult([self.compute(*pair) for pair in scheduler.in_flight[0]]))
        for output in scheduler.outputs:
            self.hear(output)
            self.first.setdefault(output.id, self.now)
            self.tokens[output.id] += output.token is not None
            if output.failure:
                self.failures[output.id] = output.failure.code
            if output.finish or output.failure:
                self.ended[output.id] = self.now
        scheduler.outputs.clear()
        return step

    def compute(self, sequence, chunk):
        return ChunkResult(token=9)

    def hear(self, output):
        self.last = output

    def _obey(self):
        scheduler = self.scheduler
        orders, scheduler.slots.orders = scheduler.slots.orders, []
        self.fetched += [order.key for order in orders if isinstance(order, Fetch)]
        for load in (order for order in orders if isinstance(order, Load)):
            self.loads.append((load.slot, load.adapter.key))
            self.loading.append((self.turns + self.lag, load))
            for slot in load.emptied:
                self.contents.pop(slot)
            self.contents[load.slot] = "loading"
            for extents, size in zip(self.extents, load.adapter.sizes, strict=True):
                for slot in load.emptied:
                    extents.free(slot)
                extents.place(load.slot, size)  # it raises if the stage has too few bytes
        while self.loading and self.loading[0][0] <= self.turns:
            _, load = self.loading.pop(0)
            key, stages = load.adapter.key, scheduler.limits.stages
            failure = Failure("adapter_damaged", "") if key in self.broken else None
            answers = [Loaded(load.slot, i, 1, failure, ticket=load.ticket) for i in range(stages)]
            if key in self.hung:  # on the last stage
                self.unanswered.append(answers.pop())
            elif not failure:
                self.contents[load.slot] = key
            for answer in answers:
                scheduler.confirm(answer)

    def until_ended(self, request_id, depth=1):
        for _ in range(500):
            self.turn(depth)
            if request_id in self.ended:
                return
        raise AssertionError("the request never ended")

    def waits(self, request_ids):
        """For the first token, shortest first."""
        return sorted(self.first[i] - self.arrived[i] for i in request_ids if i in self.first)


class Clients:
    """`count` of them, each of which sends its next request when its last has ended."""

    def __init__(self, rig, count, send):
        self.rig, self.count, self.send, self.sent, self._open = rig, count, send, [], []

    def top_up(self):
        self._open = [i for i in self._open if i not in self.rig.ended]
        while len(self._open) < self.count:
            self._open.append(self.send())
            self.sent.append(self._open[-1])

    @property
    def tokens(self):
        return sum(self.rig.tokens[i] for i in self.sent)


def run(rig, turns, *crowds, depth=2):
    for _ in range(turns):
        for crowd in crowds:
            crowd.top_up()
        rig.turn(depth)
