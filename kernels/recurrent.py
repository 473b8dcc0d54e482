"""What the delta-net and Mamba-2 have in common in Triton: the convolution, and a head's state.

A sequence's tokens depend on each other, so one program walks a whole chunk. recurrent_twins.py
states the equations.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.fused import load_sum
from lorafleet.kernels.layout import Rows, cdiv, next_power_of_2

# A graph has room for hundreds of chunks and seldom gets more than a few. So only this many have
# programs of their own, which then take the further ones in turn.
CHUNKS_AT_ONCE = 8


def convolve(
    x: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    tails: Tensor,
    rows: Rows,
    bias: Tensor | None = None,
) -> Tensor:
    assert rows.chunk_work is not None
    out, (channels, width) = x.new_empty(x.shape), weight.shape
    for work, programs, height, wide in (
        (rows.decode_work, len(rows.decode_work), 1, 512),
        (rows.chunk_work, min(len(rows.chunk_work), CHUNKS_AT_ONCE), 32, 64),
    ):
        if programs:
            _convolve[(cdiv(channels, wide), programs)](
                out, x, delta, weight, bias, tails, tails.stride(0), work, len(work),
                rows.positions, rows.lanes, x.stride(0), channels, width,
                next_power_of_2(width - 1), height, wide,
            )  # fmt: skip
    return out


@triton.jit
def _input(
    x: tl.tensor, delta: tl.tensor, tail: tl.tensor, first: tl.tensor, t: tl.tensor, c: tl.tensor,
    live: tl.tensor, position: tl.tensor, ROW: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a chunk's input t. Earlier ones are in the tail, or are zero before position 0."""
    own = load_sum(x, delta, (first + t).to(tl.int64) * ROW + c, live & (t >= 0))
    earlier = live & (t < 0) & (position + t >= 0)
    return own + tl.load(tail + (t + WIDTH - 1) * C + c, earlier, 0.0)


@triton.jit(do_not_specialize=["items"])
def _convolve(
    out: tl.tensor, x: tl.tensor, delta: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    tails: tl.tensor, stride: tl.tensor, work: tl.tensor, items: tl.tensor, positions: tl.tensor,
    lanes: tl.tensor, ROW: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr,
    HEIGHT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    c, item = tl.program_id(0) * WIDE + tl.arange(0, WIDE)[None, :], tl.program_id(1)
    count = tl.load(work + 2 * item + 1)
    while count > 0:
        first = tl.load(work + 2 * item)
        position = tl.load(positions + first)
        tail = tails + tl.load(lanes + first).to(tl.int64) * stride
        for start in range(0, count, HEIGHT):
            t = start + tl.arange(0, HEIGHT)[:, None]
            live, total = (t < count) & (c < C), tl.zeros((HEIGHT, WIDE), tl.float32)
            for j in tl.static_range(WIDTH):
                at = t - WIDTH + 1 + j
                seen = _input(x, delta, tail, first, at, c, live, position, ROW, C, WIDTH)
                total += seen * tl.load(weight + c * WIDTH + j, c < C, 0.0)
            if bias is not None:
                total += tl.load(bias + c, c < C, 0.0)
            tl.store(out + (first + t).to(tl.int64) * C + c, total * tl.sigmoid(total), live)
        n = tl.arange(0, KEPT)[:, None]
        kept = (n < WIDTH - 1) & (c < C)
        ending = count - WIDTH + 1 + n
        last = _input(x, delta, tail, first, ending, c, kept, position, ROW, C, WIDTH)
        tl.debug_barrier()  # every thread has read the old tail
        tl.store(tail + n * C + c, last, kept)
        item += tl.num_programs(1)
        count = tl.load(work + 2 * item + 1, item < items, 0)


@triton.jit
def load_state(
    states: tl.tensor, stride: tl.tensor, positions: tl.tensor, lanes: tl.tensor, first: tl.tensor,
    n: tl.tensor, K: tl.constexpr, PADDED: tl.constexpr, V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the columns n of a head's state, where they lie, and which of them exist."""
    d = tl.arange(0, PADDED)[:, None]
    place = (
        states + tl.load(lanes + first).to(tl.int64) * stride + (tl.program_id(1) * K + d) * V + n
    )
    begun = tl.load(positions + first) + 0 * d > 0
    return tl.load(place, (d < K) & (n < V) & begun, 0.0), place, (d < K) & (n < V)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Returns ln(1 + exp(x)). Where the sum would round a small term away, a series takes over."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 1e-2, series, tl.log(1 + small))


@triton.jit
def decays(fade: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Given a column of each token's ln(decay), returns its running sum, and D.

    D[t, s] is the decay from token s to token t, or 0 where s is the later one.
    """
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, HEIGHT)[None, :]
    # Triton 3.6 miscompiles tl.cumsum of a single column.
    since = tl.sum(tl.where(i >= j, tl.trans(fade), 0.0), 1)[:, None]
    return since, tl.exp(tl.where(i >= j, since - tl.trans(since), float("-inf")))
