"""Does what a recurrent model needs before and after a step, outside the CUDA graphs."""

import itertools

import torch
from msgspec.structs import replace
from torch import Tensor

from lorafleet.replicas.messages import Step
from lorafleet.replicas.model.decoder import Decoder
from lorafleet.replicas.transfers import upload


class Recurrence:
    """Restores and saves snapshots, and keeps a repeated token from going through a state twice.

    A token is repeated when its grammar was not ready to sample. Its row then runs as padding,
    and gets the output that was kept from the first time.
    """

    def __init__(self, decoder: Decoder, lanes: int) -> None:
        self._decoder, self._spare_lane = decoder, lanes
        self._kept: Tensor | None = None
        if decoder.weights.head is not None:
            self._kept = decoder.weights.head.new_empty((lanes, decoder.spec.hidden))

    def before(self, step: Step) -> Step:
        """Returns the step as the decoder is to compute it."""
        chunks = list(step.chunks)
        for i, chunk in enumerate(chunks):
            if chunk.restore:
                self._decoder.states.restore(chunk.lane, chunk.restore)
            if chunk.repeat:
                chunks[i] = replace(chunk, lane=self._spare_lane, start=0, tokens=[0])
        return Step(chunks)

    def after(self, step: Step, hidden: Tensor) -> None:
        first, repeated = [], []
        ends = itertools.accumulate(len(chunk.tokens) for chunk in step.chunks)
        for chunk, end in zip(step.chunks, ends, strict=True):
            if chunk.save:
                self._decoder.states.save(chunk.lane, chunk.save)
            if chunk.repeat:
                repeated.append((chunk.lane, end - 1))
            elif chunk.sample and chunk.sample.sampling.grammar is not None:
                first.append((chunk.lane, end - 1))
        if self._kept is not None and first:
            lanes, rows = upload(first, torch.long, hidden.device).unbind(1)
            self._kept[lanes] = hidden[rows]
        if self._kept is not None and repeated:
            lanes, rows = upload(repeated, torch.long, hidden.device).unbind(1)
            hidden[rows] = self._kept[lanes]
