"""Decides what each step computes: one token budget, shared by prompts and decoding alike."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from lorafleet.kernels.layout import PAGE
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
from lorafleet.replicas.pages import PagePool, extend_hashes
from lorafleet.replicas.sequence import Sequence
from lorafleet.replicas.slots import Slot, SlotTable

_OVERFLOW = Failure(
    "non_finite_logits",
    "The model's output overflowed to NaN or infinity on this input. With an adapter, its weights "
    "are too large for the serving dtype.",
)


@dataclass(frozen=True)
class Limits:
    max_len: int
    max_sequences: int
    max_tokens: int  # in one step
    stages: int = 1
    reuse_prefixes: bool = True
    slot_patience: float = 1.0  # seconds that a request waits before a slot is drained for it


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        pages: PagePool,
        slots: SlotTable,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        assert limits.max_len <= pages.capacity * PAGE  # so the oldest request can always go on
        self.limits, self.pages, self.slots = limits, pages, slots
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        self.in_flight: deque[list[tuple[Sequence, Chunk]]] = deque()
        self.outputs: list[Output] = []
        self.preemptions = 0
        self._clock = clock
        self._by_id: dict[str, Sequence] = {}
        self._lanes = list(range(limits.max_sequences))
        self._probed = False
        self._yielding: Sequence | None = None  # sits a step out, so that it can be preempted

    def submit(self, request: Request) -> None:
        length = len(request.prompt) + request.sampling.max_tokens
        if not request.prompt or length > self.limits.max_len:
            message = f"A request needs 1 to {self.limits.max_len} tokens; this one has {length}."
            self.outputs.append(
                Output(request.id, failure=Failure("context_length_exceeded", message))
            )
            return
        self._by_id[request.id] = sequence = Sequence(request, self._clock())
        self.waiting.append(sequence)

    def abort(self, request_id: str) -> None:
        if sequence := self._by_id.get(request_id):
            self._end(sequence)

    def confirm(self, loaded: Loaded) -> None:
        slot = self.slots.confirm(loaded)
        if (failure := slot.failure) and not slot.unconfirmed:
            for sequence in [s for s in self.waiting if s.slot is slot]:
                self.outputs.append(Output(sequence.request.id, failure=failure))
                self._end(sequence)

    def schedule(self) -> Step | None:
        self._lease_slots()
        self._yielding = None
        if self._grow():
            self._admit()
        run_ahead = self.limits.stages == 1
        ready = [
            s
            for s in self.running
            if s.unscheduled(run_ahead)
            and s.scheduled < len(s.pages) * PAGE
            and s is not self._yielding
        ]
        probes = [s for s in ready if s.sampling.probe]
        self._probed = bool(probes) and (not self._probed or len(probes) == len(ready))
        ready = probes[:1] if self._probed else [s for s in ready if not s.sampling.probe]
        if not run_ahead:  # leave work for the steps that keep the other stages busy
            del ready[math.ceil(len(self.running) / self.limits.stages) :]
        ready.sort(key=lambda s: s.unscheduled(run_ahead) > 1)  # no prompt holds up decoding

        budget, planned = self.limits.max_tokens, []
        for sequence in ready:
            if count := min(sequence.unscheduled(run_ahead), budget):
                planned.append((sequence, sequence.next_chunk(count)))
                budget -= count
        if not planned:
            return None
        planned.sort(key=lambda pair: pair[1].slot)
        self.in_flight.append(planned)
        return Step([chunk for _, chunk in planned])

    def retire(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight, which every stage has now finished."""
        for (sequence, chunk), outcome in zip(self.in_flight.popleft(), result.chunks, strict=True):
            sequence.in_flight -= 1
            if sequence.done:
                self._free(sequence)
            elif outcome.failure or not outcome.finite:
                failure = outcome.failure if outcome.finite else _OVERFLOW
                self.outputs.append(Output(sequence.request.id, failure=failure))
                self._end(sequence)
            elif chunk.sample:
                self._advance(sequence, outcome)
            elif outcome.prompt_scores:
                self.outputs.append(
                    Output(sequence.request.id, prompt_scores=outcome.prompt_scores)
                )

    def _advance(self, sequence: Sequence, outcome: ChunkResult) -> None:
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

    def _lease_slots(self) -> None:
        """In order of arrival. One who has waited long closes a slot to all who came later."""
        closed: set[Slot] = set()
        for sequence in self.waiting:
            if sequence.slot or not (adapter := sequence.request.adapter):
                continue
            sequence.slot = self.slots.lease(adapter, closed)
            if not sequence.slot and self._clock() - sequence.arrived >= self.limits.slot_patience:
                if sequence.draining is None or sequence.draining in closed:
                    sequence.draining = self.slots.to_drain(adapter, closed)
                if sequence.draining:
                    closed.add(sequence.draining)

    def _grow(self) -> bool:
        """Gives decoding requests their next page, at the cost of the youngest. False if short."""
        run_ahead, preemptions = self.limits.stages == 1, self.preemptions
        for sequence in self.running:  # only its tail is ever removed
            if sequence.scheduled < len(sequence.pages) * PAGE or not sequence.unscheduled(
                run_ahead
            ):
                continue
            while not self.pages.free:
                youngest = self.running[-1]
                if youngest is sequence:
                    return False
                if youngest.in_flight:
                    self._yielding = youngest
                    return False
                self._preempt(youngest)
            sequence.pages += self.pages.take(1)
        return preemptions == self.preemptions

    def _admit(self) -> None:
        backlog = sum(len(s.tokens) - s.scheduled for s in self.running if not s.pending)
        for sequence in list(self.waiting):
            if not self._lanes or backlog >= self.limits.max_tokens:
                return
            if sequence.request.adapter and not (sequence.slot and sequence.slot.ready):
                continue
            extend_hashes(sequence.hashes, sequence.tokens, sequence.request.images)
            reused = self.pages.reuse(sequence.hashes[1 : sequence.reusable() // PAGE + 1])
            needed = math.ceil(len(sequence.tokens) / PAGE) - len(reused)
            if needed + len(self.running) > self.pages.free:  # those running each get room to grow
                self.pages.release(reused)
                return
            sequence.lane, sequence.pages = self._lanes.pop(), reused + self.pages.take(needed)
            sequence.published, sequence.scheduled = len(reused), len(reused) * PAGE
            sequence.cached_tokens = min(sequence.scheduled, len(sequence.request.prompt))
            self.waiting.remove(sequence)
            self.running.append(sequence)
            backlog += len(sequence.tokens) - sequence.scheduled

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its lease and its tokens, and is computed again later."""
        self._leave_lane(sequence)
        self.waiting.insert(0, sequence)
        self.preemptions += 1

    def _leave_lane(self, sequence: Sequence) -> None:
        assert sequence.lane is not None
        self.running.remove(sequence)
        self._lanes.append(sequence.lane)
        self.pages.release(sequence.pages)
        sequence.lane, sequence.pages, sequence.pages_sent = None, [], 0
        sequence.history_sent = False

    def _end(self, sequence: Sequence) -> None:
        sequence.done = True
        del self._by_id[sequence.request.id]
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """The one way out. It waits for the last step in flight, which still reads the slot."""
        if sequence.in_flight:
            return
        if sequence.lane is None:
            self.waiting.remove(sequence)
        else:
            self._leave_lane(sequence)
        if sequence.slot:
            self.slots.release(sequence.slot)
