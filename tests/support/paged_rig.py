"""A rig with a toy model behind it, which reads and writes the pages that the scheduler names.

A position's entry is a hash of the weights and of all tokens up to it. A request that is given a
page with another's prefix, an unwritten page or a spoilt one so gets other tokens than `answer`.
"""

from collections import Counter, defaultdict

from lorafleet.kernels.layout import PAGE
from lorafleet.replicas.messages import LATEST, ChunkResult, Scored
from support.rig import Rig

OVERFLOWS = 666  # a token from which on everything is NaN, here None


def _entry(before, token):
    return None if before is None or token == OVERFLOWS else hash((before, token))


def answer(request, count):
    """Returns the scores of its prompt and its first `count` tokens, computed with no cache."""
    entry, entries, tokens = hash((request.tenant, request.adapter and request.adapter.key)), [], []
    for token in request.prompt:
        entries.append(entry := _entry(entry, token))
    while len(tokens) < count and entry is not None:
        tokens.append(entry % 500)
        entry = _entry(entry, tokens[-1])
    return entries[:-1], tokens


class PagedRig(Rig):
    def __init__(self, *sizes, late=lambda: False, **more):
        """`late` says whether a grammar's mask is not ready yet."""
        super().__init__(*sizes, **more)
        self.late, self.window_cache, self.window_tables = late, {}, defaultdict(dict)
        self.cache, self.tables, self.latest = {}, defaultdict(list), {}
        self.requests, self.computed = {}, Counter()
        self.scores, self.answers = defaultdict(list), defaultdict(list)

    def compute(self, sequence, chunk):
        request = self.requests[sequence.request.id] = sequence.request
        table = self.tables[chunk.lane]
        if chunk.pages:
            table[chunk.first_page :] = chunk.pages
        entry = hash((request.tenant, self.contents.get(chunk.slot)))
        if chunk.start:  # the last entry of every page before it must be its own
            ends = [*range(PAGE - 1, chunk.start, PAGE), chunk.start - 1]
            found = [self.cache[table[at // PAGE], at % PAGE] for at in ends]
            assert {at for at, _, _ in found} == set(ends)
            assert all(owner == entry for _, owner, _ in found)
        owner, entries = entry, []
        entry = found[-1][2] if chunk.start else entry
        for at, token in enumerate(chunk.tokens, chunk.start):
            entry = _entry(entry, self.latest[chunk.lane] if token == LATEST else token)
            self.cache[table[at // PAGE], at % PAGE] = at, owner, entry
            entries.append(entry)
            self.computed[request.id] += at < len(request.prompt)
        if self.scheduler.limits.window:
            self._slide(chunk, table)
        scored = entries[chunk.score_from :][: len(chunk.targets)]
        result = ChunkResult(None not in scored, hidden_finite=entry is not None)
        result.prompt_scores = [Scored(score, []) for score in scored]
        if chunk.sample and not (sequence.sampling.grammar and self.late()):
            first, *later = entries[-1 - chunk.drafts :]
            result.finite = entry is not None
            result.token = before = (first or 0) % 500
            for draft, entry in zip(chunk.tokens[1:], later, strict=False):
                if draft != before or not result.finite:
                    break
                result.more.append((before := entry % 500, None))
            self.latest[chunk.lane] = None if chunk.drafts else result.token
        return result

    def _slide(self, chunk, table):
        """Writes a chunk's window pages, and asserts that its window has what the full ones do."""
        own, end = self.window_tables[chunk.lane], chunk.start + len(chunk.tokens)
        own.update(enumerate(chunk.window_pages, chunk.first_window_page))
        for at in range(chunk.start, end):
            self.window_cache[own[at // PAGE], at % PAGE] = self.cache[table[at // PAGE], at % PAGE]
        oldest = max(0, chunk.start - self.scheduler.limits.window.behind * PAGE)
        pool = self.scheduler._cache._windows
        for at in [*range(oldest, end, PAGE), end - 1]:
            page, row = divmod(at, PAGE)
            assert self.window_cache[own[page], row] == self.cache[table[page], row]
            assert pool._holders[own[page]]

    def hear(self, output):
        assert output.id not in self.ended
        self.scores[output.id] += [scored.logprob for scored in output.prompt_scores]
        self.answers[output.id] += [] if output.token is None else [output.token]

    def check(self, request_id):
        """Asserts that a request which has finished got what it would have got alone."""
        request = self.requests[request_id]
        scores, tokens = answer(request, self.wanted[request_id])
        assert self.answers[request_id] == tokens
        assert self.scores[request_id] == (scores if request.sampling.prompt_logprobs == 0 else [])

    def drain(self, depth=2):
        """Runs until nothing is left, and asserts that everything has been given back."""
        scheduler = self.scheduler
        for _ in range(20_000):
            self.turn(depth)
            if scheduler.idle:
                break
        seen = scheduler.counters()
        assert (seen.running, seen.waiting, seen.pages_held, seen.slots_leased) == (0, 0, 0, 0)
        assert not (scheduler.in_flight or scheduler.unfinished)

    def spoilt_pages_on_offer(self):
        pages = self.scheduler.pages._hash_of
        return [page for page in pages if self.cache[page, PAGE - 1][2] is None]
