"""How checkpoints store a quantised weight. Each class finds its tensors and reads them."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from lorafleet.kernels.layout import NF4, Code, cdiv
from lorafleet.registry.models.quantization.quantized import Quantized

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]  # by suffix


class Header(Protocol):
    """A tensor of a checkpoint that has not been read yet."""

    @property
    def shape(self) -> Shape: ...

    def read(self) -> Tensor: ...


@dataclass(frozen=True)
class Format(ABC):
    """The tensors that stand for one weight are named as it is, with a suffix each.

    The first suffix, on a tensor of one of `dtypes`, marks a weight as being in this format.
    """

    group: int = 0  # inputs that share a scale, as the config declares; 0 for a whole row

    code: ClassVar[Code]
    suffixes: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[str, ...]]
    replaces: ClassVar[str] = ""  # an end of the weight's name that the suffixes stand in for

    @abstractmethod
    def shape(self, parts: Mapping[str, Header]) -> Shape: ...

    @abstractmethod
    def read(self, parts: Tensors) -> Quantized:
        """Raises KeyError for a missing tensor, and ValueError for one that does not fit."""


@dataclass(frozen=True)
class Fp8(Format):
    """e4m3 with a scale for each block, row or tensor. `_scale_inv` multiplies too."""

    height: int = 1  # of a block

    code, dtypes = "fp8", ("F8_E4M3",)
    suffixes = ("", "_scale", "_scale_inv", "_zero_point")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        return parts[""].shape

    def read(self, parts: Tensors) -> Quantized:
        if "_zero_point" in parts and parts["_zero_point"].float().any():
            raise ValueError("it has zero points, which FP8 does not take")
        scales = _floats(parts["_scale_inv" if "_scale_inv" in parts else "_scale"])
        precision = parts["_scale"].dtype if "_scale" in parts else torch.float32
        precision = precision if precision.itemsize > 1 else torch.float32
        *experts, outputs, inputs = (codes := parts[""].view(torch.uint8)).shape
        group = self.group or inputs
        if scales.shape == (*experts, cdiv(outputs, self.height), cdiv(inputs, group)):
            scales = scales.repeat_interleave(self.height, -2)[..., :outputs, :]
            return Quantized("fp8", codes, scales, group, precision=precision)
        by_row = scales.reshape(*experts, -1, 1).expand(*experts, outputs, 1)
        return Quantized("fp8", codes, by_row, inputs, precision=precision)


class PackedInt4(Format):
    """compressed-tensors' W4A16. Zero points are packed along the outputs."""

    code, dtypes = "int4", ("I32",)
    suffixes = ("_packed", "_scale", "_shape", "_zero_point", "_g_idx")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        if "_shape" in parts:
            return tuple(parts["_shape"].read().tolist())
        *rows, words = parts["_packed"].shape  # fused experts may come without one
        return *rows, 8 * words

    def read(self, parts: Tensors) -> Quantized:
        codes, scales = _nibbles(parts["_packed"]), parts["_scale"]
        *_, outputs, inputs = parts["_shape"].tolist() if "_shape" in parts else codes.shape
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        if "_zero_point" in parts:
            zeros = _nibbles(parts["_zero_point"].mT).mT[..., :outputs, :]
        return _int4(codes[..., :inputs], scales, zeros, self.group, parts.get("_g_idx"))


class Awq(Format):
    """AutoAWQ's GEMM layout: [inputs, outputs / 8], with the even outputs first in each word."""

    code, dtypes, replaces = "int4", ("I32",), "weight"
    suffixes = ("qweight", "qzeros", "scales")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        return parts["scales"].shape[1], parts["qweight"].shape[0]

    def read(self, parts: Tensors) -> Quantized:
        codes, zeros = (
            _nibbles(parts[name]).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return _int4(codes, parts["scales"].T, zeros, self.group)


@dataclass(frozen=True)
class Gptq(Format):
    """[inputs / 8, outputs]. Its first version stores each zero point less one."""

    version: int = 1

    code, dtypes, replaces = "int4", ("I32",), "weight"
    suffixes = ("qweight", "qzeros", "scales", "g_idx")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        return parts["qweight"].shape[1], 8 * parts["qweight"].shape[0]

    def read(self, parts: Tensors) -> Quantized:
        codes, scales = _nibbles(parts["qweight"].T), parts["scales"].T
        zeros = _nibbles(parts["qzeros"] + (0x11111111 if self.version == 1 else 0)).T
        return _int4(codes, scales, zeros[: len(codes)], self.group, parts.get("g_idx"))


class Nf4(Format):
    """bitsandbytes' NF4. Its blocks run through the flattened weight, high nibble first."""

    _STATE = ".quant_state.bitsandbytes__nf4"
    code, dtypes = "nf4", ("U8",)
    suffixes = (_STATE, "", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        return tuple(_document(parts[self._STATE].read())["shape"])

    def read(self, parts: Tensors) -> Quantized:
        state, absmax = _document(parts[self._STATE]), parts[".absmax"]
        if not torch.allclose(parts[".quant_map"].float().cpu(), torch.tensor(NF4), atol=4e-3):
            raise ValueError("its quant_map is not NF4's")
        if "nested_offset" in state:
            peaks = parts[".nested_absmax"].repeat_interleave(state["nested_blocksize"])
            absmax = parts[".nested_quant_map"][absmax.long()] * peaks[: len(absmax)]
            absmax = absmax + state["nested_offset"]
        codes = _nibbles(parts[""].view(1, -1)).view(-1, 2).flip(1).flatten()
        whole = nf4_blocks(codes, absmax.float(), tuple(state["shape"]), state["blocksize"])
        return replace(whole, precision=getattr(torch, state["dtype"]))


class Mxfp4(Format):
    """gpt-oss's experts: e2m1 in blocks of 32, each with a power of two."""

    code, dtypes, suffixes = "e2m1", ("U8",), ("_blocks", "_scales")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        *rows, blocks, size = parts["_blocks"].shape
        return *rows, 2 * blocks * size

    def read(self, parts: Tensors) -> Quantized:
        codes = _nibbles(parts["_blocks"].flatten(-2))
        return Quantized("e2m1", codes, _floats(parts["_scales"]), self.group)


class PackedFp4(Format):
    """compressed-tensors' NVFP4, whose global scale divides, and its MXFP4, which has none."""

    code, dtypes = "e2m1", ("U8",)
    suffixes: ClassVar[tuple[str, ...]] = ("_packed", "_scale", "_global_scale")

    def shape(self, parts: Mapping[str, Header]) -> Shape:
        *rows, pairs = parts[self.suffixes[0]].shape
        return *rows, 2 * pairs

    def read(self, parts: Tensors) -> Quantized:
        scales = _floats(parts["_scale"])
        if parts["_scale"].is_floating_point():
            scales = scales / parts["_global_scale"].float()
        return Quantized(
            "e2m1", _nibbles(parts["_packed"]), scales, self.group, precision=torch.bfloat16
        )


class ModelOptFp4(PackedFp4):
    """ModelOpt's NVFP4, whose global scale multiplies."""

    suffixes = ("", "_scale", "_scale_2")

    def read(self, parts: Tensors) -> Quantized:
        scales = parts["_scale"].float() * parts["_scale_2"].float()
        return Quantized("e2m1", _nibbles(parts[""]), scales, self.group, precision=torch.bfloat16)


def nf4_blocks(codes: Tensor, absmax: Tensor, shape: Shape, size: int) -> Quantized:
    """Turns flat blocks into groups within rows, which are smaller if blocks cross rows."""
    group, count = math.gcd(size, shape[-1]), math.prod(shape)
    scales = absmax.repeat_interleave(size // group)[: count // group]
    return Quantized("nf4", codes[:count].view(shape), scales.view(*shape[:-1], -1), group)


def _int4(
    codes: Tensor, scales: Tensor, zeros: Tensor, declared: int, group_of: Tensor | None = None
) -> Quantized:
    """Sorts the inputs by their group, if activation ordering has scattered them."""
    inputs, groups = codes.shape[-1], scales.shape[-1]
    group = declared if declared and cdiv(inputs, declared) == groups else cdiv(inputs, groups)
    plain, order = torch.arange(inputs, device=codes.device) // group, None
    if group_of is not None and not torch.equal(group_of.long(), plain):
        ranked, order = group_of.long().sort(stable=True)
        if not torch.equal(ranked, plain):
            raise ValueError(f"its g_idx does not make groups of {group}")
        codes = codes[..., order]
    return Quantized("int4", codes, scales.float(), group, zeros, order, scales.dtype)


def _nibbles(words: Tensor) -> Tensor:
    """Unpacks the last axis, lowest nibble first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _floats(scales: Tensor) -> Tensor:
    """Scales that are stored as bytes are exponents of two."""
    return scales.float() if scales.is_floating_point() else (scales.float() - 127).exp2()


def _document(stored: Tensor) -> dict[str, Any]:
    return dict(json.loads(bytes(stored.tolist())))
