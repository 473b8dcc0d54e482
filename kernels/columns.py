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
    """Returns a mask shaped as `like` that says whether an offset of the table is not ABSENT.

    Triton's interpreter cannot broadcast a scalar comparison, hence the zeros.
    """
    return offset + tl.zeros(like.shape, tl.int64) >= 0
