"""The last stage's part of a step: from hidden states to tokens and log-probabilities."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from lorafleet.replicas.head import head_logits
from lorafleet.replicas.messages import Chunk, ChunkResult, Scored, Step, StepResult
from lorafleet.replicas.pool import SlotPool
from lorafleet.replicas.sampler import Sampler
from lorafleet.replicas.transfers import Pending, download, upload

SCORED_AT_ONCE = 256  # rows of a prompt whose logits exist together

_Fill = Callable[[list[ChunkResult]], None]  # writes into the results, once the device is done


class Finisher:
    def __init__(
        self, head: Tensor, scale: float, pool: SlotPool, sampler: Sampler, latest: Tensor
    ) -> None:
        self._head, self._pool, self._sampler, self._latest = head, pool, sampler, latest
        self._device, self._scale = head.device, scale

    def finish(self, step: Step, hidden: Tensor) -> Pending[StepResult]:
        ends = list(itertools.accumulate(len(chunk.tokens) for chunk in step.chunks))
        fills = []
        for i, chunk in enumerate(step.chunks):
            first = ends[i] - len(chunk.tokens) + chunk.score_from
            for at in range(0, len(chunk.targets), SCORED_AT_ONCE):
                targets = chunk.targets[at : at + SCORED_AT_ONCE]
                fills.append(self._score(i, chunk, hidden[first + at :][: len(targets)], targets))
        if sampled := [i for i, chunk in enumerate(step.chunks) if chunk.sample]:
            if len(sampled) < ends[-1]:
                hidden = hidden[upload([ends[i] - 1 for i in sampled], torch.long, self._device)]
            fills.append(self._sample(sampled, step, hidden[: len(sampled)]))

        def read() -> StepResult:
            results = [ChunkResult() for _ in step.chunks]
            for fill in fills:
                fill(results)
            return StepResult(results)

        return Pending(self._device, read)

    def _score(self, index: int, chunk: Chunk, hidden: Tensor, targets: list[int]) -> _Fill:
        logits, finite = head_logits(
            hidden, [chunk.slot] * len(hidden), self._head, self._scale, self._pool
        )
        tokens = upload(targets, torch.long, self._device)
        scores, all_finite = (
            _scores(logits.log_softmax(1), tokens, chunk.alternatives),
            download(finite.all()),
        )

        def fill(results: list[ChunkResult]) -> None:
            results[index].prompt_scores += scores()
            results[index].finite &= bool(all_finite)

        return fill

    def _sample(self, indices: list[int], step: Step, hidden: Tensor) -> _Fill:
        chunks = [step.chunks[i] for i in indices]
        samples = [chunk.sample for chunk in chunks if chunk.sample]
        lanes = [chunk.lane for chunk in chunks]
        logits, finite = head_logits(
            hidden, [c.slot for c in chunks], self._head, self._scale, self._pool
        )
        wanted = [s.sampling.logprobs for s in samples if s.sampling.logprobs is not None]
        raw = logits.log_softmax(1) if wanted else None
        probed = download(logits[0].clone()) if samples[0].sampling.probe else None
        tokens = self._sampler.choose(logits, finite, samples, lanes)
        self._latest[upload(lanes, torch.long, self._device)] = tokens.int()
        scores = None if raw is None else _scores(raw, tokens, max(wanted))
        chosen, are_finite = download(tokens), download(finite)

        def fill(results: list[ChunkResult]) -> None:
            own = [results[i] for i in indices]
            for result, token, ok in zip(own, chosen.tolist(), are_finite.tolist(), strict=True):
                result.token, result.finite = token, result.finite and ok
            for result, sample, scored in zip(
                own, samples, scores() if scores else (), strict=False
            ):
                if (count := sample.sampling.logprobs) is not None:
                    result.scored = Scored(scored.logprob, scored.top[:count])
            if probed is not None:
                own[0].logits = probed.numpy().tobytes()

        return fill


def _scores(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Callable[[], list[Scored]]:
    own = download(logprobs.gather(1, tokens[:, None])[:, 0])
    values, ids = map(download, logprobs.topk(min(alternatives, logprobs.shape[1])))
    return lambda: [
        Scored(logprob, list(zip(top_ids, top_values, strict=True)))
        for logprob, top_ids, top_values in zip(
            own.tolist(), ids.tolist(), values.tolist(), strict=True
        )
    ]
