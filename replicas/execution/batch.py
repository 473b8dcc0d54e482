"""Turns a step into the kernels' rows and work lists, in one buffer that takes one copy."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorafleet.kernels.layout import FEW_ADAPTERS, Rows, Tiles
from lorafleet.replicas.execution.key_work import divide_keys
from lorafleet.replicas.messages import Step

_MOST_SPARE_ITEMS = 8  # enough to read one long context at most of a card's bandwidth


@dataclass(frozen=True)
class BatchShape:
    """The length of each list in a batch. Steps are padded to the shape of a CUDA graph."""

    tokens: int
    lora: int
    decode: int
    prefill: int
    lora_height: int

    @property
    def keys(self) -> int:
        """The length of `Rows.key_work`, which has some items to spare for long contexts."""
        return self.decode + min(self.decode // 4, _MOST_SPARE_ITEMS)

    def _work_lists(self) -> list[tuple[int, int]]:
        """Returns the items and the width of each work list, in the buffer's order."""
        return [(self.lora, 3), (self.decode, 2), *[(self.prefill, 2)] * 2, (self.keys, 4)]

    def borders(self) -> list[int]:
        """Returns where each list starts in the buffer, and where the last ends.

        Each starts on 16 bytes, because Triton compiles a kernel again for another alignment.
        """
        sizes = [self.tokens] * 4 + [items * width for items, width in self._work_lists()]
        return [0, *itertools.accumulate(size + -size % 4 for size in sizes)]

    def rows(self, buffer: Tensor, pages: Tensor, window_pages: Tensor | None = None) -> Rows:
        """Returns views of the lists in a buffer that `Batch.pack` has filled."""
        starts = self.borders()
        tokens, positions, lanes, slots = (buffer[at : at + self.tokens] for at in starts[:4])
        lora, decode, prefill, whole, keys = (
            buffer[at : at + items * width].view(items, width)
            for at, (items, width) in zip(starts[4:], self._work_lists(), strict=False)
        )
        work = lora, self.lora_height, decode, prefill, pages, whole, window_pages
        return Rows(tokens, positions, lanes, slots, *work, key_work=keys)


class Batch:
    """A step on the host, as a list for each property of a token and each kind of work item."""

    def __init__(self, step: Step, tiles: Tiles) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        lanes: list[int] = []
        slots: list[int] = []
        lora: list[int] = []
        decode: list[int] = []
        prefill: list[int] = []
        queries: list[tuple[int, int, int]] = []  # keys, first row, count: a token with its drafts
        whole: list[int] = []  # never more items than `prefill` has
        total, used = sum(len(c.tokens) for c in step.chunks), {c.slot for c in step.chunks}
        few = len(used) <= FEW_ADAPTERS and all(len(c.tokens) == 1 + c.drafts for c in step.chunks)
        height = tiles.lora(total, few)
        for slot, chunks in itertools.groupby(step.chunks, lambda chunk: chunk.slot):
            run = len(tokens)
            for chunk in chunks:
                first, count = len(tokens), len(chunk.tokens)
                tokens += chunk.tokens
                positions += range(chunk.start, chunk.start + count)
                lanes += [chunk.lane] * count
                if count == 1:
                    decode += (first, 1)
                    queries.append((chunk.start + 1, first, 1))
                elif chunk.drafts:
                    for at in range(first, first + count):
                        decode += (at, 1)
                    for at in range(0, count, tiles.decode):
                        end = min(at + tiles.decode, count)
                        queries.append((chunk.start + end, first + at, end - at))
                else:  # the longest rows of attention first, so that the short ones fill gaps
                    whole += (first, count)
                    for at in reversed(range(first, first + count, tiles.prefill)):
                        prefill += (at, min(tiles.prefill, first + count - at))
            slots += [slot] * (len(tokens) - run)
            for at in range(run, len(tokens), height):
                lora += (at, min(height, len(tokens) - at), slot)
        self._lists = tokens, positions, lanes, slots, lora, decode, prefill, whole
        self._queries, self._filling = queries, tiles.filling
        self.shape = BatchShape(total, len(lora) // 3, len(decode) // 2, len(prefill) // 2, height)

    def pack(self, shape: BatchShape, spare_lane: int) -> NDArray[np.int32]:
        """Lays the lists out in one array. Padding is position 0 of the spare lane, on the base."""
        starts = shape.borders()
        buffer = np.zeros(starts[-1], np.int32)
        buffer[starts[2] : starts[3]] = spare_lane
        lists = [*self._lists]
        if self._queries:
            # In a small batch the kernel splits every item further, and so fills the card itself.
            lists.append(divide_keys(self._queries, shape.keys, min(self._filling, shape.decode)))
        for start, values in zip(starts, lists, strict=False):
            buffer[start : start + len(values)] = values
        return buffer
