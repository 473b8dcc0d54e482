"""LoRA's second product in Triton, and what may follow it. twins.py states each equation."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels import tuning
from lorafleet.kernels.columns import COLUMNS, GAIN, RANK, SHIFT, B, present
from lorafleet.kernels.fused import activated
from lorafleet.kernels.layout import Activation, Pool, Rows, cdiv

_RANKS = tl.constexpr(tuning.RANKS)
_SILU_WIDE = 64


def expand(
    partials: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
) -> None:
    _, sites, splits, ranks = partials.shape
    tuned = tuning.tuning(len(delta), len(rows.lora_work), rows.dequantizing)
    _expand[(sum(cdiv(width, tuned.wide) for width in widths), len(rows.lora_work))](
        partials, delta, pool.values, pool.table[:, site], pool.table.stride(0), rows.lora_work,
        sites, splits, ranks, *(*widths, 0, 0)[:3], tuned.wide, rows.lora_height,
        num_warps=tuned.expand_warps, num_stages=tuned.expand_stages,
    )  # fmt: skip


@triton.jit
def _columns(
    block: tl.tensor, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Locates a block among up to three sites: its site, that site's width and start, columns."""
    BLOCKS0: tl.constexpr = (N0 + WIDE - 1) // WIDE
    BLOCKS1: tl.constexpr = (N1 + WIDE - 1) // WIDE
    second, third = (block >= BLOCKS0).to(tl.int32), (block >= BLOCKS0 + BLOCKS1).to(tl.int32)
    width = N0 + second * (N1 - N0) + third * (N2 - N1)
    n = (block - second * BLOCKS0 - third * BLOCKS1) * WIDE + tl.arange(0, WIDE)
    return second + third, width, second * N0 + third * N1, n


@triton.jit
def _delta(
    partials: tl.tensor, live: tl.tensor, values: tl.tensor, entry: tl.tensor, width: tl.tensor,
    n: tl.tensor, SPLITS: tl.constexpr, RANKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the columns n of one site's delta. `partials` points to each row's, for that site."""
    rank = tl.load(entry + RANK).to(tl.int32)
    b = values + tl.multiple_of(tl.load(entry + B), 16)
    total = tl.zeros((live.shape[0], n.shape[1]), tl.float32)
    for first in range(0, rank, _RANKS):
        r = first + tl.arange(0, _RANKS)
        factors = tl.load(b + r[:, None] * width + n, (r[:, None] < rank) & (n < width), 0.0)
        low = tl.zeros((live.shape[0], _RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            low += tl.load(partials + split * RANKS + r[None, :], live, 0.0)
        total = tl.dot(low.to(factors.dtype), factors, total, input_precision="ieee")
    return total


@triton.jit
def _expand(
    partials: tl.tensor, delta: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor,
    work: tl.tensor, SITES: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    item = work + 3 * tl.program_id(1)
    first, count, slot = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if count == 0:
        return
    site, width, start, columns = _columns(tl.program_id(0), N0, N1, N2, WIDE)
    m, n = tl.arange(0, HEIGHT)[:, None], columns[None, :]
    own = partials + ((first + m) * SITES + site) * SPLITS * RANKS
    entry = table + slot * stride + site * COLUMNS
    total = _delta(own, m < count, values, entry, width, n, SPLITS, RANKS)
    place = (first + m).to(tl.int64) * (N0 + N1 + N2) + start + n
    tl.store(delta + place, total, (m < count) & (n < width))


def expand_silu(
    partials: Tensor,
    gate_up: Tensor,
    rows: Rows,
    pool: Pool,
    site: int,
    activation: Activation = "silu",
) -> Tensor:
    _, _, splits, ranks = partials.shape
    inner = gate_up.shape[1] // 2
    out = gate_up.new_empty((len(gate_up), inner))
    _expand_silu[(cdiv(inner, _SILU_WIDE), len(rows.lora_work))](
        partials, gate_up, out, pool.values, pool.table[:, site], pool.table.stride(0),
        rows.lora_work, splits, ranks, inner, _SILU_WIDE, rows.lora_height, activation,
        num_stages=1,
    )  # fmt: skip
    return out


@triton.jit
def _expand_silu(
    partials: tl.tensor, gate_up: tl.tensor, out: tl.tensor, values: tl.tensor, table: tl.tensor,
    stride: tl.tensor, work: tl.tensor, SPLITS: tl.constexpr, RANKS: tl.constexpr,
    N: tl.constexpr, WIDE: tl.constexpr, HEIGHT: tl.constexpr, KIND: tl.constexpr,
) -> None:  # fmt: skip
    item = work + 3 * tl.program_id(1)
    first, count, slot = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if count == 0:
        return
    m, n = tl.arange(0, HEIGHT)[:, None], tl.program_id(0) * WIDE + tl.arange(0, WIDE)[None, :]
    row, live, entry = (first + m).to(tl.int64), m < count, table + slot * stride
    gate = tl.load(gate_up + row * 2 * N + n, live & (n < N), 0.0)
    up = tl.load(gate_up + row * 2 * N + N + n, live & (n < N), 0.0)
    own = partials + row * 2 * SPLITS * RANKS
    gate += _delta(own, live, values, entry, N, n, SPLITS, RANKS)
    up += _delta(own + SPLITS * RANKS, live, values, entry + COLUMNS, N, n, SPLITS, RANKS)
    tl.store(out + row * N + n, activated(gate, KIND) * up, live & (n < N))


def rescale(
    y: Tensor, delta: Tensor, rows: Rows, pool: Pool, site: int, widths: Sequence[int]
) -> None:
    _rescale[(len(y), sum(cdiv(width, 1024) for width in widths))](
        y, delta, pool.floats, pool.table[:, site], pool.table.stride(0), rows.slots,
        *(*widths, 0, 0)[:3], 1024,
    )  # fmt: skip


@triton.jit
def _rescale(
    y: tl.tensor, delta: tl.tensor, floats: tl.tensor, table: tl.tensor, stride: tl.tensor,
    slots: tl.tensor, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    site, width, start, n = _columns(tl.program_id(1), N0, N1, N2, WIDE)
    entry = table + tl.load(slots + row) * stride + site * COLUMNS
    gain, shift, inside = tl.load(entry + GAIN), tl.load(entry + SHIFT), n < width
    place = row.to(tl.int64) * (N0 + N1 + N2) + start + n
    total = tl.load(y + place, inside).to(tl.float32) + tl.load(delta + place, inside)
    total *= tl.load(floats + gain + n, inside & present(gain, n), 1.0)
    total += tl.load(floats + shift + n, inside & present(shift, n), 0.0)
    tl.store(y + place, total, inside)
