"""The Triton kernels that only latent attention needs. latent_twins.py states their equations."""

import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.columns import PAGE, RANK, A, B
from lorafleet.kernels.layout import Pool, Rows, next_power_of_2


def latent_store(
    q: Tensor,
    kv: Tensor,
    compressed: Tensor,
    rotations: Tensor,
    cache: Tensor,
    rows: Rows,
    interleaved: bool,
) -> Tensor:
    (tokens, heads, width), rank, half = q.shape, compressed.shape[1], rotations.shape[2]
    out = q.new_empty((tokens, heads, 2 * half))
    _store[(tokens,)](
        out, cache, q, kv, compressed, rotations,
        rows.positions, rows.lanes, rows.pages, rows.pages.stride(0),
        heads, next_power_of_2(heads), width, rank, next_power_of_2(rank),
        half, next_power_of_2(half), interleaved,
    )  # fmt: skip
    return out


@triton.jit
def _store(
    out: tl.tensor, cache: tl.tensor, q: tl.tensor, kv: tl.tensor, compressed: tl.tensor,
    rotations: tl.tensor, positions: tl.tensor, lanes: tl.tensor, pages: tl.tensor,
    pages_stride: tl.tensor, HEADS: tl.constexpr, HEADS_PADDED: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, C_PADDED: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    row, n, c = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :], tl.arange(0, C_PADDED)
    cos = tl.load(rotations + row * 2 * HALF + n, n < HALF, 0.0)
    sin = tl.load(rotations + row * 2 * HALF + HALF + n, n < HALF, 0.0)
    first = 2 * n if INTERLEAVED else n
    second = first + 1 if INTERLEAVED else n + HALF

    head = tl.arange(0, HEADS_PADDED)[:, None]
    source, inside = q + (row * HEADS + head + 1) * WIDTH - 2 * HALF, (head < HEADS) & (n < HALF)
    low, high = tl.load(source + first, inside, 0.0), tl.load(source + second, inside, 0.0)
    target = out + (row * HEADS + head) * 2 * HALF + n
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)

    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(lanes + row) * pages_stride + position // PAGE).to(tl.int64)
    place, key = (
        cache + (page * PAGE + position % PAGE) * (C + 2 * HALF),
        kv + row * (C + 2 * HALF) + C,
    )
    key_low, key_high = tl.load(key + first, n < HALF, 0.0), tl.load(key + second, n < HALF, 0.0)
    tl.store(place + c, tl.load(compressed + row * C + c, c < C).to(tl.float32), c < C)
    tl.store(place + C + n, key_low * cos - key_high * sin, n < HALF)
    tl.store(place + C + HALF + n, key_high * cos + key_low * sin, n < HALF)


def absorbed_lora(
    x: Tensor, out: Tensor, rows: Rows, pool: Pool, site: int, span: int, keys: bool
) -> None:
    _, heads, inputs = x.shape
    outputs = out.shape[2]
    _absorbed[(len(rows.lora_work), heads, rows.lora_height // 16)](
        out, x, pool.values, pool.table[:, site], pool.table.stride(0), rows.lora_work,
        heads, span, inputs, max(16, next_power_of_2(inputs)),
        outputs, max(16, next_power_of_2(outputs)), keys, num_stages=1,
    )  # fmt: skip


@triton.jit
def _absorbed(
    out: tl.tensor, x: tl.tensor, values: tl.tensor, table: tl.tensor, stride: tl.tensor,
    work: tl.tensor, HEADS: tl.constexpr, SPAN: tl.constexpr, K: tl.constexpr,
    K_PADDED: tl.constexpr, N: tl.constexpr, N_PADDED: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    item, head = work + 3 * tl.program_id(0), tl.program_id(1)
    entry = table + tl.load(item + 2) * stride
    rank = tl.load(entry + RANK).to(tl.int32)
    skipped = 16 * tl.program_id(2)
    count = tl.load(item + 1) - skipped
    if (rank == 0) | (count <= 0):
        return
    m, k, n = (
        tl.arange(0, 16)[:, None],
        tl.arange(0, K_PADDED)[None, :],
        tl.arange(0, N_PADDED)[None, :],
    )
    row, live = (tl.load(item) + skipped + m).to(tl.int64) * HEADS + head, m < count
    a = values + tl.multiple_of(tl.load(entry + A), 16)
    b = values + tl.multiple_of(tl.load(entry + B), 16) + head * SPAN
    inputs = tl.load(x + row * K + k, live & (k < K), 0.0)
    total = tl.load(out + row * N + n, live & (n < N), 0.0).to(tl.float32)
    for first in range(0, rank, 16):
        r = first + m
        if KEYS:
            inner, outer = b + r * HEADS * SPAN + k, a + r * N + n
        else:
            inner, outer = a + r * K + k, b + r * HEADS * SPAN + SPAN - N + n
        factors = tl.load(inner, (r < rank) & (k < K), 0.0)
        low = tl.dot(inputs, tl.trans(factors), input_precision="ieee").to(inputs.dtype)
        total = tl.dot(
            low, tl.load(outer, (r < rank) & (n < N), 0.0), total, input_precision="ieee"
        )
    tl.store(out + row * N + n, total, live & (n < N))
