"""The formats in which a stage can hold a projection's base weight.

The LoRA kernels never read a base weight, so a format changes nothing about adapters.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import Routes
from lorafleet.kernels.ops import Ops


class Weight(ABC):
    """A matrix of [outputs, inputs], or one for each expert."""

    @abstractmethod
    def apply(self, x: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
        """Returns x · weightᵀ + bias. With `exact` it is not rounded to the serving dtype."""

    @abstractmethod
    def apply_routed(
        self, x: Tensor, routes: Routes, ops: Ops, bias: Tensor | None = None
    ) -> Tensor:
        """Returns x · weightᵀ + bias for each pair of a token and one of its experts."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Returns the values in the serving dtype, for a block that needs more than a product."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class DenseWeight(Weight):
    """A weight that is held as it is used, in the serving dtype."""

    values: Tensor

    def apply(self, x: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
        if not exact or x.dtype == torch.float32:
            return functional.linear(x, self.values, bias)
        if x.is_cuda:
            product = torch.mm(x, self.values.T, out_dtype=torch.float32)
        else:
            product = x.float() @ self.values.float().T
        return product if bias is None else product + bias

    def apply_routed(
        self, x: Tensor, routes: Routes, ops: Ops, bias: Tensor | None = None
    ) -> Tensor:
        return ops.expert_matmul(x, self.values, routes, bias)

    def dequantize(self) -> Tensor:
        return self.values

    @property
    def nbytes(self) -> int:
        return self.values.nbytes
