"""Copies between host and device that never make the host wait for the device."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Starts to copy these values to the device, and returns the tensor that will hold them."""
    host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


class SteadyUpload:
    """An `upload` of values that most steps share with the last. Nobody may write to the result."""

    _tensor: Tensor

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._values: Sequence[object] | None = None

    def __call__(self, values: Sequence[object]) -> Tensor:
        if values != self._values:
            self._values, self._tensor = values, upload(values, self._dtype, self._device)
        return self._tensor


def download(tensor: Tensor) -> Tensor:
    """Starts to copy a tensor to the host. Read it only once a later Pending is ready."""
    return tensor.to("cpu", non_blocking=True)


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
