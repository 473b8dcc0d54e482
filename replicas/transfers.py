"""Copies between host and device that never make the host wait for the device."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Not to be read before a Pending that was made afterwards is ready."""
    return tensor.to("cpu", non_blocking=True)


@contextlib.contextmanager
def host_buffer(size: int, pin: bool) -> Iterator[Tensor]:
    """Bytes to be filled. With `pin` they are then page-locked, until the tensor is freed.

    Allocating them locked holds the driver's lock while every page is faulted in, and no step
    starts meanwhile: 70 ms for 87 MB, against 2.5 to 7 ms for locking pages that are there already.
    """
    if not (pin and size):
        yield torch.empty(size, dtype=torch.uint8)
        return
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    yield data
    runtime, address = torch.cuda.cudart(), data.data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, size, 0))

    def unlock(still_mapped: mmap.mmap) -> None:
        torch.cuda.check_error(runtime.cudaHostUnregister(address))

    weakref.finalize(data, unlock, memory).atexit = False


class Pending(Generic[_T]):
    """A value that can be read once the device has done all that was queued so far."""

    def __init__(self, device: torch.device, read: Callable[[], _T]) -> None:
        self._read = read
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> _T:
        if self._event:
            self._event.synchronize()
        return self._read()
