"""A request's progress through the scheduler: its state, its tokens and what it holds."""

import enum

import numpy as np
from msgspec.structs import replace

from lorafleet.kernels.layout import BASE_SLOT, PAGE
from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import (
    LATEST,
    AdapterRef,
    Chunk,
    ChunkResult,
    Output,
    Request,
    Sample,
    Scored,
    Task,
    task_of,
    text_coordinates,
)
from lorafleet.replicas.scheduling.drafting import Drafter
from lorafleet.replicas.scheduling.fairness import TenantAccount
from lorafleet.replicas.scheduling.kv_cache import CacheHold
from lorafleet.replicas.scheduling.shared_prompt import SharedPrompt
from lorafleet.replicas.scheduling.slot_table import Slot


class State(enum.IntEnum):
    """Where a request stands. From NEEDS_SLOT to FOLLOWING it waits; the next three have a lane."""

    NEW = 0
    NEEDS_SLOT = 1  # its adapter has no slot that it may lease
    LOADING = 2  # it has a slot lease, and some stage is still loading the slot
    READY = 3  # it needs only a lane and pages
    FOLLOWING = 4  # another request is computing the same prompt
    RUNNING = 5
    YIELDING = 6  # preempted, and it goes back in line when its steps in flight return
    ENDING = 7  # over, but steps in flight still use its slot and pages
    ENDED = 8


# Bare names, since looking up an enum's member is too slow for loops over a whole batch.
NEW, NEEDS_SLOT, LOADING, READY, FOLLOWING, RUNNING, YIELDING, ENDING, ENDED = State
_NEXT = {
    NEW: {NEEDS_SLOT, LOADING, READY},
    NEEDS_SLOT: {LOADING, READY, ENDED},
    LOADING: {READY, NEEDS_SLOT, ENDED},
    READY: {RUNNING, FOLLOWING, NEEDS_SLOT, ENDED},
    FOLLOWING: {READY, NEEDS_SLOT, ENDED},
    RUNNING: {YIELDING, ENDING},
    YIELDING: {READY, NEEDS_SLOT, ENDING},
    ENDING: {ENDED},
    ENDED: set(),
}


def kept_end(chunk: Chunk, result: ChunkResult) -> int:
    """Returns the position after a chunk's last token, leaving out the drafts that were wrong."""
    return chunk.start + len(chunk.tokens) - chunk.drafts + len(result.more)


class Sequence:
    """A request with its tokens so far, and the lane, cache and slot lease that it holds.

    Its lengths keep this order: cache.committed <= sound <= scheduled <= len(tokens) + pending.
    While a step verifies its drafts, `scheduled` is ahead by those.
    """

    def __init__(
        self,
        request: Request,
        account: TenantAccount,
        now: float,
        order: int = 0,
        prompt: SharedPrompt | None = None,
    ) -> None:
        self.request, self.sampling, self.account = request, request.sampling, account
        self.state, self.task = NEW, task_of(request)
        self.alone = self.task is Task.PROBE  # whether it runs in steps of its own
        self.pools = self.task.pools
        self.max_tokens = 0 if self.pools or self.task is Task.SCORE else self.sampling.max_tokens
        self.order, self.arrived = order, now  # `order` counts arrivals
        self.prompt = prompt or SharedPrompt(request)
        self.failed = False
        # Whether its next token can be sampled before the host has seen the last.
        self._runs_ahead = self.sampling.grammar is None and not self.sampling.banned

        self.tokens = list(request.prompt)  # and those that were sampled and have come back
        self._last = len(self.tokens) + (self.max_tokens or 1)  # its length when it is complete
        self.pending = 0  # tokens being sampled by steps in flight
        self.scheduled = 0  # tokens whose keys and values some step has been told to write
        self.sound = 0  # tokens whose keys and values are known to be written, and finite
        self.in_flight = 0
        self.cached_tokens = 0
        self.waits = 0.0, 0.0  # as in Output
        # Positions before this one have been scored against the prompt, or need not be.
        self.scored = len(self.tokens) - 1 if self.sampling.prompt_logprobs is None else 0
        # Likewise for pooling, with the sum of the rows that have come back.
        self.pooled = request.pool_from % len(self.tokens) if self.pools else len(self.tokens)
        self._sum = np.zeros((), np.float32)

        self.slot: Slot | None = None
        self.leased = now
        self.fetched = False  # whether the stages were told to read its adapter ahead
        self.revoked_at = 0  # its length when its slot lease was last taken from it
        self.lane: int | None = None
        self.cache = CacheHold()
        self.history_sent = False
        self.drafter: Drafter | None = None

    def move(self, state: State) -> None:
        """Changes its state. Only `Queues.move` calls this, which also files it by that state."""
        if state not in _NEXT[self.state]:
            raise RuntimeError(f"A request cannot go from {self.state.name} to {state.name}.")
        self.state = state

    def begin(self, counters: Counters, now: float) -> None:
        """Counts its prompt and its waits, when it gets a lane for the first time."""
        self.cached_tokens = self.scheduled
        counters.prompt_tokens += len(self.request.prompt)
        counters.cached_tokens += self.cached_tokens
        counters.queue_wait.add(now - self.arrived)
        loaded = max(self.leased, self.slot.loaded_at) if self.slot else self.arrived
        if self.slot:
            counters.slot_wait.add(loaded - self.arrived)
        self.waits = loaded - self.arrived, now - loaded

    @property
    def adapter(self) -> AdapterRef:
        """The adapter of a request that needs or holds a slot."""
        assert self.request.adapter is not None
        return self.request.adapter

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def left_after_next(self) -> int:
        """How many tokens it may still be given, after the one that its next chunk asks for."""
        return self._last - len(self.tokens) - self.pending - 1

    @property
    def revocable(self) -> bool:
        """Whether its slot lease may be taken.

        It must gain a token between two such losses, or it might never end.
        """
        return len(self.tokens) > self.revoked_at

    def unscheduled(self, run_ahead: bool) -> int:
        """Returns how many of its tokens a step could compute now.

        With `run_ahead`, a token can be fed back on the device before the host has seen it.
        """
        length = len(self.tokens)
        if self.state > RUNNING or length + self.pending >= self._last:
            return 0
        if self.pending:
            return 1 if run_ahead and self._runs_ahead else 0
        count, state, window = length - self.scheduled, self.cache.state, self.cache.window
        if self.scheduled < self.request.active_from:  # a chunk runs on one slot
            count = self.request.active_from - self.scheduled
        if window and count > 1:
            return self.fit(min(count, window.reach - self.scheduled))
        return state.until_snapshot(count) if state else count

    def fit(self, count: int) -> int:
        """Shortens a count of tokens, perhaps to 0, so that its chunk cuts no image in two."""
        return max(0, self.prompt.cuts_around(self.scheduled + count)[0] - self.scheduled)

    def least(self) -> int:
        """Returns the fewest tokens that its next chunk can have."""
        return self.prompt.cuts_around(self.scheduled + 1)[1] - self.scheduled

    def reusable(self) -> int:
        """Returns how many leading tokens may come from the cache.

        The last token must run for its logits, and so must those still to be scored or pooled.
        """
        if self.alone:
            return 0
        if self.pools:
            return self.pooled
        return len(self.tokens) - 1 if self.scored == len(self.request.prompt) - 1 else self.scored

    def next_chunk(self, count: int, drafts: list[int] | None = None) -> Chunk:
        """Returns its next `count` tokens as a chunk, and charges its tenant's account for them."""
        assert self.lane is not None
        start, end = self.scheduled, self.scheduled + count
        tokens = [LATEST] if self.pending else self.tokens[start:end]
        slot = self.slot.index if self.slot and start >= self.request.active_from else BASE_SLOT
        chunk = Chunk(self.lane, slot, start, tokens)
        if drafts:
            chunk.tokens, chunk.drafts, count = tokens + drafts, len(drafts), count + len(drafts)
        if self.cache.unsent:
            self.cache.send(chunk)
        if self.cache.state:
            self.cache.state.send(chunk)
        elif self.cache.window:
            self.cache.window.send(chunk)
        prompt = self.request.prompt
        if known := self.request.coordinates:  # text after the prompt goes on from its last token
            shift, beyond = max(known[-1][:3]) + 1 - len(known), max(start, len(known))
            after = text_coordinates(beyond + shift, start + count - beyond)
            chunk.coordinates = known[start:end] + after
        if self.scored < len(prompt) - 1 and self.scored < end:
            until = min(end, len(prompt) - 1)
            chunk.score_from = self.scored - start
            chunk.targets = prompt[self.scored + 1 : until + 1]
            chunk.alternatives, self.scored = self.sampling.prompt_logprobs or 0, until
        if self.pools:
            if self.pooled < end:
                chunk.pool, chunk.score_from, self.pooled = self.task, self.pooled - start, end
        elif end == len(self.tokens) + self.pending:
            sampling, history = self.sampling, None
            if not self.history_sent:
                self.history_sent = True
                if sampling.penalised or sampling.grammar:
                    history = prompt, self.tokens[len(prompt) :]
            elif sampling.grammar:  # the last stage has its text; "" says that it still applies
                sampling = replace(sampling, grammar="")
            chunk.sample = Sample(sampling, end - len(prompt), history, self.task)
            if sampling.banned:
                chunk.sample.barred = self._barred()
            self.pending += 1
        self.scheduled = start + count
        self.in_flight += 1
        self.account.served += count / self.account.weight
        return chunk

    def _barred(self) -> tuple[int, ...]:
        """Returns the last token of each banned run with whose others the output ends."""
        tokens, generated = self.tokens, self.generated
        return tuple(
            last
            for *others, last in self.sampling.banned
            if len(others) <= generated and tokens[len(tokens) - len(others) :] == others
        )

    def vouch(self, chunk: Chunk, result: ChunkResult) -> bool:
        """Notes what a finite result leaves for others, and returns whether a new page is sound.

        Finite logits vouch for all the tokens before them, and hidden states for their own chunk.
        """
        end = kept_end(chunk, result)
        if chunk.sample and result.token is not None:
            self.sound = end
        elif result.hidden_finite and self.sound == chunk.start:
            self.sound = end - 1 if chunk.sample else end  # an unsampled last token runs again
        if result.prompt_scores:
            self.prompt.keep_scores(chunk, result.prompt_scores)
        return self.sound >= self.cache.committed + PAGE

    def take(self, chunk: Chunk, result: ChunkResult) -> Output | None:
        """Takes in a chunk's token, if it has one, and returns what the router should be told."""
        if result.pooled is not None:
            return self._add_pooled(chunk, result.pooled)
        scores = result.prompt_scores
        if chunk.sample:
            self.pending -= 1
        if not chunk.sample or (token := result.token) is None:
            if chunk.sample:  # its grammar was not ready, so its last token runs again
                self.scheduled -= 1
            return Output(self.request.id, prompt_scores=scores) if scores else None
        output = Output(self.request.id, prompt_scores=scores, logits=result.logits)
        if not chunk.sample.index:
            output.cached_tokens, output.waits = self.cached_tokens, self.waits
        return self._give(output, token, result.scored, chunk.sample.index)

    def take_drafted(self, chunk: Chunk, result: ChunkResult) -> list[Output]:
        """As `take`, for a chunk with drafts. What the wrong ones wrote will be written over."""
        assert self.drafter and chunk.sample
        self.scheduled, accepted = kept_end(chunk, result), len(result.more)
        predicted = self.drafter.from_prediction
        if result.token is not None:
            self.drafter.judge(accepted)
        if (first := self.take(chunk, result)) is None:
            return []
        later = enumerate(result.more, chunk.sample.index + 1)
        outputs = [first, *(self._give(Output(self.request.id), *own, i) for i, own in later)]
        if predicted:  # each with its own token, since a stop string may cut off the later ones
            for place, output in enumerate(outputs):
                output.predicted = (1, 0) if place < accepted else (0, chunk.drafts - accepted)
        return outputs

    def take_back(self, chunk: Chunk) -> None:
        """Has the token before a chunk's drafts run again alone, since the chunk overflowed.

        A draft's NaN spreads to the rows before it, and the answer may never have gone there. The
        history is sent again, which resets the lane's penalties and grammar, and keeps drafts out.
        """
        assert self.drafter
        self.drafter.judge(0)
        self.scheduled, self.pending, self.history_sent = chunk.start, self.pending - 1, False

    def _give(self, output: Output, token: int, scored: Scored | None, index: int) -> Output:
        if self.max_tokens:
            self.tokens.append(token)
            output.token, output.scored = token, scored
            if self.drafter:
                self.drafter.extend(token)
        if output.token in self.sampling.stop_ids:
            output.finish = "stop"
        elif index + 1 >= self.max_tokens:
            output.finish = "length"
        return output

    def _add_pooled(self, chunk: Chunk, pooled: bytes) -> Output | None:
        self._sum = self._sum + np.frombuffer(pooled, np.float32)
        if chunk.start + len(chunk.tokens) < len(self.tokens):
            return None
        output = Output(self.request.id, finish="stop", pooled=self._sum.tobytes())
        output.cached_tokens, output.waits = self.cached_tokens, self.waits
        return output
