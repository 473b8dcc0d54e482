"""A request's progress through the scheduler."""

from msgspec.structs import replace

from lorafleet.kernels.layout import BASE_SLOT
from lorafleet.replicas.messages import LATEST, Chunk, Request, Sample, text_coordinates
from lorafleet.replicas.scheduling.fairness import TenantAccount
from lorafleet.replicas.scheduling.kv_pages import root_hash
from lorafleet.replicas.scheduling.slot_table import Slot


class Sequence:
    """A request with its tokens so far, and the lane, pages and slot lease that it holds.

    Its lengths keep this order: published * PAGE <= scheduled <= len(tokens) + pending.
    """

    def __init__(self, request: Request, account: TenantAccount, now: float) -> None:
        self.request, self.sampling, self.account = request, request.sampling, account
        self.arrived = self.leased = now
        self.started = False
        self.tokens = list(request.prompt)  # and those that were sampled and have come back
        self.hashes = [root_hash(request.tenant, request.adapter.key if request.adapter else None)]
        self.pending = 0  # tokens being sampled by steps in flight
        self.scheduled = 0  # tokens whose keys and values some step has been told to write
        self.in_flight = 0
        self.done = False
        self.yielding = False  # it is preempted as soon as its steps in flight are back
        self.cached_tokens = 0
        # Positions before this one have been scored against the prompt, or need not be.
        self.scored = len(self.tokens) - 1 if self.sampling.prompt_logprobs is None else 0

        self.slot: Slot | None = None
        self.fetched = False
        self.revoked_at = 0  # its length when its lease was last taken from it
        self.lane: int | None = None
        self.pages: list[int] = []
        self.pages_sent = 0
        self.published = 0
        self.history_sent = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def revocable(self) -> bool:
        """Whether its slot lease may be taken. It must gain a token between two such losses, or it
        might never end.
        """
        return len(self.tokens) > self.revoked_at

    @property
    def loaded(self) -> bool:
        """Whether the weights that it needs are ready on every stage."""
        return self.slot.ready if self.slot else self.request.adapter is None

    def unscheduled(self, run_ahead: bool) -> int:
        """Returns how many of its tokens a step could compute now.

        With `run_ahead`, a token can be fed back on the device before the host has seen it.
        """
        if self.done or self.yielding:
            return 0
        if self.generated + self.pending >= (self.sampling.max_tokens or 1):
            return 0
        if self.pending:
            return int(run_ahead and self.sampling.grammar is None)
        return len(self.tokens) - self.scheduled

    def reusable(self) -> int:
        """How many leading tokens may come from the cache. The last must run, for its logits."""
        if self.sampling.probe:
            return 0
        return len(self.tokens) - 1 if self.scored == len(self.request.prompt) - 1 else self.scored

    def next_chunk(self, count: int) -> Chunk:
        """Returns its next `count` tokens as a chunk, and charges its tenant's account for them."""
        assert self.lane is not None
        start, end = self.scheduled, self.scheduled + count
        tokens = [LATEST] if self.pending else self.tokens[start:end]
        chunk = Chunk(self.lane, self.slot.index if self.slot else BASE_SLOT, start, tokens)
        chunk.first_page, chunk.pages = self.pages_sent, self.pages[self.pages_sent :]
        prompt = self.request.prompt
        if known := self.request.coordinates:  # text after the prompt goes on from its last token
            shift, beyond = max(known[-1][:3]) + 1 - len(known), max(start, len(known))
            chunk.coordinates = known[start:end] + text_coordinates(beyond + shift, end - beyond)
        if self.scored < (until := min(end, len(prompt) - 1)):
            chunk.score_from, chunk.targets = (
                self.scored - start,
                prompt[self.scored + 1 : until + 1],
            )
            chunk.alternatives, self.scored = self.sampling.prompt_logprobs or 0, until
        if end == len(self.tokens) + self.pending:
            sampling, history = self.sampling, None
            if (sampling.penalised or sampling.grammar) and not self.history_sent:
                history, self.history_sent = (prompt, self.tokens[len(prompt) :]), True
            elif sampling.grammar:  # the last stage has its text; "" says that it still applies
                sampling = replace(sampling, grammar="")
            chunk.sample = Sample(sampling, self.generated + self.pending, history)
            self.pending += 1
        self.scheduled, self.pages_sent = end, len(self.pages)
        self.in_flight += 1
        self.account.served += count / self.account.weight
        return chunk
