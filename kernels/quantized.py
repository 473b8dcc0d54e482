"""Products with quantised weights, a dequantised tile at a time.

quantized_twins.py has the equations.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorafleet.kernels.decoding import decode, decoder
from lorafleet.kernels.experts import most_tiles, tile_of
from lorafleet.kernels.layout import QuantizedMatrix, Routes, cdiv, next_power_of_2
from lorafleet.kernels.split_sum import Splits, store_sum
from lorafleet.kernels.tuning import HOPPER_SHARED_BYTES, shared_bytes

# Past this, dequantising the whole weight once for cuBLAS beats doing so for each tile of rows.
MOST_ROWS = 160


class Launch(NamedTuple):
    height: int  # rows of a tile. With 64, Triton would pass the weights through shared memory
    wide: int  # outputs of a tile
    warps: int
    stages: int
    programs: int  # the inputs are split among about so many


def keeps_codes() -> bool:
    return True


def launch_for(rows: int) -> Launch:
    return Launch(16 if rows <= 16 else 32, 128, 4, 3, 400)


def quantized_matmul(
    x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None = None, routes: Routes | None = None
) -> Tensor:
    experts, outputs, order = len(matrix.codes), matrix.outputs, matrix.order
    if routes is None:
        if order is not None:
            x, order = x.index_select(1, order[0]), None
        if len(x) > MOST_ROWS:
            return functional.linear(x, dequantize(matrix, x.dtype)[0], bias)
    rows = len(routes.order) if routes else len(x)
    tuned = launch_for(cdiv(rows, experts))
    roomy = x.itemsize == 2 and shared_bytes(x.device) >= HOPPER_SHARED_BYTES
    wide, stages = (tuned.wide, tuned.stages) if roomy else (32, 2)
    tiles = (
        cdiv(outputs, wide),
        most_tiles(routes, tuned.height) if routes else cdiv(rows, tuned.height),
    )
    out, blocks = x.new_empty((rows, outputs)), cdiv(matrix.inputs, 2 * matrix.run)
    splits = Splits.of(out, matrix, tiles, blocks, 0 if routes else tuned.programs)
    _matmul[(*tiles, splits.number)](
        out, x.contiguous(), bias, splits.partials, matrix.arrivals, rows, splits.blocks,
        routes and routes.order, routes and routes.counts, order, rows // len(x),
        matrix.codes, matrix.scales, matrix.zeros, matrix.values, matrix.code,
        *decoder(matrix, x.dtype), experts, next_power_of_2(experts), outputs, matrix.inputs,
        matrix.group, matrix.run, tuned.height, wide, num_warps=tuned.warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _scale(
    scales: tl.tensor, expert: tl.tensor, block: tl.tensor, n: tl.tensor, HIGH: tl.constexpr,
    CODE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the scales, or the zeros, of one of a block's runs, in float32.

    Triton reads ahead only what has 32 bits. With any other load in the loop, it would also pass
    the weights through shared memory, one by one.
    """
    if scales is None:
        found = tl.zeros(n.shape, tl.float32)
    elif CODE == "fp8":
        GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
        group = tl.minimum((2 * block + HIGH) * RUN // GROUP, GROUPS - 1)
        found = tl.load(scales + (expert * GROUPS + group) * N + n, n < N, 0.0)
    else:
        pair = (expert * tl.cdiv(K, 2 * RUN) + block) * N + n
        if scales.dtype.element_ty == tl.float32:
            found = tl.load(scales + 2 * pair + HIGH, n < N, 0.0)
        else:
            both = tl.load(scales.to(tl.pointer_type(tl.int32)) + pair, n < N, 0)
            own = (both >> 16 * HIGH).to(tl.int16)
            found = own.to(scales.dtype.element_ty, bitcast=True).to(tl.float32)
    return found


@triton.jit
def _codes(
    codes: tl.tensor, expert: tl.tensor, block: tl.tensor, k: tl.tensor, n: tl.tensor,
    CODE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Loads the bytes that hold a block's two runs. `k` counts within a run."""
    if CODE == "fp8":
        at = block * 2 * RUN + k
        row = codes + (expert * N + n) * K + at
        low, high = (
            tl.load(row, (n < N) & (at < K), 0),
            tl.load(row + RUN, (n < N) & (at + RUN < K), 0),
        )
    else:
        BLOCKS: tl.constexpr = (K + 2 * RUN - 1) // (2 * RUN)
        low = tl.load(codes + ((expert * BLOCKS + block) * N + n) * RUN + k, n < N, 0)
        high = low
    return low, high


@triton.jit
def _inputs(
    x: tl.tensor, live: tl.tensor, order: tl.tensor, expert: tl.tensor, k: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = k if order is None else tl.load(order + expert * K + k, k < K, 0)
    return tl.load(x + columns, live & (k < K), 0.0)


@triton.jit(do_not_specialize=["rows", "blocks"])
def _matmul(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
    rows: tl.tensor, blocks: tl.tensor, pairs: tl.tensor, counts: tl.tensor, order: tl.tensor,
    FAN: tl.constexpr, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor,
    CODE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, E: tl.constexpr,
    E_PADDED: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, HEIGHT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one tile over `blocks` of the inputs. With `pairs`, its rows are one expert's."""
    if pairs is None:
        row = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
        expert, live = tl.zeros((), tl.int64), row < rows
    else:
        found, row, live = tile_of(tl.program_id(1), pairs, counts, E, E_PADDED, HEIGHT)
        if found >= E:
            return
        expert = found.to(tl.int64)
    DTYPE: tl.constexpr = x.dtype.element_ty
    n, k = tl.program_id(0) * WIDE + tl.arange(0, WIDE), tl.arange(0, RUN)
    xs, total = x + (row // FAN).to(tl.int64)[:, None] * K, tl.zeros((HEIGHT, WIDE), tl.float32)
    start = tl.program_id(2) * blocks
    for block in range(start, tl.minimum(start + blocks, tl.cdiv(K, 2 * RUN))):
        both = _codes(codes, expert, block, k[:, None], n[None, :], CODE, N, K, RUN)
        for half in tl.static_range(2):
            first = (2 * block + half) * RUN
            scale = _scale(scales, expert, block, n[None, :], half, CODE, N, K, GROUP, RUN)
            zero = _scale(zeros, expert, block, n[None, :], half, CODE, N, K, GROUP, RUN)
            weights = decode(
                both[half], scale, zero, table, CODE, half, HIGH if half else LOW, DTYPE
            )
            inputs = _inputs(xs, live[:, None], order, expert, first + k[None, :], K)
            total = tl.dot(inputs, weights, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + expert * N + n, (n < N) & (tl.program_id(2) + 0 * n == 0), 0.0)[
            None, :
        ]
    place = row.to(tl.int64)[:, None] * N + n[None, :]
    store_sum(out, partials, arrivals, total, place, live[:, None] & (n < N)[None, :], rows * N)


def dequantize(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    experts, outputs, wide = len(matrix.codes), matrix.outputs, 4096 // matrix.run
    out = matrix.codes.new_empty((experts, outputs, matrix.inputs), dtype=dtype)
    _dequantize[(cdiv(matrix.inputs, 2 * matrix.run), cdiv(outputs, wide), experts)](
        out, matrix.codes, matrix.scales, matrix.zeros, matrix.values, matrix.code,
        *decoder(matrix, dtype), outputs, matrix.inputs, matrix.group, matrix.run, wide,
    )  # fmt: skip
    return out


@triton.jit
def _dequantize(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor,
    CODE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    block, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    n, k = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[:, None], tl.arange(0, RUN)[None, :]
    both = _codes(codes, expert, block, k, n, CODE, N, K, RUN)
    for half in tl.static_range(2):
        first = (2 * block + half) * RUN
        scale = _scale(scales, expert, block, n, half, CODE, N, K, GROUP, RUN)
        zero = _scale(zeros, expert, block, n, half, CODE, N, K, GROUP, RUN)
        weights = decode(both[half], scale, zero, table, CODE, half, HIGH if half else LOW, DTYPE)
        tl.store(out + (expert * N + n) * K + first + k, weights, (n < N) & (first + k < K))
