"""Takes requests from state to state, with the slot, lane and cache that each state holds."""

from collections import OrderedDict

from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import Failure, Output
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.queues import Queues
from lorafleet.replicas.scheduling.sequence import (
    ENDED,
    ENDING,
    FOLLOWING,
    LOADING,
    NEEDS_SLOT,
    READY,
    RUNNING,
    YIELDING,
    Sequence,
)
from lorafleet.replicas.scheduling.shared_prompt import SharedPrompt
from lorafleet.replicas.scheduling.slot_leases import SlotLeases
from lorafleet.replicas.scheduling.slot_table import Slot


class Lifecycle:
    """The only code that changes a request's state, or takes and gives back what it holds.

    It chooses nothing and calls nobody back: the scheduler says which request moves, and when.
    """

    def __init__(
        self, limits: Limits, cache: KvCache, leases: SlotLeases, counters: Counters
    ) -> None:
        self.queues, self.cache, self.leases = Queues(), cache, leases
        self.lanes = list(range(limits.max_sequences))  # the free ones
        self.outputs: list[Output] = []
        self.unfinished: dict[str, Sequence] = {}  # by id, until its last output
        self.unbegun: OrderedDict[Sequence, None] = OrderedDict()  # oldest first
        self.loading: dict[Slot, float] = {}  # with its deadline, the earliest first
        # Whether a waiting request may have a new chance. The scheduler clears these when it looks.
        self.slots_changed = self.lane_freed = False
        self._load_seconds, self._counters = limits.load_seconds, counters

    def open(self, sequence: Sequence, resident: bool) -> None:
        """Queues a new request. If its adapter is `resident`, it leases that slot at once."""
        self.unfinished[sequence.request.id], self.unbegun[sequence] = sequence, None
        if resident:
            self.lease(sequence, sequence.arrived)
        elif sequence.request.adapter:
            self.slots_changed = True
            self.queues.move(sequence, NEEDS_SLOT)
        else:
            self.queues.move(sequence, READY)

    def lease(self, sequence: Sequence, now: float) -> None:
        """Leases a slot that is known to be available, and sets the deadline of any load."""
        slot = self.leases.lease(sequence, now)
        assert slot is not None
        if slot.unconfirmed:
            self.loading.setdefault(slot, now + self._load_seconds)
        self.queues.move(sequence, LOADING if slot.unconfirmed else READY)

    def finish_load(self, slot: Slot, now: float) -> None:
        """Lets the requests on a slot go on, or fails them if its load has failed."""
        self.loading.pop(slot, None)
        slot.loaded_at, failure = now, slot.failure
        self.slots_changed |= slot.idle
        for sequence in list(self.leases.holders.get(slot, ())):
            if failure:
                self.fail(sequence, failure)
            else:
                self.queues.move(sequence, READY)

    def revoke(self, sequence: Sequence) -> None:
        """Ends the slot lease of a request that has no lane."""
        sequence.revoked_at, self.slots_changed = len(sequence.tokens), True
        self.leases.release(sequence)
        self.queues.move(sequence, NEEDS_SLOT)

    def follow(self, sequence: Sequence) -> None:
        """Sets a request aside until its prompt's leader has computed the prompt, or has gone."""
        self.queues.move(sequence, FOLLOWING)

    def pass_on_scores(self, sequence: Sequence) -> int:
        """Gives a request the scores of its prompt that others have computed. Returns how many."""
        if scores := sequence.prompt.scores[sequence.scored :]:
            self.outputs.append(Output(sequence.request.id, prompt_scores=scores))
            sequence.scored += len(scores)
        return len(scores)

    def start(self, sequence: Sequence, now: float) -> bool:
        """Gives a request a lane and room in the cache, or returns False if it cannot."""
        if not (self.lanes and self.cache.acquire(sequence, len(self.queues.running))):
            return False
        sequence.lane, prompt = self.lanes.pop(), sequence.prompt
        sequence.scheduled = sequence.sound = sequence.cache.committed
        self.queues.move(sequence, RUNNING)
        if prompt.shared and sequence.scheduled < prompt.length:
            prompt.leader = sequence
        if sequence in self.unbegun:
            del self.unbegun[sequence]
            sequence.begin(self._counters, now)
        return True

    def commit(self, sequence: Sequence) -> None:
        """Offers a request's sound pages to others, and lets its followers go once they can."""
        self.cache.commit(sequence)
        if sequence.prompt.leader is sequence and sequence.sound >= sequence.prompt.length:
            self._release_followers(sequence.prompt)

    def preempt(self, sequence: Sequence) -> None:
        """Sends a running request back in line, once its steps in flight have returned.

        It keeps its tokens, and what the prefix cache loses meanwhile is computed again.
        """
        self.queues.move(sequence, YIELDING)
        if not sequence.in_flight:
            self.leave_lane(sequence)

    def fail(self, sequence: Sequence, failure: Failure) -> None:
        """Ends a request with a cause. Nothing that its steps in flight compute is reused."""
        sequence.failed = True
        if sequence.state < ENDING:
            self.outputs.append(Output(sequence.request.id, failure=failure))
            self.end(sequence)

    def end(self, sequence: Sequence) -> None:
        """Ends a request. What it holds comes back once no step in flight uses it."""
        del self.unfinished[sequence.request.id]
        if sequence.drafter and not sequence.failed:
            sequence.drafter.finish()
        if sequence.lane is None:
            self.unbegun.pop(sequence, None)
            self._close(sequence)
        else:
            self.queues.move(sequence, ENDING)
            if not sequence.in_flight:
                self.leave_lane(sequence)

    def leave_lane(self, sequence: Sequence) -> None:
        """Takes back the lane and pages of a yielding or ending request with no step in flight."""
        assert sequence.lane is not None
        self.lanes.append(sequence.lane)
        self.cache.release(sequence)
        sequence.lane, sequence.history_sent, self.lane_freed = None, False, True
        if sequence.prompt.leader is sequence:
            self._release_followers(sequence.prompt)
        if sequence.state is ENDING:
            return self._close(sequence)
        self._counters.preemptions += 1
        claim = self.leases.claims.get(sequence.slot) if sequence.slot else None
        if claim and claim.forced:
            self.revoke(sequence)
        else:
            self.queues.move(sequence, READY)

    def _close(self, sequence: Sequence) -> None:
        if sequence.request.adapter:
            self.slots_changed = True
            self.leases.release(sequence)
        self.queues.move(sequence, ENDED)

    def _release_followers(self, prompt: SharedPrompt) -> None:
        prompt.leader = None
        for follower in list(prompt.followers):
            self.queues.move(follower, READY)
