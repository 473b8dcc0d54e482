"""The twins of the kernels for quantised weights, and the layout in which those read them."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels import expert_twins
from lorafleet.kernels.layout import (
    E2M1,
    NF4,
    Code,
    QuantizedMatrix,
    Rounded,
    Routes,
    cdiv,
    next_power_of_2,
)

LEAST_GROUP = 16  # the fewest inputs in a product


def keeps_codes() -> bool:
    """Whether weights should stay quantised. Torch would dequantise them again at every step."""
    return False


@functools.cache
def values_of(code: Code, device: torch.device) -> Tensor:
    """Returns the float32 value of each code."""
    if code == "fp8":
        return torch.arange(256).byte().view(torch.float8_e4m3fn).float().to(device)
    values = {"int4": tuple(range(16)), "e2m1": E2M1, "nf4": NF4}[code]
    return torch.tensor(values, dtype=torch.float32, device=device)


def decode(
    code: Code,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group: int,
    order: Tensor | None,
) -> Tensor:
    """out[…, order[k]] = (value(codes[…, k]) - zeros[…, k // group]) · scales[…, k // group]"""
    inputs = codes.shape[-1]
    values = values_of(code, codes.device)[functional.pad(codes, (0, -inputs % group)).int()]
    grouped = torch.unflatten(values, -1, (-1, group))
    if zeros is not None:
        grouped -= zeros[..., None]
    values = grouped.mul_(scales[..., None]).flatten(-2)[..., :inputs]
    if order is None:
        return values.contiguous()
    return values.gather(-1, order.argsort(-1)[..., None, :].expand_as(values))


def arrange(
    code: Code, codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int,
    order: Tensor | None, dtype: torch.dtype,
) -> QuantizedMatrix:  # fmt: skip
    """Lays out what `decode` takes as the kernels read it, for activations of `dtype`."""
    outputs, inputs = codes.shape[-2:]
    run = group & -group if group < inputs else next_power_of_2(inputs) // 2
    if group < inputs and run < LEAST_GROUP:
        raise ValueError(f"its groups of {group} inputs are no multiple of {LEAST_GROUP}")
    run, codes = max(LEAST_GROUP, min(run, 128)), codes.reshape(-1, outputs, inputs)

    def by_pairs(rows: Tensor, size: int) -> Tensor:
        padded = functional.pad(rows, (0, -rows.shape[2] % (2 * size)))
        return torch.unflatten(padded, 2, (-1, 2, size)).transpose(1, 2)

    def laid_out(by_group: Tensor) -> Tensor:
        rows = by_group.reshape(len(codes), outputs, -1)
        if code == "fp8":
            return rows.mT.contiguous()
        by_run = rows[..., torch.arange(0, inputs, run, device=rows.device) // group]
        return by_pairs(by_run.to(dtype), 1).squeeze(4).contiguous()

    if code != "fp8":
        low, high = by_pairs(codes, run).unbind(3)
        codes = low | high << 4
    return QuantizedMatrix(
        code, codes.contiguous(), laid_out(scales), None if zeros is None else laid_out(zeros),
        None if order is None else order.view(-1, inputs).int(), values_of(code, codes.device),
        codes.new_zeros(cdiv(outputs, 4), dtype=torch.int32), inputs, group, run,
    )  # fmt: skip


def dequantize(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    """[experts, outputs, inputs], with the columns in the order in which they are held"""
    if matrix.code == "fp8":
        return decode("fp8", matrix.codes, matrix.scales.mT, None, matrix.group, None).to(dtype)

    def by_rows(blocks: Tensor) -> Tensor:
        return blocks.transpose(1, 2).flatten(2)

    codes = by_rows(torch.stack([matrix.codes & 15, matrix.codes >> 4], 3))
    zeros = None if matrix.zeros is None else by_rows(matrix.zeros)
    values = decode(matrix.code, codes, by_rows(matrix.scales), zeros, matrix.run, None)
    return values[..., : matrix.inputs].to(dtype)


def quantized_matmul(
    x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None = None, routes: Routes | None = None
) -> Tensor:
    """x · weightᵀ + bias, where weight is dequantised; with routes, as expert_matmul"""
    weight = dequantize(matrix, x.dtype)
    if matrix.order is not None:
        weight = weight.gather(2, matrix.order.argsort(1)[:, None].expand_as(weight))
    if routes is None:
        return functional.linear(x, weight[0], bias)
    return expert_twins.expert_matmul(x, weight, routes, bias)


def fp8_matmul(
    x: Rounded, matrix: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """(codes · scales) · weightᵀ + bias, where weight is dequantised"""
    product = x.codes.float() * x.scales[:, None] @ dequantize(matrix, torch.float32)[0].T
    return (product if bias is None else product + bias).to(dtype)
