"""The embedding in Triton, with each row's own adapter. twins.py states its equation."""

import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.columns import GAIN, INDEX, RANK, ROWS, WEIGHT, A, B, present
from lorafleet.kernels.layout import Pool, Rows, cdiv


def embed(weight: Tensor, latest: Tensor, rows: Rows, pool: Pool, site: int) -> Tensor:
    hidden = weight.shape[1]
    out = weight.new_empty((len(rows.tokens), hidden))
    _embed[(len(out), cdiv(hidden, 512))](
        out, weight, latest, rows.tokens, rows.lanes, rows.slots,
        pool.values, pool.floats, pool.ints, pool.table[:, site], pool.table.stride(0), hidden, 512,
    )  # fmt: skip
    return out


@triton.jit
def _embed(
    out: tl.tensor, weight: tl.tensor, latest: tl.tensor, tokens: tl.tensor, lanes: tl.tensor,
    slots: tl.tensor, values: tl.tensor, floats: tl.tensor, ints: tl.tensor, table: tl.tensor,
    stride: tl.tensor, H: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0), tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    token = tl.load(tokens + row)
    token = tl.where(token < 0, tl.load(latest + tl.load(lanes + row)), token).to(tl.int64)
    entry = table + tl.load(slots + row) * stride
    saved, lookup, gain = tl.load(entry + WEIGHT), tl.load(entry + INDEX), tl.load(entry + GAIN)
    index = tl.load(ints + lookup + token, lookup >= 0, -1).to(tl.int64)
    own = present(index, n) | present(saved, n)
    start = tl.where(index >= 0, tl.load(entry + ROWS) + index * H, saved + token * H)
    replaced = tl.load(values + start + n, (n < H) & own, 0.0)
    base = tl.load(weight + token * H + n, (n < H) & ~own, 0.0)
    total = tl.where(own, replaced, base).to(tl.float32)
    rank = tl.load(entry + RANK).to(tl.int32)
    a, b = values + tl.load(entry + A) + token * rank, values + tl.load(entry + B) + n
    for r in range(rank):
        total += tl.load(a + r).to(tl.float32) * tl.load(b + r * H, n < H, 0.0).to(tl.float32)
    total *= tl.load(floats + gain + n, (n < H) & present(gain, n), 1.0)
    tl.store(out + row.to(tl.int64) * H + n, total, n < H)
