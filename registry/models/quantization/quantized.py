"""The one form into which every quantised format is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorafleet.kernels.layout import Code, cdiv
from lorafleet.kernels.quantized_twins import decode


@dataclass(frozen=True)
class Quantized:
    """A weight of [outputs, inputs], or one for each expert, as (value(code) - zero) · scale.

    Each run of `group` codes in a row has its own scale and zero.
    """

    code: Code
    codes: Tensor  # uint8 [..., outputs, inputs], one code in each byte
    scales: Tensor  # float32 [..., outputs, groups]
    group: int
    zeros: Tensor | None = None  # uint8, shaped as the scales; only int4 has them
    order: Tensor | None = None  # [..., inputs]: the input that each column stands for
    precision: torch.dtype = torch.float32  # to which the format's own library rounds the values

    def __post_init__(self) -> None:
        wanted = (*self.codes.shape[:-1], cdiv(self.codes.shape[-1], self.group))
        if any(each is not None and each.shape != wanted for each in (self.scales, self.zeros)):
            raise ValueError(f"its scales or zero points do not make the shape {list(wanted)}")

    def dequantize(self) -> Tensor:
        values = decode(self.code, self.codes, self.scales, self.zeros, self.group, self.order)
        return values.to(self.precision)

    def by_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Applies a choice or a rearrangement of rows to all that belongs to them."""
        codes, scales = change(self.codes), change(self.scales)
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=codes, scales=scales, zeros=zeros)

    def joins(self, other: "Quantized") -> bool:
        """Whether the rows of both could stand in one matrix."""
        if self.order is None or other.order is None:
            same_order = self.order is other.order
        else:
            same_order = torch.equal(self.order, other.order)
        return same_order and (self.code, self.group) == (other.code, other.group)


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """Returns one matrix with the rows of all."""
    if not all(map(parts[0].joins, parts)):
        raise ValueError("its parts differ in their format, group size or order of inputs")
    return parts[0] if len(parts) == 1 else _gather(parts, torch.cat, parts[0].order)


def stack(experts: Sequence[Quantized]) -> Quantized:
    """Returns one weight for all experts. Each may have its own order of inputs."""
    if len({(each.code, each.group) for each in experts}) > 1:
        raise ValueError("its experts differ in their format or group size")
    orders = None
    if any(each.order is not None for each in experts):
        plain = torch.arange(experts[0].codes.shape[-1], device=experts[0].codes.device)
        orders = torch.stack([plain if each.order is None else each.order for each in experts])
    return _gather(experts, torch.stack, orders)


def _gather(
    parts: Sequence[Quantized], join: Callable[[list[Tensor]], Tensor], order: Tensor | None
) -> Quantized:
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=join([part.codes for part in parts]),
        scales=join([part.scales for part in parts]),
        zeros=join(zeros) if zeros else None,
        order=order,
    )
