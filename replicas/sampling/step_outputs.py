"""What the last stage does after its layers: from hidden states to tokens and log-probabilities."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lorafleet.replicas.lora.slot_pool import SlotPool
from lorafleet.replicas.messages import (
    Chunk,
    ChunkResult,
    Sample,
    Scored,
    Step,
    StepResult,
    Task,
    task_of,
)
from lorafleet.replicas.model.head import head_logits
from lorafleet.replicas.model.split_vocabulary import SplitHead
from lorafleet.replicas.sampling import drafts
from lorafleet.replicas.sampling.grammar_masks import GrammarLane, GrammarMasks
from lorafleet.replicas.sampling.pooler import pool_chunks
from lorafleet.replicas.sampling.sampler import Sampler
from lorafleet.replicas.sampling.support import pack_support
from lorafleet.replicas.transfers import Pending, SteadyUpload, download, upload

SCORED_AT_ONCE = 256  # rows of a prompt whose logits exist together

_Fill = Callable[[list[ChunkResult]], None]  # writes into the results, once the device is done


class StepOutputs:
    """Runs the head, scores, pools and samples, without making the host wait for the device."""

    def __init__(
        self,
        head: Tensor,
        scale: float,
        pool: SlotPool,
        sampler: Sampler,
        latest: Tensor,
        guides: GrammarMasks,
        soft_cap: float = 0.0,
        split_head: SplitHead | None = None,
    ) -> None:
        self._split_head = split_head
        self._soft_cap = soft_cap
        self._head, self._pool, self._sampler, self._latest = head, pool, sampler, latest
        self._device, self._scale, self._masks = head.device, scale, guides
        self._lanes = SteadyUpload(torch.long, head.device)

    def finish(self, step: Step, hidden: Tensor) -> Pending[StepResult]:
        """Launches that work for a step, and returns its result, to be read when it is ready."""
        whole, drafted = step, any(chunk.drafts for chunk in step.chunks)
        step = drafts.by_rows(step) if drafted else step
        ends = list(itertools.accumulate(len(chunk.tokens) for chunk in step.chunks))
        fills: list[_Fill] = []
        for i, chunk in enumerate(step.chunks):
            first = ends[i] - len(chunk.tokens) + chunk.score_from
            for at in range(0, len(chunk.targets), SCORED_AT_ONCE):
                targets = chunk.targets[at : at + SCORED_AT_ONCE]
                fills.append(self._score(i, chunk, hidden[first + at :][: len(targets)], targets))
        if ends[-1] > len(ends) or not all(chunk.sample for chunk in step.chunks):
            fills.append(_check_rows(hidden, ends))
            if any(chunk.pool for chunk in step.chunks):
                fills.append(pool_chunks(step.chunks, ends, hidden, self._pool))
        sampled: list[int] = []
        confined: list[int] = []
        for i, chunk in enumerate(step.chunks):
            if chunk.sample:
                (sampled if chunk.sample.sampling.grammar is None else confined).append(i)
        ready = self._await_masks(confined, step, whole, fills) if confined else {}
        if sampled := sorted([*sampled, *ready]) if ready else sampled:
            if len(sampled) < ends[-1]:
                hidden = hidden[upload([ends[i] - 1 for i in sampled], torch.long, self._device)]
            fills.append(self._sample(sampled, step, hidden[: len(sampled)], ready))

        def read() -> StepResult:
            results = [ChunkResult() for _ in step.chunks]
            for fill in fills:
                fill(results)
            verdicts = drafts.verify(whole, results) if drafted else results
            if ready:
                self._advance(ready, step, results)
            return StepResult(verdicts)

        return Pending(self._device, read)

    def _await_masks(
        self, indices: list[int], step: Step, whole: Step, fills: list[_Fill]
    ) -> dict[int, GrammarLane]:
        """Returns the chunks whose masks are ready, and fails those whose grammar has failed.

        `whole` is the step as it came, with each request's drafts in one chunk.
        """
        asking = [c for c in whole.chunks if c.sample and c.sample.sampling.grammar is not None]
        lanes = {c.lane: own for c, own in zip(asking, self._masks.gather(asking), strict=True)}
        failures = {place: failure for place, lane in lanes.items() if (failure := lane.failure)}
        known = {place: 0 if place in failures else lane.known for place, lane in lanes.items()}
        chunks = {i: step.chunks[i] for i in indices}

        def fill(results: list[ChunkResult]) -> None:
            for i, chunk in chunks.items():
                results[i].failure = failures.get(chunk.lane)

        fills.append(fill)
        for place in failures:
            self._masks.release(place)
        return {i: lanes[c.lane] for i, c in chunks.items() if _depth(c) < known[c.lane]}

    def _advance(
        self, ready: dict[int, GrammarLane], step: Step, results: list[ChunkResult]
    ) -> None:
        """Hands the sampled tokens to their matchers, and lets go of those that have ended."""
        going_on = []
        for i, lane in ready.items():
            sample, token = step.chunks[i].sample, results[i].token
            assert sample is not None and token is not None
            if sample.drafted:  # its token is in the first row's result, if it counts
                continue
            tokens = [token, *(later for later, _ in results[i].more)]
            limits = sample.sampling
            if tokens[-1] in limits.stop_ids or sample.index + len(tokens) >= limits.max_tokens:
                self._masks.release(step.chunks[i].lane)
            else:
                going_on.append((lane, tokens))
        self._masks.advance(going_on)

    def _logits(self, hidden: Tensor, slots: list[int]) -> tuple[Tensor, Tensor]:
        if self._split_head:
            return self._split_head.logits(hidden, slots)
        return head_logits(hidden, slots, self._head, self._scale, self._pool, self._soft_cap)

    def _score(self, index: int, chunk: Chunk, hidden: Tensor, targets: list[int]) -> _Fill:
        logits, finite = self._logits(hidden, [chunk.slot] * len(hidden))
        tokens = upload(targets, torch.long, self._device)
        logprobs = logits.log_softmax(1)
        scores, all_finite = _scores(logprobs, tokens, chunk.alternatives), download(finite.all())
        ranks = download(logits.gt_(logits.gather(1, tokens[:, None])).sum(1))

        def fill(results: list[ChunkResult]) -> None:
            for scored, above in zip(scores(), ranks.tolist(), strict=True):
                scored.rank = int(above) + 1
                results[index].prompt_scores.append(scored)
            results[index].finite &= bool(all_finite)

        return fill

    def _sample(
        self, indices: list[int], step: Step, hidden: Tensor, confined: dict[int, GrammarLane]
    ) -> _Fill:
        chunks = [step.chunks[i] for i in indices]
        samples = [chunk.sample for chunk in chunks if chunk.sample]
        lanes = [chunk.lane for chunk in chunks]
        logits, finite = self._logits(hidden, [chunk.slot for chunk in chunks])
        wanted = [s.sampling.logprobs for s in samples if s.sampling.logprobs is not None]
        logprobs = logits.log_softmax(1) if wanted else None
        probed = download(logits[0].clone()) if task_of(samples[0]) is Task.PROBE else None
        if confined:
            rows = {row: confined[i] for row, i in enumerate(indices) if i in confined}
            masks = {row: lane.mask_after(_depth(chunks[row])) for row, lane in rows.items()}
            self._sampler.confine(logits, masks)
            for row, lane in rows.items():
                samples[row], lane.first = lane.first or samples[row], None
        tokens = self._sampler.choose(logits, finite, samples, lanes)
        self._latest[self._lanes(lanes)] = tokens.int()
        scores = None
        if logprobs is not None:
            scores = self._drawn_scores(logprobs, logits, tokens, samples, max(wanted))
        chosen, are_finite = download(tokens), download(finite)

        def fill(results: list[ChunkResult]) -> None:
            own = [results[i] for i in indices]
            for result, token, ok in zip(own, chosen.tolist(), are_finite.tolist(), strict=True):
                result.token, result.finite = token, result.finite and ok
            for result, sample, scored in zip(
                own, samples, scores() if scores else (), strict=False
            ):
                if (count := sample.sampling.logprobs) is not None:
                    result.scored = scored
                    del scored.top[count:]
            if probed is not None:
                own[0].logits = probed.numpy().tobytes()

        return fill

    def _drawn_scores(
        self, logprobs: Tensor, logits: Tensor, tokens: Tensor, samples: list[Sample], most: int
    ) -> Callable[[], list[Scored]]:
        """`logprobs` are the raw ones, and `logits` are as the sampler has left them."""
        if processed := [i for i, sample in enumerate(samples) if sample.sampling.processed]:
            rows = upload(processed, torch.long, self._device)
            logprobs[rows] = logits[rows].log_softmax(1)
        scores = _scores(logprobs, tokens, most)
        if not (masked := [i for i, sample in enumerate(samples) if sample.sampling.support]):
            return scores
        bits = download(self._sampler.supports(logits[upload(masked, torch.long, self._device)]))

        def with_supports() -> list[Scored]:
            found = scores()
            for row, own in zip(masked, bits.numpy(), strict=True):
                found[row].support = pack_support(own)
            return found

        return with_supports


def _depth(chunk: Chunk) -> int:
    """Returns how many drafts come before a row of `drafts.by_rows`."""
    return len(chunk.sample.drafted) if chunk.sample else 0


def _check_rows(hidden: Tensor, ends: list[int]) -> _Fill:
    """Tells which chunks are finite in every row, so that a prompt's pages can be shared early."""
    sums = download(hidden.sum(1, dtype=torch.float32))

    def fill(results: list[ChunkResult]) -> None:
        finite = np.logical_and.reduceat(np.isfinite(sums.numpy()), [0, *ends[:-1]])
        for result, ok in zip(results, finite.tolist(), strict=True):
            result.hidden_finite = ok

    return fill


def _scores(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Callable[[], list[Scored]]:
    own = download(logprobs.gather(1, tokens[:, None])[:, 0])
    if not alternatives:
        return lambda: [Scored(logprob, []) for logprob in own.tolist()]
    values, ids = map(download, logprobs.topk(min(alternatives, logprobs.shape[1])))
    return lambda: [
        Scored(logprob, list(zip(top_ids, top_values, strict=True)))
        for logprob, top_ids, top_values in zip(
            own.tolist(), ids.tolist(), values.tolist(), strict=True
        )
    ]
