"""Spends what a step has to spare on drafts, after every request has been given its own tokens."""

from lorafleet.replicas.messages import Task
from lorafleet.replicas.options import LEAST_DRAFT_ROWS, Limits
from lorafleet.replicas.scheduling.drafting import Drafter, Habits
from lorafleet.replicas.scheduling.fairness import priority
from lorafleet.replicas.scheduling.kv_cache import KvCache
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.step_budget import Work

# Up to about so many tokens a step takes as long as reading the weights does, and drafts are free.
_FREE_TOKENS = 256
_NEW_DRAFTERS = 8  # in one step, since each reads its prediction for up to half a millisecond


class DraftBudget:
    """Gives requests their drafters, and chooses whose drafts a step verifies."""

    def __init__(self, limits: Limits, cache: KvCache) -> None:
        self._most, self._cache, self._habits = limits.drafts, cache, Habits()
        rows = max(limits.max_sequences, LEAST_DRAFT_ROWS)
        self._tokens = min(limits.max_tokens, _FREE_TOKENS, rows)

    def drafts_for(self, work: Work) -> dict[Sequence, list[int]]:
        """Returns the drafts of the requests that have any. The least served tenant goes first."""
        spare = self._tokens - sum(count for _, count in work)
        able = [sequence for sequence, _ in work if spare > 0 and _may_draft(sequence)]
        able.sort(key=priority)
        for sequence in [s for s in able if s.drafter is None][:_NEW_DRAFTERS]:
            request = sequence.request
            answered = sequence.tokens[len(request.prompt) :]
            sequence.drafter = Drafter(request, self._habits.of(request), self._most, answered)
        chosen: dict[Sequence, list[int]] = {}
        for place, sequence in enumerate(able):
            share = -(-spare // (len(able) - place))
            most, drafter = min(share, sequence.left_after_next), sequence.drafter
            if most > 0 and drafter and (drafts := drafter.draft(most, sequence.pending)):
                # The next step's page comes now, since the device waits while that one is sent.
                reach = min(2 * len(drafts) + 1, sequence.left_after_next)
                if sequence.scheduled + reach >= sequence.cache.room:
                    self._cache.grow(sequence)  # nobody is preempted for a guess
                if drafts := drafts[: sequence.cache.room - sequence.scheduled - 1]:
                    chosen[sequence], spare = drafts, spare - len(drafts)
        return chosen


def _may_draft(sequence: Sequence) -> bool:
    """Whether it is decoding. Banned runs are barred by the host, one token at a time."""
    decodes = sequence.scheduled + 1 == len(sequence.tokens) + sequence.pending
    generates = sequence.task is Task.GENERATE and not sequence.sampling.banned
    return decodes and generates and sequence.history_sent
