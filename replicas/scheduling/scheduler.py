"""Decides what each step computes: one token budget, shared by prompts and decoding alike.

The Scheduler owns the policy. It asks the pure functions of `slot_policy`, `preemption` and
`step_budget`, all of which go by `fairness.priority`, and has `lifecycle` carry out the answers.
"""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable

from msgspec.structs import replace

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.counters import Counters, StageCounters
from lorafleet.replicas.messages import (
    Chunk,
    ChunkResult,
    Failure,
    Fetch,
    Loaded,
    Output,
    Request,
    Step,
    StepResult,
)
from lorafleet.replicas.options import Limits
from lorafleet.replicas.scheduling import preemption, slot_policy, step_budget
from lorafleet.replicas.scheduling.draft_budget import DraftBudget
from lorafleet.replicas.scheduling.fairness import TenantAccount
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.kv_pages import PagePool
from lorafleet.replicas.scheduling.lifecycle import Lifecycle
from lorafleet.replicas.scheduling.sequence import ENDING, RUNNING, Sequence, kept_end
from lorafleet.replicas.scheduling.shared_prompt import SharedPrompt
from lorafleet.replicas.scheduling.slot_leases import SlotLeases
from lorafleet.replicas.scheduling.slot_table import SlotTable
from lorafleet.replicas.scheduling.state_cache import StateCache
from lorafleet.replicas.scheduling.window_cache import WindowCache

_OVERFLOW = Failure(
    "non_finite_logits",
    "The model's output overflowed to NaN or infinity on this input. With an adapter, its weights "
    "are too large for the serving dtype.",
)
_TOO_LARGE = Failure("too_large", "The adapter is larger than this pipeline's --lora-pool-gb.")
_WAITED = Failure("queue_timeout", "The request waited too long for its turn. Try again later.")

_STEPS_BETWEEN_PROBES = 15  # while others run, since a probe's step computes nothing of theirs
# Claims are reviewed as requests age and tenants change places. A review looks at every slot, so
# with many slots its cost is spread over several steps, though never more than 64.
_REVIEW_SECONDS, _SLOTS_REVIEWED_PER_STEP, _MOST_UNREVIEWED = 0.05, 8, 512
# Without a lane or pages, admission is tried this seldom, unless one leaves or a tenant comes.
_STEPS_WHILE_FULL = 4
_CACHED_PER_TOKEN = 256  # mapping this many cached tokens to a lane is about one token's work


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
        assert not (limits.drafts and limits.snapshots)  # a state cannot be turned back
        self.limits, self.pages, self.slots, self._clock = limits, pages, slots, clock
        self.in_flight: deque[list[tuple[Sequence, Chunk]]] = deque()
        self._counters = Counters(stages=[StageCounters() for _ in range(limits.stages)])
        self._cache = _cache_for(limits, pages)
        self._drafts = DraftBudget(limits, self._cache) if limits.drafts else None
        self._leases = SlotLeases(slots)
        self._life = life = Lifecycle(limits, self._cache, self._leases, self._counters)
        self._queues, self.running = life.queues, life.queues.running
        self.unfinished, self.fail = life.unfinished, life.fail

        self._accounts: dict[str, TenantAccount] = defaultdict(TenantAccount)
        self._level = 0.0  # the account at which a tenant with nothing waiting comes in
        self._arrivals = itertools.count()
        self._new: list[Sequence] = []  # those that have arrived since the last step
        self._knocking: dict[str, bool] = {}  # adapters newly waited for, and if by a new tenant
        self._review_at, self._unreviewed = 0.0, 0
        self._full_until = self._tenants_in_line = 0  # a step, and who waited when it was set
        self._next_probe = 0  # the step from which a probe may go before other work

    @property
    def outputs(self) -> list[Output]:
        """What the routers have yet to be told. The engine takes the list and leaves a new one."""
        return self._life.outputs

    @outputs.setter
    def outputs(self, outputs: list[Output]) -> None:
        self._life.outputs = outputs

    @property
    def waiting(self) -> list[Sequence]:
        return list(self._queues.waiting)

    @property
    def idle(self) -> bool:
        """Whether it has nothing to do, and no deadline to watch, until a message comes."""
        return not (self.running or self._queues.waiting or self._life.loading)

    @property
    def preemptions(self) -> int:
        return self._counters.preemptions

    def counters(self) -> Counters:
        """Returns a snapshot of the pipeline's counters. Any thread may call it."""
        pool = self._cache.fullest
        return replace(
            self._counters,
            running=len(self.running),
            waiting=len(self._queues.waiting),
            lanes=self.limits.max_sequences,
            pages=pool.capacity,
            pages_held=pool.capacity - pool.free,
            **self.slots.counters(),
        )

    def submit(self, request: Request) -> None:
        """Queues a request. It shares its prompt with a like one that came just before it."""
        joins = self._new and self._new[-1].prompt.join(request)
        prompt = self._new[-1].prompt if joins else SharedPrompt(request)
        if request.adapter and not self.slots.can_hold(request.adapter):
            return self.outputs.append(Output(request.id, failure=_TOO_LARGE))
        if failure := _refusal(request, prompt, self.limits):
            return self.outputs.append(Output(request.id, failure=failure))
        if not (self.running or self._queues.waiting):  # on an idle pipeline nobody owes anything
            self._accounts.clear()
            self._level = 0.0
        account = self._accounts[request.tenant]
        account.weight = request.weight
        if not account.queued:  # it has had all that it asked for, so it brings no credit
            account.served = max(account.served, self._queues.least_served(self._level))
        sequence = Sequence(request, account, self._clock(), next(self._arrivals), prompt)
        self._new.append(sequence)
        resident = False
        if adapter := request.adapter:  # while nobody waits for a slot, there is no line to join
            contested = self._queues.by_adapter or self._leases.claims
            if not (resident := not contested and self.slots.holds(adapter.key)):
                self._knocking.setdefault(adapter.key, not account.queued)
        self._life.open(sequence, resident)

    def abort(self, request_id: str) -> None:
        if sequence := self.unfinished.get(request_id):
            self._life.end(sequence)

    def pin(self, key: str, pinned: bool) -> None:
        if not self._queues.by_adapter:  # no step may have looked since the last waiter left
            self.slots.make_way(())
        self.slots.pin(key, pinned)
        self._life.slots_changed = True

    def confirm(self, loaded: Loaded) -> None:
        """Takes one stage's answer to a load, unless that load has been given up."""
        if self.slots.expects(loaded):
            self._counters.stages[loaded.stage].count(loaded)
            if not (slot := self.slots.confirm(loaded)).unconfirmed:
                self._life.finish_load(slot, self._clock())

    def schedule(self) -> Step | None:
        """Plans the next step, or returns None if no request can go on yet."""
        now, run_ahead = self._clock(), self.limits.stages == 1
        # A lone stage plans ahead of its results, but not of a verdict on drafts: their requests
        # would miss every other step.
        flying = self.in_flight[-1] if self._drafts and run_ahead and self.in_flight else ()
        if any(chunk.drafts for _, chunk in flying):
            return None
        while self._new:  # a slot that was leased on arrival is of use from this step on
            self._new.pop().leased = now
        if self._queues.waiting or self._life.loading:
            self._expire(now)
            self._share_slots(now)
        if self._grow(run_ahead) and self._queues.ready.tenants:
            self._admit(now)
        if not (work := self._choose_work(run_ahead)):
            return None
        drafts = self._drafts.drafts_for(work) if self._drafts else {}
        planned = [(s, s.next_chunk(count, drafts.get(s))) for s, count in work]
        planned.sort(key=lambda pair: pair[1].slot)
        self.in_flight.append(planned)
        self._counters.steps += 1
        return Step([chunk for _, chunk in planned])

    def retire(self, result: StepResult) -> None:
        """Takes the result of the oldest step in flight, which every stage has now finished."""
        life, generated, slides = self._life, 0, self.limits.window is not None
        for (sequence, chunk), outcome in zip(self.in_flight.popleft(), result.chunks, strict=True):
            if outcome.finite and not sequence.failed and sequence.vouch(chunk, outcome):
                life.commit(sequence)
            if slides:
                self._cache.slide(sequence, kept_end(chunk, outcome))
            if failure := outcome.failure if outcome.finite else _OVERFLOW:
                if chunk.drafts and not outcome.finite:
                    sequence.take_back(chunk)
                else:
                    life.fail(sequence, failure)
            elif chunk.drafts:
                generated += self._take_drafted(sequence, chunk, outcome)
            elif sequence.state < ENDING and (output := sequence.take(chunk, outcome)):
                life.outputs.append(output)
                generated += output.token is not None
                if output.finish:
                    life.end(sequence)
            sequence.in_flight -= 1
            if sequence.state is not RUNNING and not sequence.in_flight:
                life.leave_lane(sequence)
        self._counters.generated_tokens += generated

    def _take_drafted(self, sequence: Sequence, chunk: Chunk, outcome: ChunkResult) -> int:
        """Passes on the tokens of a chunk with drafts, and returns how many there are."""
        self._counters.draft_tokens += chunk.drafts
        self._counters.accepted_drafts += len(outcome.more)
        outputs = sequence.take_drafted(chunk, outcome) if sequence.state < ENDING else []
        self._life.outputs += outputs
        if outputs and outputs[-1].finish:
            self._life.end(sequence)
        return len(outputs)

    def _expire(self, now: float) -> None:
        """Gives up the loads that are overdue, and the requests that have not begun in time."""
        life = self._life
        while life.loading and life.loading[slot := next(iter(life.loading))] <= now:
            for stage in self.slots.give_up(slot, self.limits.load_seconds):
                self._counters.stages[stage].failed_loads += 1
            life.finish_load(slot, now)
        since = now - self.limits.queue_seconds
        while life.unbegun and (oldest := next(iter(life.unbegun))).arrived < since:
            life.fail(oldest, _WAITED)

    def _share_slots(self, now: float) -> None:
        """Leases the slots that can be had, and from time to time claims busy ones."""
        queues, slots = self._queues, len(self.slots.slots)
        newcomer = self._life.slots_changed and self._lease_slots(now)
        if not queues.by_adapter:
            return
        self._unreviewed += _SLOTS_REVIEWED_PER_STEP
        paid = self._unreviewed >= min(slots, _MOST_UNREVIEWED)
        due = now >= self._review_at and (paid or not self.running)
        if due or (newcomer and queues.narrow.tenants + queues.wide.tenants <= slots):
            self._review_at, self._unreviewed = now + _REVIEW_SECONDS, 0
            self._claim_slots(now)
            if self._life.slots_changed:
                self._lease_slots(now)

    def _lease_slots(self, now: float) -> bool:
        """Leases idle slots and resident adapters. Returns whether a new tenant was left out."""
        leases, waiters = self._leases, self._queues.by_adapter
        self.slots.make_way(line[0].adapter for line in waiters.values())
        if leases.claims:
            self._honour_claims(now)
        while waiters and (first := slot_policy.first_for_idle_slot(self._queues, leases)):
            self._lease(first.adapter.key, now)
        knocking, self._knocking, self._life.slots_changed = self._knocking, {}, False
        for key in knocking:
            if key in waiters and self.slots.holds(key) and not leases.is_closed(key):
                self._lease(key, now)
        return bool(waiters) and any(new and key in waiters for key, new in knocking.items())

    def _honour_claims(self, now: float) -> None:
        """Drops the claims that are of no more use, and leases for those that have drained."""
        leases, waiters = self._leases, self._queues.by_adapter
        for key, slots in list(leases.claimed.items()):
            if key not in waiters or any(slot.pinned for slot in slots):
                self._unclaim(key)
        while leases.claims:
            spares = leases.spares(idle := self.slots.idle(leases.claims))
            if due := next(
                (k for k in leases.claimed if leases.can_lease(k, idle, spares[k])), None
            ):
                self._lease(due, now)
            elif blockers := leases.blockers():
                for key in blockers:
                    self._unclaim(key)
            else:
                return

    def _lease(self, key: str, now: float) -> None:
        """All who wait for an adapter get it together, before its slot can be claimed again."""
        for sequence in list(self._queues.by_adapter[key]):
            self._life.lease(sequence, now)
            self._unclaim(key)

    def _unclaim(self, key: str) -> None:
        for slot in list(self._leases.claimed.get(key, ())):
            self._leases.unclaim(slot)
            if slot.key:  # those who were shut out of it may lease it again
                self._knocking.setdefault(slot.key, False)

    def _claim_slots(self, now: float) -> None:
        """Claims busy slots for waiting adapters, and has the next of those read ahead."""
        queues, leases, aged = self._queues, self._leases, now - self.limits.slot_patience
        front = math.inf  # what the next tenant to get a lane has been served, if lanes are short
        if queues.ready.tenants > len(self._life.lanes) and (first := queues.ready.first()):
            front = first.account.served
        for slot, claim in slot_policy.new_claims(queues.slot_lines(), leases, aged, front).items():
            leases.claim(slot, claim)
            if claim.forced:
                for sequence in [s for s in leases.holders[slot] if s.state is RUNNING]:
                    self._life.preempt(sequence)
        for sequence in slot_policy.must_yield(leases, front):
            self._life.revoke(sequence)
        in_line = itertools.chain.from_iterable(queues.slot_lines())
        for s in slot_policy.to_read_ahead(in_line, lambda key: queues.by_adapter[key][0], leases):
            s.fetched = True
            self.slots.orders.append(Fetch(s.adapter.key))

    def _grow(self, run_ahead: bool) -> bool:
        """Makes room for each decoding request's next token. Returns False if pages were short."""
        enough = True
        for sequence in [s for s in self.running if s.scheduled >= s.cache.room]:
            if sequence.state is RUNNING and sequence.unscheduled(run_ahead):
                while not self._cache.grow(sequence):
                    enough = False
                    victim = preemption.victim_for_growth(
                        self.running, sequence, self._cache.room_of
                    )
                    if not victim:
                        break
                    self._life.preempt(victim)
        return enough

    def _admit(self, now: float) -> None:
        """Starts requests in order, until those that go before the next have a step's work."""
        life, ready, step = self._life, self._queues.ready, self._counters.steps
        if step < self._full_until and ready.tenants <= self._tenants_in_line:
            if not life.lane_freed:
                return
            self._full_until = 0
        backlog, admitted = step_budget.backlog(self.running), set()
        while sequence := ready.first():
            if sequence.prompt.leader:
                life.follow(sequence)
                continue
            account, served = sequence.account, sequence.account.served
            ahead = sum([count for other, count in backlog.items() if other.served <= served])
            if ahead >= self.limits.max_tokens:
                break
            scores = life.pass_on_scores(sequence)
            if not (life.start(sequence, now) or self._displace(sequence, now)):
                self._full_until, self._tenants_in_line = step + _STEPS_WHILE_FULL, ready.tenants
                life.lane_freed = False
                break
            count = len(sequence.tokens) - sequence.scheduled
            if not sequence.alone:
                mapped = sequence.scheduled // _CACHED_PER_TOKEN
                backlog[account] += sequence.unscheduled(run_ahead=False) + scores + mapped
            account.promised += count / account.weight
            admitted.add(account)
        for account in admitted:
            account.promised = 0.0
            if account.queued:
                self._queues.rerank(account)

    def _displace(self, sequence: Sequence, now: float) -> bool:
        """Preempts for a request that lacks a lane or pages, and returns whether it started."""
        cache = self._cache
        room = cache.room_for(sequence) if self._life.lanes else None
        victim = preemption.victim_for_admission(
            self.running, sequence.account, room, cache.room_of
        )
        if victim:
            self._life.preempt(victim)
        return victim is not None and self._life.start(sequence, now)

    def _choose_work(self, run_ahead: bool) -> step_budget.Work:
        ready = [
            (s, count)
            for s in self.running
            if (count := s.unscheduled(run_ahead)) and s.scheduled < s.cache.room
        ]
        if probes := [pair for pair in ready if pair[0].alone]:
            ready = [pair for pair in ready if not pair[0].alone]
            others = ready or any(not flight[0][0].alone for flight in self.in_flight)
            if not others or self._counters.steps >= self._next_probe:
                self._next_probe = self._counters.steps + 1 + _STEPS_BETWEEN_PROBES
                [(probe, count)] = work = step_budget.first_probe(probes, self.limits)
                # Its tenant also pays for the rest of the step, which nobody else can use.
                probe.account.served += (self.limits.max_tokens - count) / probe.account.weight
                return work
        if not ready:
            return ready
        # A pipeline that others have used since it was last idle keeps its steps short for them.
        if len(self._accounts) == 1 and (work := step_budget.large_step(ready, self.limits)):
            self._level = max(self._level, work[0][0].account.served)
            return work
        running, step = len(self.running) - len(probes), self._counters.steps
        shared = len(self._accounts) > 1 and len({s.account for s in self.running}) > 1
        work, self._level = step_budget.divide(
            ready, running, self.limits, self._level, step, shared
        )
        return work


def _cache_for(limits: Limits, pages: PagePool) -> KvCache:
    if limits.snapshots:
        return StateCache(pages, limits.reuse_prefixes, limits.snapshots, limits.max_tokens // 4)
    if limits.window:
        assert limits.window.least < limits.window_pages  # so that any request can run alone
        return WindowCache(pages, limits.reuse_prefixes, limits.window, limits.window_pages)
    return KvCache(pages, limits.reuse_prefixes)


def _refusal(request: Request, prompt: SharedPrompt, limits: Limits) -> Failure | None:
    """Returns why a request could never be computed, if that is so."""
    length = len(request.prompt) + request.sampling.max_tokens
    if not request.prompt or length > limits.max_len:
        message = f"A request needs 1 to {limits.max_len} tokens; this one has {length}."
        return Failure("context_length_exceeded", message)
    if prompt.uncut and prompt.uncut[-1][1] > len(request.prompt):
        return Failure("image_failed", "The prompt ends inside an image.")
    if prompt.cuts_around(request.active_from)[0] != request.active_from:
        return Failure("image_failed", "The adapter's trigger begins inside an image.")
    if (image := max((end - start for start, end in prompt.uncut), default=0)) > limits.max_tokens:
        message = (
            f"This model computes an image in one step. One here has {image} tokens, and the "
            f"server's --max-num-batched-tokens is {limits.max_tokens}."
        )
        return Failure("context_length_exceeded", message)
    return None
