"""Turns a tile of codes into weights, inside a kernel.

Triton would convert each code by itself, which takes longer than reading it. For 16-bit types a few
lines of PTX therefore decode four codes at a time, with shifts and byte permutations.
"""

import functools

import torch
import triton
import triton.language as tl

from lorafleet.kernels.layout import NF4, Code, QuantizedMatrix

# In these programs $2 holds four bytes, $3 and $4 what is added to their values, and $5 and $6
# their scales. Each leaves two values in `a` and two in `b`, which `gain` makes true.
_FINISH = """
fma.rn.{kind} a, a, gain, $3; fma.rn.{kind} $0, a, $5, none;
fma.rn.{kind} b, b, gain, $4; fma.rn.{kind} $1, b, $6, none;"""
# A nibble in the lowest bits of 128 (or of 1024, in float16) is added to that number.
_INTEGER = """
shr.u32 m, $2, {shift}; and.b32 m, m, 0x0f0f0f0f;
prmt.b32 a, m, {magic}, 0x4140; prmt.b32 b, m, {magic}, 0x4342;"""
# A small float's exponent and mantissa go to the same places in a large one.
_FLOAT = """
shl.b32 m, $2, {shift}; prmt.b32 a, m, 0, 0x1404; prmt.b32 b, m, 0, 0x3424;
shr.u32 m, a, {down}; and.b32 m, m, {bits}; lop3.b32 a, a, 0x80008000, m, 0xea;
shr.u32 m, b, {down}; and.b32 m, m, {bits}; lop3.b32 b, b, 0x80008000, m, 0xea;"""
# prmt picks among eight bytes, so a table of 16 values takes three picks for each half of them.
_TABLE = """
shr.u32 m, $2, {shift}; and.b32 m, m, 0x0f0f0f0f; shr.u32 p, m, 4; or.b32 m, m, p;
prmt.b32 m, m, 0, 0x4420; shr.u32 p, m, 1; lop3.b32 p, p, 0x4444, 0x3210, 0xea;
and.b32 m, m, 0x7777;
prmt.b32 a, {0}, {1}, m; prmt.b32 b, {2}, {3}, m; prmt.b32 low, a, b, p;
prmt.b32 a, {4}, {5}, m; prmt.b32 b, {6}, {7}, m; prmt.b32 m, a, b, p;
prmt.b32 a, low, m, 0x5140; prmt.b32 b, low, m, 0x7362;"""
_FP8_FOLD = tl.constexpr(256)  # FP8's scales are raised by this, or float16 would lose their bits


def decoder(matrix: QuantizedMatrix, dtype: torch.dtype) -> tuple[str, str]:
    """Returns the programs for the two runs of a block. Where they are empty, a table is read."""
    device = matrix.codes.device
    if device.type == "cpu" or dtype.itemsize > 2:
        return "", ""
    return program(matrix.code, dtype, False), program(matrix.code, dtype, True)


@functools.cache
def program(code: Code, dtype: torch.dtype, high: bool) -> str:
    brain, gain = dtype == torch.bfloat16, 1.0
    if code == "int4":
        body = _INTEGER.format(shift=4 * high, magic=0x43434343 if brain else 0x64646464)
    elif code == "nf4":
        halves = torch.tensor(NF4, dtype=dtype).view(torch.uint8).view(16, 2).T.contiguous()
        body = _TABLE.format(*halves.view(torch.uint32).flatten().tolist(), shift=4 * high)
    else:
        exponent, width = (4, 7) if code == "fp8" else (2, 3)
        down = (8 if brain else 5) - exponent
        bits = ((1 << width) - 1 << 15 - width - down) * 0x10001
        gain = 2.0 ** ((128 if brain else 16) - (1 << exponent - 1))
        gain /= _FP8_FOLD.value if code == "fp8" else 1
        body = _FLOAT.format(shift=4 * (code == "e2m1" and not high), down=down, bits=bits)
    twice = torch.tensor([gain, gain], dtype=dtype).view(torch.uint32).item()
    start = (
        f".reg .b32 a, b, m, p, low, gain, none; mov.b32 gain, {twice}; mov.b32 none, 0x80008000;"
    )
    return f"{{ {start}{body}{_FINISH.format(kind='bf16x2' if brain else 'f16x2')} }}"


@triton.jit
def decode(
    codes: tl.tensor, scale: tl.tensor, zero: tl.tensor, table: tl.tensor, CODE: tl.constexpr,
    HIGH: tl.constexpr, PROGRAM: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns (value(codes) - zero) · scale, of the high or the low nibbles where there are two."""
    if PROGRAM == "":
        own = codes if CODE == "fp8" else (codes >> 4 if HIGH else codes & 15)
        weights = ((tl.load(table + own.to(tl.int32)) - zero) * scale).to(DTYPE)
    else:
        if CODE == "int4":
            zero += 128.0 if tl.bfloat16 == DTYPE else 1024.0
        if CODE == "fp8":
            scale *= _FP8_FOLD
        shift, scale = (-zero).to(DTYPE), scale.to(DTYPE)
        weights = tl.inline_asm_elementwise(
            PROGRAM, "=r,=r,r,r,r,r,r", [codes, shift, scale], scale.dtype, True, 4
        )
    return weights
