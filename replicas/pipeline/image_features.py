"""Runs the vision tower for the images in a step, on stage 0."""

import bisect
import logging
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import Chunk, Failure, Image
from lorafleet.replicas.scheduling.sequence import Sequence
from lorafleet.replicas.scheduling.shared_prompt import SharedPrompt

log = logging.getLogger(__name__)


class ImageEncoder:
    """Encodes each image once, however many steps and choices read it.

    An image that the tower cannot take is passed to `fail`, with the one request that shows it.
    """

    def __init__(self, stage: Stage, fail: Callable[[Sequence, Failure], None]) -> None:
        self._stage, self._fail = stage, fail
        # The image that a request's last chunk ended inside.
        self._unfinished: WeakKeyDictionary[Sequence, tuple[Image, Tensor]] = WeakKeyDictionary()
        # By an image's first position, its rows in the last page, which every choice computes.
        self._tails: WeakKeyDictionary[SharedPrompt, dict[int, Tensor]] = WeakKeyDictionary()

    def features(self, planned: list[tuple[Sequence, Chunk]]) -> Tensor | None:
        """Returns a row for each token of a step that stands for an image."""
        if self._stage.tower is None:
            return None
        rows = []
        for sequence, chunk in planned:
            for image in sequence.request.images:
                first = bisect.bisect_left(image.positions, chunk.start)
                end = bisect.bisect_left(image.positions, chunk.start + len(chunk.tokens))
                if first < end:
                    rows.append(self._rows_or_zeros(sequence, image, chunk.slot, first, end))
        return torch.cat(rows) if rows else None

    def _rows_or_zeros(
        self, sequence: Sequence, image: Image, slot: int, first: int, end: int
    ) -> Tensor:
        """The step is planned already, so a failed request's rows run on zeros and are dropped."""
        if not sequence.failed:
            try:
                return self._rows(sequence, image, slot, first, end)
            except Exception as error:
                log.exception("An image of request %s cannot be encoded", sequence.request.id)
                self._fail(sequence, _failure(error))
        deployment = self._stage.deployment
        assert deployment.spec.vision is not None
        shape = end - first, 1 + deployment.spec.vision.deep_layers, deployment.spec.hidden
        return torch.zeros(shape, dtype=deployment.dtype, device=self._stage.device)

    def _rows(self, sequence: Sequence, image: Image, slot: int, first: int, end: int) -> Tensor:
        prompt, count = sequence.prompt, len(image.positions)
        tail = self._tails.get(prompt, {}).get(image.positions[0])
        if tail is not None and first >= (skipped := count - len(tail)):
            return tail[first - skipped : end - skipped]
        kept = self._unfinished.pop(sequence, None)
        assert self._stage.tower is not None
        encoded = kept[1] if kept and kept[0] is image else self._stage.tower.encode(image, slot)
        if len(encoded) != count:
            raise ValueError(f"the tower gave {len(encoded)} rows for {count} tokens")
        if prompt.shared and (at := bisect.bisect_left(image.positions, prompt.length)) < count:
            self._tails.setdefault(prompt, {})[image.positions[0]] = encoded[at:].clone()
        if end < count:
            self._unfinished[sequence] = image, encoded
        return encoded[first:end]


def _failure(error: Exception) -> Failure:
    # On a CPU, torch reports a failed allocation as a plain RuntimeError.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
        cause = "the vision tower ran out of memory. Send a smaller one"
    else:
        cause = f"the vision tower raised {type(error).__name__}"
    return Failure("image_failed", f"An image could not be encoded: {cause}.")
