"""Copies adapters to the GPU on a stream of its own, without holding up the steps.

Locking pages, unlocking them and copying from unlocked ones all hold the driver's lock, and no step
starts or ends meanwhile. So unlocked memory goes through small buffers that stay locked.
"""

import contextlib
import queue
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

Copy = Callable[[Tensor, Tensor], object]  # into the first, from the second

_COPIERS, _PIECE = 4, 8 << 20
# CUDA reports a failed lock again at its thread's next launch, so that thread launches nothing.
_locker = ThreadPoolExecutor(1, "locker")


class GpuCopier:
    """Copies bytes to one GPU: directly from locked memory, and otherwise through its buffers."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._threads = ThreadPoolExecutor(_COPIERS, "copier")
        self._buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for _ in range(_COPIERS):
            self._buffers.put(torch.empty(_PIECE, dtype=torch.uint8, pin_memory=True))

    @contextlib.contextmanager
    def copying(self) -> Iterator[Copy]:
        """Gives a function that starts a copy of bytes. When the block is left, all have ended."""
        pieces: list[Future[None]] = []

        def copy(target: Tensor, source: Tensor) -> None:
            if source.is_pinned():
                target.copy_(source, non_blocking=True)
                return
            for pair in zip(target.split(_PIECE), source.split(_PIECE), strict=True):
                pieces.append(self._threads.submit(self._relay, *pair))

        try:
            with torch.cuda.stream(self._stream):
                yield copy
        finally:
            wait(pieces)
            self._stream.synchronize()
        for piece in pieces:
            piece.result()

    def close(self) -> None:
        self._threads.shutdown()

    def _relay(self, target: Tensor, source: Tensor) -> None:
        buffer = self._buffers.get()
        try:
            with torch.cuda.stream(self._stream):
                target.copy_(buffer[: len(source)].copy_(source))
        finally:
            self._buffers.put(buffer)


def lock_pages(data: Tensor) -> None:
    """Page-locks a tensor's memory until it is freed. No other data may lie on its pages."""
    _locker.submit(_lock, data).result()


def _lock(data: Tensor) -> None:
    if not len(data) or data.is_pinned():
        return
    runtime, address = torch.cuda.cudart(), data.data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, len(data), 0))

    def unlock(still_mapped: torch.UntypedStorage) -> None:
        torch.cuda.check_error(runtime.cudaHostUnregister(address))

    weakref.finalize(data, unlock, data.untyped_storage()).atexit = False
