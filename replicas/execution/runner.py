"""Runs the decoder on a step: by replaying a CUDA graph of the next size up, or directly."""

import bisect
import functools
import itertools
import math
import operator
import time
from collections.abc import Iterable

import torch
from torch import Tensor

from lorafleet.kernels.layout import FEW_ADAPTERS, PAGE
from lorafleet.replicas.execution.batch import Batch, BatchShape
from lorafleet.replicas.execution.recurrence import Recurrence
from lorafleet.replicas.lora.slot_pool import Mode, SlotPool
from lorafleet.replicas.messages import Step, text_coordinates
from lorafleet.replicas.model.decoder import Decoder, ImageFeatures
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.transfers import upload

_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384)
# From 256 tokens on, padding costs as much as real tokens do.
_PREFILL_SIZES = (
    16, 32, 64, 128, 192, 256, 288, 320, 384, 448, 512, 576, 640, 768, 896, 1024, 1280, 1536,
)  # fmt: skip
_EVERY_SITE = -1
_USUAL_ADAPTERS = 33  # in one step, with the base

_Runs = list[tuple[int, int, list[int]]]  # of pages, each after its lane and its first place


class Runner:
    """Owns the buffers that the decoder reads, and the CUDA graphs that were recorded on them.

    `latest` has each lane's last sampled token, so a step can start before that reaches the host.
    """

    def __init__(
        self, decoder: Decoder, pool: SlotPool, options: EngineOptions, positions: int
    ) -> None:
        self._decoder, self._pool, self._options = decoder, pool, options
        spec, device = decoder.spec, decoder.device
        self._tiles = decoder.tiles
        lanes, tokens = options.max_num_seqs, options.step_tokens(device.type == "cuda")
        sizes = {
            True: _up_to(_PREFILL_SIZES, tokens),
            False: _up_to(_DECODE_SIZES, min(options.decoding_rows, tokens)),
        }
        if options.large_step and options.large_step > tokens:
            tokens = options.large_step  # which the buffers must then hold
            sizes[True].append(tokens)
        self._buckets = {
            prefill: [shape for size in own for shape in self._shapes(size, prefill)]
            for prefill, own in sizes.items()
        }
        self.latest = torch.zeros(lanes + 1, dtype=torch.int32, device=device)
        self._pages = self.latest.new_zeros((lanes + 1, math.ceil(positions / PAGE)))
        self._window_pages: Tensor | None = None
        self._buffer = self.latest.new_zeros(BatchShape(*[tokens] * 5).borders()[-1])
        self._hidden = torch.zeros((tokens, spec.stream), dtype=decoder.dtype, device=device)
        self._width = spec.stream if decoder.weights.head is None else spec.hidden  # of the output
        self._images = None
        if spec.vision:
            features = self._hidden.new_zeros((tokens, 1 + spec.vision.deep_layers, spec.hidden))
            self._images = ImageFeatures(self.latest.new_zeros((tokens, 4)), features)
        self._graphs: dict[tuple[BatchShape, Mode], torch.cuda.CUDAGraph] = {}
        self._attention = pool.bits(lambda site: site.in_attention)
        self._recurrence = Recurrence(decoder, lanes) if spec.recurrent else None
        self.replays = 0

    def allocate_cache(self, pages: int, window_pages: int | None = None) -> None:
        """With `window_pages`, sliding layers get so many pages, and a page table of their own."""
        self._window_pages = torch.zeros_like(self._pages) if window_pages else None
        self._decoder.allocate_cache(pages, window_pages)

    def warm_up(self) -> None:
        """Compiles the kernels by running every batch shape and mode on padding alone."""
        for shape, mode in self._variants():
            self._rehearse(shape, mode)
        # Without graphs, routed and shared experts may each have a delta or not, in one kernel.
        if self._options.slots and (routed := self._pool.bits(lambda site: site.experts)):
            for touched in (routed, ~routed):
                self._forward(shape, Mode.LORA, touched)

    def rehearse_largest(self) -> None:
        """Runs the largest steps with and without prompts, in the widest mode, on padding alone."""
        for shapes in self._buckets.values():
            self._rehearse(shapes[-1], self._pool.modes[-1])

    def capture(self, only: Iterable[Step] = ()) -> None:
        """Records a graph for each shape and mode, or `only` for these steps.

        cuBLAS and NCCL must first see each size outside a graph. Triton compiles as it is recorded.
        """
        stream, memory = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        wanted = {(self._bucket(Batch(s, self._tiles).shape), self._mode(s)): None for s in only}
        rehearsed: set[int] = set()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape, mode in wanted or self._variants():
                if shape.tokens not in rehearsed:
                    rehearsed.add(shape.tokens)
                    self._rehearse(shape, mode)
                self._graphs[shape, mode] = graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                self._forward(shape, mode)
                graph.capture_end()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def time_smallest(self) -> float:
        """Returns the seconds that one replay of the smallest graph takes."""
        shape = self._buckets[False][0]
        self._send(Batch(Step([]), self._tiles), shape)
        began = time.perf_counter()
        self._graphs[shape, Mode.BASE].replay()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    def run(self, step: Step, received: Tensor | None, features: Tensor | None) -> Tensor:
        """Returns the decoder's output for a step, in a buffer that the next step overwrites."""
        batch = Batch(self._recurrence.before(step) if self._recurrence else step, self._tiles)
        shape, count, mode = batch.shape, batch.shape.tokens, self._mode(step)
        if self._graphs:
            shape = self._bucket(shape)
        self._send(batch, shape)
        due, early = _new_pages(step)
        _map(self._pages, due)
        if self._window_pages is not None:
            new = [(c.lane, c.first_window_page, c.window_pages) for c in step.chunks]
            _map(self._window_pages, new)
        if self._images:
            self._send_images(self._images, step, features)
        if received is not None:
            self._hidden[:count].copy_(received, non_blocking=True)
        if self._graphs:
            self._graphs[shape, mode].replay()
            self.replays += 1
        else:
            touched = (self._pool.contents[chunk.slot].touched for chunk in step.chunks)
            self._forward(shape, mode, functools.reduce(operator.or_, touched))
        _map(self._pages, early)
        if self._recurrence:
            self._recurrence.after(step, self._hidden[:, : self._width])
        return self._hidden[:count, : self._width]

    def _variants(self) -> list[tuple[BatchShape, Mode]]:
        """Lists every batch shape with every mode. Large ones lead, and the rest reuse memory."""
        shapes = (shape for own in self._buckets.values() for shape in reversed(own))
        return list(itertools.product(shapes, self._pool.modes))

    def _rehearse(self, shape: BatchShape, mode: Mode) -> None:
        self._send(Batch(Step([]), self._tiles), shape)
        self._forward(shape, mode)

    def _mode(self, step: Step) -> Mode:
        return max(self._pool.contents[chunk.slot].mode for chunk in step.chunks)

    def _forward(self, shape: BatchShape, mode: Mode, touched: int = _EVERY_SITE) -> None:
        if mode == Mode.ATTENTION:
            touched &= self._attention
        rows = shape.rows(self._buffer, self._pages, self._window_pages)
        hidden = self._hidden[: shape.tokens]
        images = self._images and ImageFeatures(
            self._images.coordinates[: shape.tokens], self._images.features[: shape.tokens]
        )
        output = self._decoder.forward(rows, mode, touched, self.latest, hidden, images)
        hidden[:, : self._width].copy_(output)

    def _send_images(self, images: ImageFeatures, step: Step, features: Tensor | None) -> None:
        """Copies a step's coordinates and image embeddings into the decoder's buffers."""
        coordinates = [
            point
            for chunk in step.chunks
            for point in chunk.coordinates or text_coordinates(chunk.start, len(chunk.tokens))
        ]
        device = images.coordinates.device
        images.coordinates[: len(coordinates)] = upload(coordinates, torch.int32, device)
        images.coordinates[len(coordinates) :] = 0  # padding must not keep an earlier step's reach
        shards = self._decoder.collectives  # of which only the first has the vision tower
        follows = shards.shard.index and self._decoder.weights.embedding is not None
        if follows and (count := sum(point[3] > 0 for point in coordinates)):
            features = images.features.new_empty((count, *images.features.shape[1:]))
        if features is not None:
            shown = [row for row, point in enumerate(coordinates) if point[3]]
            images.features[upload(shown, torch.long, device)] = shards.broadcast(features)

    def _bucket(self, needed: BatchShape) -> BatchShape:
        """Returns the smallest recorded batch shape that has room for `needed`."""
        shapes = self._buckets[needed.prefill > 0]
        least = bisect.bisect_left(shapes, needed.tokens, key=lambda shape: shape.tokens)
        return next(
            shape
            for shape in shapes[least:]
            if shape.lora >= needed.lora and shape.lora_height == needed.lora_height
        )

    def _shapes(self, size: int, prefill: bool) -> list[BatchShape]:
        """Returns batch shapes with room for as many work items as a step of this size can have.

        Even an empty LoRA item takes its turn on the card, so decoding also has shapes for steps on
        one and on two adapters. Shapes follow the adapters in a batch, however many are resident.
        """

        def items(tile: int, runs: int) -> int:
            return runs + (size - runs) // tile

        sequences = min(size, self._options.max_num_seqs)
        most = min(sequences, self._options.slots + 1)
        usual = {min(most, _USUAL_ADAPTERS), most}
        tiles = items(self._tiles.prefill, min(sequences, size // 2)) if prefill else 0
        decode, shapes = min(size, self._options.decoding_rows), []
        for runs in sorted(usual if prefill else {1, min(most, FEW_ADAPTERS), *usual}):
            height = self._tiles.lora(size, not prefill and runs <= FEW_ADAPTERS)
            shapes.append(BatchShape(size, items(height, runs), decode, tiles, height))
        return shapes

    def _send(self, batch: Batch, shape: BatchShape) -> None:
        host = torch.from_numpy(batch.pack(shape, self._options.max_num_seqs))
        if self._buffer.is_cuda:
            host = host.pin_memory()
        self._buffer[: len(host)].copy_(host, non_blocking=True)


def _new_pages(step: Step) -> tuple[_Runs, _Runs]:
    """Returns the new pages that a step reads, and those that can wait until it is launched."""
    due: _Runs = []
    early: _Runs = []
    for chunk in step.chunks:
        if chunk.pages:
            is_read = chunk.first_page * PAGE < chunk.start + len(chunk.tokens)
            (due if is_read else early).append((chunk.lane, chunk.first_page, chunk.pages))
    return due, early


def _map(table: Tensor, new: _Runs) -> None:
    """Writes runs of pages into a page table."""
    width = table.shape[1]
    entries = [
        (lane * width + place, page)
        for lane, first, pages in new
        for place, page in enumerate(pages, first)
    ]
    if entries:
        places, values = upload(entries, torch.int32, table.device).unbind(1)
        table.view(-1)[places] = values


def _up_to(sizes: tuple[int, ...], most: int) -> list[int]:
    """Returns the sizes below `most`, continued in steps of 512, and then `most` itself."""
    larger = range(sizes[-1] + 512 - sizes[-1] % 512, most, 512)
    return [*(size for size in sizes if size < most), *larger, most]
