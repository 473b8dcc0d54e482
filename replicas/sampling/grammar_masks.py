"""The last stage's grammars. Masks are made beside the steps, on threads that one tenant owns.

A step does not wait for a slow mask: that row gets no token, and the scheduler runs it again.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from llguidance import LLMatcher, LLTokenizer

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import AddedToken, base_tokenizer
from lorafleet.replicas.messages import Chunk, Failure, Sample
from lorafleet.replicas.sampling.grammar_matcher import (
    LIMITS,
    GrammarError,
    GrammarMatcher,
    GrammarSpec,
    Mask,
    allows,
)

log = logging.getLogger(__name__)

PATIENCE = 0.002  # seconds that a step waits for masks; on a GPU its layers are still running
GIVE_UP_SECONDS = 30.0  # for one mask, with its wait behind the tenant's others
_THREADS = 2  # for each tenant
_ROWS_A_JOB = 16
# llguidance recurses over a grammar, and an overflow would end the stage. This is far more than
# the router's sandbox had for the same grammar, and only what is in use takes memory.
_STACK_BYTES = 256 << 20
_starting = threading.Lock()  # the size of new stacks is the whole process's


def _run(threads: ThreadPoolExecutor, job: Callable[[], None]) -> Future[None]:
    """Submits a job so that any thread which it starts has a large stack."""
    with _starting:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return threads.submit(job)
        finally:
            threading.stack_size(usual)


@dataclass
class GrammarLane:
    """A lane whose request has a grammar: its matcher, and the mask for its next token."""

    threads: ThreadPoolExecutor
    first: Sample | None  # kept until it is sampled, since its history starts the penalties
    mask: Future[Mask] = field(default_factory=Future)
    asked: float = field(default_factory=time.monotonic)
    late: bool = False
    guide: GrammarMatcher | None = None
    ahead: list[Mask] = field(default_factory=list)  # after each of a step's drafts, as they come
    turn: threading.Lock = field(default_factory=threading.Lock)  # for using `guide`

    @property
    def known(self) -> int:
        """For how many of a step's rows it has a mask."""
        return 1 + len(self.ahead) if self.mask.done() else 0

    def mask_after(self, drafts: int) -> Mask:
        return self.ahead[drafts - 1] if drafts else self.mask.result()

    @property
    def failure(self) -> Failure | None:
        cause: object = None
        if self.mask.done():
            cause = self.mask.exception()
        elif time.monotonic() - self.asked > GIVE_UP_SECONDS:
            cause = f"it gave no answer for {GIVE_UP_SECONDS:.0f} s"
        if cause is None:
            return None
        return Failure("grammar_failed", f"The grammar cannot be followed: {cause}.")


_Rows = list[tuple[GrammarLane, list[int]]]


class GrammarMasks:
    """Keeps a matcher for each lane with a grammar, and has its next mask computed in time."""

    def __init__(self, deployment: Deployment) -> None:
        self._lanes: dict[int, GrammarLane] = {}
        self._threads: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()
        self._compiled = lru_cache(32)(self._compile)
        self._table: LLTokenizer | str
        try:
            self._table = _token_table(deployment)
        except (SetupError, ValueError) as error:
            self._table = f"this model's tokenizer is not supported ({error})"
            log.warning("Requests with a grammar will be refused: %s.", self._table)

    def gather(self, chunks: Sequence[Chunk]) -> list[GrammarLane]:
        """Returns the lanes of chunks that sample under a grammar, after a short wait for masks.

        A mask that has been late once is not waited for again.
        """
        for chunk in chunks:
            if chunk.sample and chunk.sample.history:
                self._lanes[chunk.lane] = self._start(chunk.sample, chunk.sample.history[1])
        lanes = [self._lanes[chunk.lane] for chunk in chunks]
        awaited = [lane for lane in lanes if not (lane.late or lane.mask.done())]
        futures: list[Future[Any]] = [lane.mask for lane in awaited]
        for chunk, lane in zip(chunks, lanes, strict=True):
            lane.ahead = []
            if chunk.drafts and (lane.mask.done() or not lane.late):
                job = partial(self._look_ahead, lane, lane.mask, chunk.tokens[1:], lane.ahead)
                futures.append(_run(lane.threads, job))
        if futures:
            wait(futures, PATIENCE)
        for lane in awaited:
            lane.late = True
        return lanes

    def advance(self, chosen: Iterable[tuple[GrammarLane, int | list[int]]]) -> None:
        """Starts on each lane's next mask. Call it, from any thread, once its tokens are known."""
        jobs: defaultdict[ThreadPoolExecutor, _Rows] = defaultdict(list)
        for lane, tokens in chosen:
            lane.mask, lane.asked, lane.late = Future(), time.monotonic(), False
            jobs[lane.threads].append((lane, tokens if isinstance(tokens, list) else [tokens]))
        for threads, rows in jobs.items():
            for at in range(0, len(rows), _ROWS_A_JOB):
                _run(threads, partial(self._follow, rows[at : at + _ROWS_A_JOB]))

    def release(self, lane: int) -> None:
        self._lanes.pop(lane, None)

    def _start(self, sample: Sample, output: list[int]) -> GrammarLane:
        spec = msgspec.json.decode(sample.sampling.grammar or "", type=GrammarSpec)
        fresh = ThreadPoolExecutor(_THREADS, "grammar")  # its threads end with its last lane
        lane = GrammarLane(self._threads.setdefault(spec.tenant, fresh), sample)

        def begin() -> None:
            try:
                if isinstance(table := self._table, str):
                    raise GrammarError(table)
                matcher = self._compiled(table, spec.tenant, spec.grammar).deep_copy()
                lane.guide = GrammarMatcher(matcher, table, spec.added, sample.sampling.stop_ids)
                lane.mask.set_result(lane.guide.advance(output))
            except BaseException as error:  # noqa: BLE001 (a Rust panic too fails the request)
                lane.mask.set_exception(error)

        _run(lane.threads, begin)
        return lane

    @staticmethod
    def _compile(table: LLTokenizer, tenant: str, grammar: str) -> LLMatcher:
        """Compiles a grammar. It is cached by tenant, so that timing reveals nothing of others."""
        return LLMatcher(table, grammar, log_level=0, limits=LIMITS)

    @staticmethod
    def _follow(rows: _Rows) -> None:
        for lane, tokens in rows:
            try:
                assert lane.guide is not None
                with lane.turn:
                    lane.mask.set_result(lane.guide.advance(tokens))
            except BaseException as error:  # noqa: BLE001 (a Rust panic too fails the request)
                lane.mask.set_exception(error)

    @staticmethod
    def _look_ahead(
        lane: GrammarLane, first: Future[Mask], drafts: list[int], masks: list[Mask]
    ) -> None:
        """Follows the drafts on a copy of the matcher, for as long as a step could use the masks.

        An error here only leaves drafts unverified. If the answer goes there, `_follow` meets it.
        """
        mask = first.result()
        with lane.turn:
            if lane.mask is not first or not lane.guide or not allows(mask, drafts[0]):
                return
            guide = lane.guide.copy()
        for draft in drafts:
            if lane.mask is not first or not allows(mask, draft):
                return
            masks.append(mask := guide.advance([draft]))


def _token_table(deployment: Deployment) -> LLTokenizer:
    """Builds llguidance's table of the base's tokens.

    Its end token is one past all others, since each request has stop tokens of its own.
    """
    tokenizer = base_tokenizer(deployment).tokenizer
    if tokenizer.decoder is None:
        raise ValueError("it does not say how tokens are spelled")
    size = tokenizer.get_vocab_size()
    end = max(deployment.spec.vocab + deployment.extra_vocab, size)
    document = msgspec.json.decode(tokenizer.to_str(), type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(document["added_tokens"])
    added += [AddedToken(i, f"<|no token {i}|>", special=True) for i in range(size, end + 1)]
    padded = msgspec.json.encode({**document, "added_tokens": added})
    return LLTokenizer(padded.decode(), eos_token=end)
