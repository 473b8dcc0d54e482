"""Chooses between the Triton kernels and their twins."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from lorafleet.kernels import twins
from lorafleet.kernels.layout import Norm, Pool, Rows, Tiles


class Ops(Protocol):
    def tiles(self, group: int, head_dim: int, dtype: torch.dtype) -> Tiles: ...
    def lora_buffers(
        self, x: Tensor, pool: Pool, widths: Sequence[int]
    ) -> tuple[Tensor, Tensor]: ...
    def shrink(self, x: Tensor, partials: Tensor, rows: Rows, pool: Pool, site: int) -> None: ...
    def expand(
        self,
        partials: Tensor,
        delta: Tensor,
        rows: Rows,
        pool: Pool,
        site: int,
        widths: Sequence[int],
    ) -> None: ...
    def rescale(
        self, y: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
    ) -> None: ...
    def embed(
        self, weight: Tensor, latest: Tensor, rows: Rows, pool: Pool, site: int
    ) -> Tensor: ...
    def add_norm(
        self,
        residual: Tensor,
        x: Tensor | None,
        delta: Tensor | None,
        norm: Norm,
        rows: Rows,
        pool: Pool,
    ) -> Tensor: ...
    def rope_store(
        self,
        qkv: Tensor,
        delta: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        rotations: Tensor,
        cache: Tensor,
        rows: Rows,
        pool: Pool,
    ) -> Tensor: ...
    def attend(self, q: Tensor, cache: Tensor, rows: Rows, window: int) -> Tensor: ...
    def silu_mul(self, gate_up: Tensor, delta: Tensor | None) -> Tensor: ...


def ops_for(device: torch.device) -> Ops:
    if device.type != "cuda":
        return twins
    from lorafleet.kernels import triton_ops

    return triton_ops
