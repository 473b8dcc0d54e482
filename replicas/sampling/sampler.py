"""Chooses each row's next token.

A draw's random number depends only on the seed and the token's index, whatever else is in the
batch. The logits do not: rounding differs with the batch and the prefix cache, so a seeded answer
can change where a draw falls close to the border between two tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.ops import ops_for
from lorafleet.replicas.messages import COLDEST, Sample, Sampling
from lorafleet.replicas.sampling.grammar_matcher import Mask
from lorafleet.replicas.sampling.support import WORD_BITS
from lorafleet.replicas.transfers import SteadyUpload, upload

_NO_TOP_K = 1 << 30


class _Settings:
    """The options by which a step's rows are drawn, each as a column on the device."""

    def __init__(self, options: list[Sampling], device: torch.device) -> None:
        self.options = options
        self.cuts = any(o.top_k or o.top_p < 1 for o in options)
        self.shown = any(o.processed or o.support for o in options)
        rows = [(o.temperature, o.top_k or _NO_TOP_K, o.top_p, o.min_p) for o in options]
        columns = upload([*zip(*rows, strict=True)], torch.float32, device)
        self.temperature, self.top_k, self.top_p, self.min_p = columns[:, :, None]


class Sampler:
    """Applies biases, penalties and grammar masks to logits on the device, and draws tokens."""

    def __init__(self, lanes: int, vocab: int, device: torch.device) -> None:
        self._device, self._ops = device, ops_for(device)
        self._settings: _Settings | None = None
        self._places = SteadyUpload(torch.long, device)
        self._penalties = SteadyUpload(torch.float32, device)
        one = torch.ones((1, 1), device=device)
        for kernel in (self._ops.cutoff, self._ops.draw):  # compiled before any request waits
            kernel(one.repeat(1, 2), one, one)
        self._ops.weigh(one.repeat(1, 2), one)
        # For lanes with penalties: twice the times a token was generated, plus 1 if in the prompt.
        self._seen = torch.empty((lanes, vocab), dtype=torch.int32, device=device)
        first = upload([(0, 0)], torch.long, device)
        self._ops.penalise(one.clone(), self._seen, first, one.repeat(1, 3))
        self._bits = upload([1 << i for i in range(8)], torch.uint8, device)
        self.confine(one.repeat(1, 2), {0: np.ones(1, np.uint8)})  # loads its kernels

    def confine(self, logits: Tensor, masks: dict[int, Mask]) -> None:
        """Rules out, in each of these rows, the tokens that its mask does not have."""
        rows, packed = self._longs([*masks]), torch.from_numpy(np.stack([*masks.values()]))
        if self._device.type == "cuda":
            packed = packed.pin_memory().to(self._device, non_blocking=True)
        barred = (packed[:, :, None] & self._bits).flatten(1)[:, : logits.shape[1]] == 0
        logits[rows] = logits[rows].masked_fill_(barred, -torch.inf)

    def choose(
        self, logits: Tensor, finite: Tensor, samples: Sequence[Sample], lanes: Sequence[int]
    ) -> Tensor:
        """Returns a token for each row, and changes `logits` on the way.

        A row that is not finite gets token 0, so that indices stay in range. One that asks for
        processed log-probabilities or its support is left with the logits that it was drawn from.
        """
        self._bias(logits, samples)
        penalised = [i for i, sample in enumerate(samples) if sample.sampling.penalised]
        if penalised:
            own = [samples[i] for i in penalised]
            for i in penalised:
                self._recall(lanes[i], samples[i])
            places = self._penalise(logits, [(i, lanes[i]) for i in penalised], own)
            rows, own_lanes, drafted = places[:, 0], places[:, 1], places.shape[1] > 2
        warm = [i for i, s in enumerate(samples) if s.sampling.temperature >= COLDEST]
        if len(warm) == len(samples):
            tokens = self._draw(logits, slice(None), samples)
        else:
            tokens = logits.argmax(1)
            if warm:
                drawn = self._longs(warm)
                tokens[drawn] = self._draw(logits, drawn, [samples[i] for i in warm])
        tokens *= finite
        if penalised and drafted:
            counted = 2 * self._follow_right_drafts(tokens[rows], own).int()
            self._seen.index_put_((own_lanes, tokens[rows]), counted, accumulate=True)
        elif penalised:
            self._seen[own_lanes, tokens[rows]] += 2
        return tokens

    def _follow_right_drafts(self, tokens: Tensor, samples: Sequence[Sample]) -> Tensor:
        """Says of each row whether all drafts before it were drawn. A lane's rows are in order."""
        firsts = self._longs([row - len(s.drafted) for row, s in enumerate(samples)])
        lasts = self._longs([s.drafted[-1] if s.drafted else 0 for s in samples])
        wrong = (tokens.roll(1) != lasts).cumsum(0)
        return wrong == wrong[firsts]

    def supports(self, logits: Tensor) -> Tensor:
        """Returns a bit set for each row, of the tokens that are not ruled out."""
        kept = functional.pad(logits > -torch.inf, (0, -logits.shape[1] % WORD_BITS))
        return (kept.view(len(kept), -1, 8) * self._bits).sum(2, dtype=torch.uint8)

    def _bias(self, logits: Tensor, samples: Sequence[Sample]) -> None:
        changes: dict[tuple[int, int], float] = {}
        limited: dict[tuple[int, ...], list[int]] = {}  # rows, by the tokens that they may have
        for row, sample in enumerate(samples):
            for token, bias in sample.sampling.logit_bias.items():
                changes[row, token] = bias
            if sample.index < sample.sampling.min_tokens:
                changes |= {(row, token): -torch.inf for token in sample.sampling.stop_ids}
            if sample.barred:
                changes |= {(row, token): -torch.inf for token in sample.barred}
            if sample.sampling.allowed:
                limited.setdefault(sample.sampling.allowed, []).append(row)
        for allowed, alike in limited.items():
            rows, tokens = self._longs(alike), self._longs(allowed)
            kept = logits[rows[:, None], tokens]
            logits.index_fill_(0, rows, -torch.inf)  # assigning a number would wait for the device
            logits[rows[:, None], tokens] = kept
        if changes:
            rows, tokens = upload([*changes], torch.long, self._device).unbind(1)
            logits[rows, tokens] += upload([*changes.values()], torch.float32, self._device)

    def _recall(self, lane: int, sample: Sample) -> None:
        """Rebuilds a lane's counts of seen tokens, when a request starts or resumes in it."""
        if sample.history:
            prompt, output = map(self._longs, sample.history)
            seen = self._seen[lane].zero_().index_fill_(0, prompt, 1)
            seen.index_add_(0, output, torch.full_like(output, 2, dtype=torch.int32))

    def _penalise(
        self, logits: Tensor, rows: Sequence[tuple[int, int]], samples: Sequence[Sample]
    ) -> Tensor:
        """Penalises rows, each given with its lane. Returns those pairs, with their drafts."""
        most = max(len(sample.drafted) for sample in samples)
        padded = [
            (*pair, *sample.drafted, *[-1] * (most - len(sample.drafted)))
            for pair, sample in zip(rows, samples, strict=True)
        ]
        options = (sample.sampling for sample in samples)
        values = [(o.repetition_penalty, o.frequency_penalty, o.presence_penalty) for o in options]
        places = self._places(padded)
        self._ops.penalise(logits, self._seen, places, self._penalties(values))
        return places

    def _draw(self, logits: Tensor, rows: Tensor | slice, samples: Sequence[Sample]) -> Tensor:
        options, known = [sample.sampling for sample in samples], self._settings
        if known is None or known.options != options:  # most steps have the last one's requests
            known = self._settings = _Settings(options, self._device)
        weights, bar = self._ops.weigh(own := logits[rows], known.temperature), known.min_p
        if known.cuts:
            bar = bar.maximum(self._ops.cutoff(weights, known.top_k, known.top_p))
        if known.shown:
            own.sub_(own.amax(1, keepdim=True)).div_(known.temperature)
            logits[rows] = own.masked_fill_(weights < bar, -torch.inf)
        uniform = upload([*map(_uniform, samples)], torch.float32, self._device)
        return self._ops.draw(weights, bar, uniform[:, None])

    def _longs(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.long, self._device)


def _uniform(sample: Sample) -> float:
    """Returns the random number in [0, 1) for a draw, which depends only on its seed and index."""
    draw = xxhash.xxh3_64_intdigest(b"%d:%d" % (sample.sampling.seed, sample.index))
    return (draw >> 40) / (1 << 24)
