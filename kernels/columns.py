"""The layout's constants, in the form that a Triton kernel may refer to."""

import triton
import triton.language as tl

from lorafleet.kernels import layout

PAGE = tl.constexpr(layout.PAGE)
COLUMNS = tl.constexpr(layout.COLUMNS)
RANK = tl.constexpr(layout.RANK)
SPLIT = tl.constexpr(layout.SPLIT)
A = tl.constexpr(layout.A)
B = tl.constexpr(layout.B)
GAIN = tl.constexpr(layout.GAIN)
SHIFT = tl.constexpr(layout.SHIFT)
WEIGHT = tl.constexpr(layout.WEIGHT)
ROWS = tl.constexpr(layout.ROWS)
INDEX = tl.constexpr(layout.INDEX)


@triton.jit
def present(offset: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A mask: whether the part exists. The interpreter cannot broadcast a scalar comparison."""
    return offset + tl.zeros(like.shape, tl.int64) >= 0
