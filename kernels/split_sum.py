"""Lets several programs share the inputs of one tile, where tiles alone would not fill the card.

Each stores its sum, and the last to arrive adds them up in a fixed order. So no second launch is
needed, and the result is the same every time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet.kernels.layout import QuantizedMatrix, cdiv

_MOST = tl.constexpr(8)


class Splits(NamedTuple):
    number: int
    blocks: int  # of the inputs, for each
    partials: Tensor

    @classmethod
    def of(
        cls,
        out: Tensor,
        matrix: QuantizedMatrix,
        tiles: tuple[int, int],
        blocks: int,
        programs: int,
    ) -> "Splits":
        """Splits the blocks so that the tiles have about so many programs."""
        count = tiles[0] * tiles[1]
        wanted = min(_MOST.value, programs // count) if count <= len(matrix.arrivals) else 1
        each = cdiv(blocks, max(1, wanted))
        splits = cdiv(blocks, each)
        size = splits * out.numel() if splits > 1 else 1
        return cls(splits, each, out.new_empty(size, dtype=torch.float32))


@triton.jit
def store_sum(
    out: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, total: tl.tensor, place: tl.tensor,
    mask: tl.tensor, size: tl.tensor,
) -> None:  # fmt: skip
    """Stores the sum of `total` along the grid's third axis. `size` is that of `out`."""
    splits = tl.num_programs(2)
    if splits == 1:
        tl.store(out + place, total, mask)
    else:
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        tl.store(partials + tl.program_id(2) * size + place, total, mask)
        tl.debug_barrier()  # all of this program's threads have stored before one of them counts
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            whole = tl.zeros(total.shape, tl.float32)
            for split in tl.static_range(_MOST):
                own = mask & (tl.zeros(mask.shape, tl.int32) + splits > split)
                whole += tl.load(partials + split * size + place, own, 0.0, cache_modifier=".cg")
            tl.store(out + place, whole, mask)
            tl.store(counter, 0)
