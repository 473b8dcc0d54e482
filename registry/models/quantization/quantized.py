"""The one form into which every quantised format is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import Code, cdiv
from lorafleet.kernels.quantized_twins import LEAST_GROUP, decode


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

    def by_columns(self, inputs: range) -> "Quantized":
        """Returns the weight for some inputs. Where those begin within a group, groups are split.

        With an `order`, the result may have further inputs after these, which must be given zeros.
        """
        if self.order is not None:
            return self._scattered(inputs, self.order)
        first, last = (at // self.group for at in (inputs.start, inputs.stop - 1))
        group = len(inputs) if first == last else math.gcd(self.group, inputs.start)
        columns = torch.arange(inputs.start, inputs.stop, device=self.codes.device)
        return self._select(columns, columns[::group] // self.group, group, None)

    def _scattered(self, inputs: range, order: Tensor) -> "Quantized":
        """Here each group has only some of the inputs. Those are padded to whole short groups."""
        count, short = self.codes.shape[-1], math.gcd(self.group, LEAST_GROUP)
        own = (order >= inputs.start) & (order < inputs.stop)
        own = torch.unflatten(functional.pad(own, (0, -count % self.group)), -1, (-1, self.group))
        lacking = -own.sum(-1, keepdim=True) % short
        taken = (own | ((~own).cumsum(-1) <= lacking)).flatten(-2)
        # Experts are padded further, to the width of the widest.
        columns = (~taken).byte().argsort(dim=-1, stable=True)[..., : int(taken.sum(-1).max())]
        padding, columns = ~own.flatten(-2).gather(-1, columns), columns.clamp(max=count - 1)
        further = len(inputs) - 1 + padding.cumsum(-1)
        order = torch.where(padding, further, order.gather(-1, columns) - inputs.start)
        return self._select(columns, columns[..., ::short] // self.group, short, order)

    def _select(
        self, columns: Tensor, groups: Tensor, group: int, order: Tensor | None
    ) -> "Quantized":
        def pick(tensor: Tensor, places: Tensor) -> Tensor:
            return tensor.gather(-1, places[..., None, :].expand(*tensor.shape[:-1], -1))

        codes, scales = pick(self.codes, columns), pick(self.scales, groups)
        zeros = None if self.zeros is None else pick(self.zeros, groups)
        return replace(self, codes=codes, scales=scales, group=group, zeros=zeros, order=order)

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
