"""The layout's constants, in the form that a Triton kernel may refer to."""

import triton.language as tl

from lorafleet.kernels import layout

PAGE = tl.constexpr(layout.PAGE)
COLUMNS = tl.constexpr(layout.COLUMNS)
RANK = tl.constexpr(layout.RANK)
A = tl.constexpr(layout.A)
B = tl.constexpr(layout.B)
GAIN = tl.constexpr(layout.GAIN)
SHIFT = tl.constexpr(layout.SHIFT)
WEIGHT = tl.constexpr(layout.WEIGHT)
ROWS = tl.constexpr(layout.ROWS)
INDEX = tl.constexpr(layout.INDEX)
