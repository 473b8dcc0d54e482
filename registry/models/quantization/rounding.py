"""Quantises a 16-bit weight as it is loaded."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.layout import E2M1, FP8_MOST, NF4, Code
from lorafleet.registry.models.quantization.formats import nf4_blocks
from lorafleet.registry.models.quantization.quantized import Quantized, stack

_NF4_BLOCK, _NESTED_BLOCK = 64, 256
_CPU_GRID = 65535


def to_nearest(weight: Tensor, code: Code, group: int = 0) -> Quantized:
    """Scales each group, or each row, by its largest value, and rounds to the nearest code."""
    if weight.dim() == 3:  # one by one, since all experts in float32 would take gigabytes
        return stack([to_nearest(expert, code, group) for expert in weight])
    inputs = weight.shape[1]
    group = group or inputs
    grouped = functional.pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    most = {"fp8": FP8_MOST, "int4": 7, "e2m1": max(E2M1), "nf4": 1}[code]
    scales = (grouped.abs().amax(2) / most).clamp(min=1e-30)
    values, zeros = (grouped / scales[..., None]).flatten(1)[:, :inputs], None
    if code == "fp8":
        codes = values.clamp(-most, most).to(torch.float8_e4m3fn).view(torch.uint8)
    elif code == "int4":
        codes, zeros = values.round().add(8).byte(), torch.full_like(scales, 8, dtype=torch.uint8)
    else:
        codes = _nearest(values, torch.tensor(NF4 if code == "nf4" else E2M1))
    return Quantized(code, codes, scales, group, zeros)


def to_nf4(weight: Tensor, nested: bool) -> Quantized:
    """Gives the weight that bitsandbytes gives on this kind of device.

    With `nested`, which it calls double quantisation, the blocks' scales are rounded to 8 bits.
    """
    values, absmax = _normalised(weight, _NF4_BLOCK)
    codes = _nearest(values, torch.tensor(NF4)).flatten()
    whole = nf4_blocks(codes, absmax, tuple(weight.shape), _NF4_BLOCK)
    if not nested:
        return whole
    offset, table = absmax.mean(), _dynamic_table().to(weight.device)
    values, peaks = _normalised(absmax - offset, _NESTED_BLOCK)
    if not weight.is_cuda:  # its CPU kernel looks codes up on a grid, which moves one in a thousand
        values = ((values + 1) * 0.5 * _CPU_GRID + 0.5).floor() / _CPU_GRID * 2 - 1
    absmax = (table[_nearest(values, table).long()] * peaks[:, None]).flatten() + offset
    return replace(whole, scales=nf4_blocks(codes, absmax, tuple(weight.shape), _NF4_BLOCK).scales)


def _normalised(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns flat blocks that lie within ±1, and what each was divided by."""
    blocks = functional.pad(values.flatten().float(), (0, -values.numel() % size)).view(-1, size)
    absmax = blocks.abs().amax(1)
    return blocks * absmax.clamp(min=1e-38).reciprocal()[:, None], absmax


def _nearest(values: Tensor, table: Tensor) -> Tensor:
    ranked, codes = table.to(values.device).sort()
    places = torch.bucketize(values.contiguous(), (ranked[1:] + ranked[:-1]) / 2, out_int32=True)
    return codes.byte()[places]


def _dynamic_table() -> Tensor:
    """The 256 values of bitsandbytes' 8-bit type: seven decades, each twice as fine as the last."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1)
        decades.append(10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])
