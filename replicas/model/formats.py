"""The formats in which a stage can hold a projection's base weight.

The LoRA kernels never read a base weight, so a format changes nothing about adapters.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import QuantizedMatrix, Rounded, Routes
from lorafleet.kernels.ops import Ops
from lorafleet.kernels.quantized_twins import arrange
from lorafleet.registry.models.quantization.quantized import Quantized, concatenate

_FP8_RUN = 32  # the fewest inputs in a product of FP8


class Weight(ABC):
    """A matrix of [outputs, inputs], or one for each expert."""

    @abstractmethod
    def apply(
        self, x: Tensor, bias: Tensor | None = None, rounded: Rounded | None = None
    ) -> Tensor:
        """Returns x · weightᵀ + bias. `rounded` is x in FP8, for a weight that `rounds`."""

    def apply_exact(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns the same in float32, for a router."""
        if x.is_cuda and x.dtype != torch.float32:
            product = torch.mm(x, self.dequantize().T, out_dtype=torch.float32)
            return product if bias is None else product + bias
        return functional.linear(
            x.float(), self.dequantize().float(), None if bias is None else bias.float()
        )

    def apply_routed(
        self, x: Tensor, routes: Routes, ops: Ops, bias: Tensor | None = None
    ) -> Tensor:
        """Returns x · weightᵀ + bias for each pair of a token and one of its experts."""
        return ops.expert_matmul(x, self.dequantize(), routes, bias)

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Returns the values in the serving dtype, for a block that needs more than a product."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    def rounds(self) -> bool:
        """Whether it multiplies activations in FP8."""
        return False


@dataclass(frozen=True)
class DenseWeight(Weight):
    """A weight that is held as it is used, in the serving dtype."""

    values: Tensor

    def apply(
        self, x: Tensor, bias: Tensor | None = None, rounded: Rounded | None = None
    ) -> Tensor:
        return functional.linear(x, self.values, bias)

    def dequantize(self) -> Tensor:
        return self.values

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True)
class QuantizedWeight(Weight):
    """A weight of 4 or 8 bits, whose tiles are dequantised as they are multiplied."""

    matrix: QuantizedMatrix
    ops: Ops
    dtype: torch.dtype

    def apply(
        self, x: Tensor, bias: Tensor | None = None, rounded: Rounded | None = None
    ) -> Tensor:
        return self.ops.quantized_matmul(x, self.matrix, bias)

    def apply_routed(
        self, x: Tensor, routes: Routes, ops: Ops, bias: Tensor | None = None
    ) -> Tensor:
        return ops.quantized_matmul(x, self.matrix, bias, routes)

    def dequantize(self) -> Tensor:
        values, order = self.ops.dequantize(self.matrix, self.dtype), self.matrix.order
        if order is not None:
            values = values.gather(2, order.argsort(1)[:, None].expand_as(values))
        return values.squeeze(0)

    @property
    def nbytes(self) -> int:
        held = self.matrix.codes, self.matrix.scales, self.matrix.zeros, self.matrix.order
        return sum(tensor.nbytes for tensor in held if tensor is not None)


class Fp8Weight(QuantizedWeight):
    """An FP8 weight on a card with FP8 arithmetic."""

    def apply(
        self, x: Tensor, bias: Tensor | None = None, rounded: Rounded | None = None
    ) -> Tensor:
        assert rounded is not None
        return self.ops.fp8_matmul(rounded, self.matrix, bias, self.dtype)

    @property
    def rounds(self) -> bool:
        return True


@dataclass(frozen=True)
class SideBySide(Weight):
    """The sites of one group, where they are in different formats and so take a product each."""

    parts: tuple[Weight, ...]

    def apply(
        self, x: Tensor, bias: Tensor | None = None, rounded: Rounded | None = None
    ) -> Tensor:
        product = torch.cat([part.apply(x, None, rounded) for part in self.parts], 1)
        return product if bias is None else product.add_(bias)

    def dequantize(self) -> Tensor:
        return torch.cat([part.dequantize() for part in self.parts])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def rounds(self) -> bool:
        return any(part.rounds for part in self.parts)


@dataclass(frozen=True)
class PaddedWeight(Weight):
    """A quantised weight with more inputs than its site, to fill its groups. Those get zeros."""

    whole: Weight
    padding: int

    def apply(
        self, x: Tensor, bias: Tensor | None = None, rounded: Rounded | None = None
    ) -> Tensor:
        return self.whole.apply(functional.pad(x, (0, self.padding)), bias)

    def apply_routed(
        self, x: Tensor, routes: Routes, ops: Ops, bias: Tensor | None = None
    ) -> Tensor:
        return self.whole.apply_routed(functional.pad(x, (0, self.padding)), routes, ops, bias)

    def dequantize(self) -> Tensor:
        return self.whole.dequantize()[..., : -self.padding]

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes


def hold(
    parts: Sequence[Tensor | Quantized],
    dtype: torch.dtype,
    ops: Ops,
    rounds: bool = False,
    inputs: int | None = None,
) -> Weight:
    """Returns one weight with the rows of all. With `rounds`, FP8 ones take FP8 activations.

    `inputs` is the width of what it will multiply, which a shard's part of a weight may exceed.
    """

    def join(run: Sequence[Tensor | Quantized]) -> Weight:
        if not (quantized := [part for part in run if isinstance(part, Quantized)]):
            plain = [part.to(dtype) for part in run if isinstance(part, Tensor)]
            return DenseWeight(torch.cat(plain) if len(plain) > 1 else plain[0])
        q = concatenate(quantized)
        matrix = arrange(q.code, q.codes, q.scales, q.zeros, q.group, q.order, dtype)
        in_fp8 = rounds and q.code == "fp8" and q.codes.dim() == 2 and matrix.run >= _FP8_RUN
        if inputs and matrix.inputs > inputs:
            return PaddedWeight(QuantizedWeight(matrix, ops, dtype), matrix.inputs - inputs)
        return (Fp8Weight if in_fp8 else QuantizedWeight)(matrix, ops, dtype)

    runs = [[parts[0]]]
    for before, part in itertools.pairwise(parts):
        if isinstance(before, Quantized) and isinstance(part, Quantized):
            alike = before.joins(part)
        else:
            alike = isinstance(before, Tensor) and isinstance(part, Tensor)
        if alike:
            runs[-1].append(part)
        else:
            runs.append([part])
    return join(runs[0]) if len(runs) == 1 else SideBySide(tuple(map(join, runs)))
