"""Decides what each step computes: one token budget, shared by prompts and decoding alike."""

import math
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.counters import Counters, StageCounters
from lorafleet.replicas.messages import (
    Chunk,
    ChunkResult,
    Failure,
    Loaded,
    Output,
    Request,
    Step,
    StepResult,
)
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling.admission import Admission
from lorafleet.replicas.scheduling.fairness import TenantAccounts
from lorafleet.replicas.scheduling.kv_pages import PagePool, extend_hashes
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.slot_policy import SlotPolicy
from lorafleet.replicas.scheduling.slot_table import SlotTable

_OVERFLOW = Failure(
    "non_finite_logits",
    "The model's output overflowed to NaN or infinity on this input. With an adapter, its weights "
    "are too large for the serving dtype.",
)
_WAITED = Failure("queue_timeout", "The request waited too long for its turn. Try again later.")

_Work = list[tuple[Sequence, int]]  # with a count of tokens


class Scheduler:
    """Stage 0's record of every request, from which it plans the steps of the whole pipeline.

    The engine calls `schedule` for a step and `retire` with its result, and sends on `outputs`.
    """

    def __init__(
        self,
        limits: Limits,
        pages: PagePool,
        slots: SlotTable,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        assert limits.max_len <= pages.capacity * PAGE  # so the oldest request can always go on
        self.limits, self.pages, self.slots = limits, pages, slots
        self.in_flight: deque[list[tuple[Sequence, Chunk]]] = deque()
        self.outputs: list[Output] = []
        self._counters = Counters(stages=[StageCounters() for _ in range(limits.stages)])
        self._clock, self._swept = clock, clock()
        self._by_id: dict[str, Sequence] = {}
        self._probed = False
        self._accounts = TenantAccounts()
        self._admission = Admission(limits, pages, self._accounts, self._counters)
        self.running = self._admission.running
        self._slot_policy = SlotPolicy(
            slots, self._accounts, self.running, self._admission.preempt, limits.slot_patience
        )

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for account in self._accounts.queued for sequence in account.waiting]

    @property
    def preemptions(self) -> int:
        return self._counters.preemptions

    def counters(self) -> Counters:
        """Returns a snapshot of the pipeline's counters. Any thread may call it."""
        table, pages = self.slots, self.pages
        return replace(
            self._counters,
            running=len(self.running),
            waiting=self._accounts.waiting,
            lanes=self.limits.max_sequences,
            slots=len(table.slots),
            slots_filled=sum(slot.key is not None for slot in table.slots),
            slots_leased=sum(not slot.idle for slot in table.slots),
            slots_pinned=sum(slot.pinned for slot in table.slots),
            leases=sum(slot.leases for slot in table.slots),
            pages=pages.capacity,
            pages_held=pages.capacity - pages.free,
            slot_hits=table.hits,
            slot_loads=table.loads,
            evictions=table.evictions,
        )

    def submit(self, request: Request) -> None:
        length = len(request.prompt) + request.sampling.max_tokens
        if not request.prompt or length > self.limits.max_len:
            message = f"A request needs 1 to {self.limits.max_len} tokens; this one has {length}."
            self.outputs.append(
                Output(request.id, failure=Failure("context_length_exceeded", message))
            )
            return
        if not self.running and not self._accounts.waiting:
            self._accounts.settle()
        account = self._accounts.open(request.tenant, request.weight)
        self._by_id[request.id] = sequence = Sequence(request, account, self._clock())
        self._accounts.enqueue(sequence)
        self._slot_policy.stale = True

    def abort(self, request_id: str) -> None:
        if sequence := self._by_id.get(request_id):
            self._end(sequence)

    def pin(self, key: str, pinned: bool) -> None:
        self.slots.pin(key, pinned)
        self._slot_policy.stale = True

    def confirm(self, loaded: Loaded) -> None:
        """Takes one stage's answer to a load. If it failed, so do the requests that wait for it."""
        slot, stage = self.slots.confirm(loaded), self._counters.stages[loaded.stage]
        slot.loaded_at = self._clock()
        self._slot_policy.stale |= slot.idle
        if loaded.failure:
            stage.failed_loads += 1
        else:
            (stage.host_loads if loaded.from_host else stage.store_loads).add(loaded.seconds)
        if (failure := slot.failure) and not slot.unconfirmed:
            for sequence in [s for s in self.waiting if s.slot is slot]:
                self._fail(sequence, failure)

    def schedule(self) -> Step | None:
        """Plans the next step, or returns None if no request can go on yet."""
        now, run_ahead = self._clock(), self.limits.stages == 1
        if now - self._swept >= 1:
            self._sweep(now)
        self._slot_policy.review(now)
        if self._admission.grow(run_ahead):
            self._admission.admit(now)
        ready = [
            (s, count)
            for s in self.running
            if (count := s.unscheduled(run_ahead)) and s.scheduled < len(s.pages) * PAGE
        ]
        probes = [pair for pair in ready if pair[0].sampling.probe]
        self._probed = bool(probes) and (not self._probed or len(probes) == len(ready))
        if probes:
            ready = probes[:1] if self._probed else [p for p in ready if not p[0].sampling.probe]
        if not run_ahead:  # leave work for the steps that keep the other stages busy
            del ready[math.ceil(len(self.running) / self.limits.stages) :]
        if not ready:
            return None
        planned = [(s, s.next_chunk(count)) for s, count in _fit(ready, self.limits.max_tokens)]
        planned.sort(key=lambda pair: pair[1].slot)
        self.in_flight.append(planned)
        self._counters.steps += 1
        return Step([chunk for _, chunk in planned])

    def retire(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight, which every stage has now finished."""
        for (sequence, chunk), outcome in zip(self.in_flight.popleft(), result.chunks, strict=True):
            sequence.in_flight -= 1
            if sequence.done:
                self._free(sequence)
            elif outcome.failure or not outcome.finite:
                self._fail(sequence, outcome.failure if outcome.finite else _OVERFLOW)
            elif chunk.sample and outcome.token is not None:
                self._advance(sequence, outcome)
            else:
                if chunk.sample:  # its grammar was not ready, so its last token runs again
                    sequence.pending -= 1
                    sequence.scheduled -= 1
                if scores := outcome.prompt_scores:
                    self.outputs.append(Output(sequence.request.id, prompt_scores=scores))
            if sequence.yielding:
                self._admission.preempt(sequence)
                self._slot_policy.stale = True

    def _advance(self, sequence: Sequence, outcome: ChunkResult) -> None:
        """Takes a sampled token, offers full pages to the prefix cache, and ends what is done."""
        assert outcome.token is not None
        sampling = sequence.sampling
        output = Output(
            sequence.request.id, prompt_scores=outcome.prompt_scores, logits=outcome.logits
        )
        # Finite logits vouch for the pages behind them. Before that, no other request sees them.
        if self.limits.reuse_prefixes and len(sequence.tokens) >= (sequence.published + 1) * PAGE:
            extend_hashes(sequence.hashes, sequence.tokens, sequence.request.images)
            for i in range(sequence.published, len(sequence.hashes) - 1):
                self.pages.publish(sequence.pages[i], sequence.hashes[i + 1])
            sequence.published = len(sequence.hashes) - 1
        sequence.pending -= 1
        if sampling.max_tokens:
            sequence.tokens.append(outcome.token)
            self._counters.generated_tokens += 1
            output.token, output.scored = outcome.token, outcome.scored
        if output.token in sampling.stop_ids:
            output.finish = "stop"
        elif sequence.generated >= sampling.max_tokens:
            output.finish = "length"
        if sequence.generated <= 1:
            output.cached_tokens = sequence.cached_tokens
        self.outputs.append(output)
        if output.finish:
            self._end(sequence)

    def _sweep(self, now: float) -> None:
        """Fails the requests that have waited too long to begin."""
        self._swept = now
        for sequence in self.waiting:
            if not sequence.started and now - sequence.arrived > self.limits.queue_seconds:
                self._fail(sequence, _WAITED)

    def _fail(self, sequence: Sequence, failure: Failure | None) -> None:
        self.outputs.append(Output(sequence.request.id, failure=failure))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.done = True
        del self._by_id[sequence.request.id]
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Gives back all that an ended request holds, once no step in flight reads its slot."""
        if sequence.in_flight:
            return
        if sequence.lane is None:
            self._accounts.dequeue(sequence)
        else:
            self._admission.leave(sequence)
        self._slot_policy.release(sequence)


def _fit(ready: _Work, budget: int) -> _Work:
    """Cuts the work down to a step's token budget, with the tenant served least first.

    Decoding goes before prompts, but leaves up to half the step to tenants who have had less.
    """
    if sum(count for _, count in ready) <= budget:
        return ready
    ready.sort(key=lambda pair: pair[0].account.served)
    fitted, prompts = [p for p in ready if p[1] == 1], [p for p in ready if p[1] > 1]
    if fitted:
        most = fitted[-1][0].account.served
        owed = sum(count for sequence, count in prompts if sequence.account.served < most)
        del fitted[budget - min(owed, budget // 2) :]
    budget -= len(fitted)
    for sequence, wanted in prompts:
        if count := min(wanted, budget):
            fitted.append((sequence, count))
            budget -= count
    return fitted
