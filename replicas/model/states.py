"""The recurrent states of a stage's layers: one for each lane, and snapshots of some prefixes."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lorafleet.registry.models.blocks import Block, Shape


def state_bytes(blocks: Mapping[str, Block]) -> int:
    """Returns what one request's state takes in these blocks."""
    return 4 * sum(_room(shape) for block in blocks.values() for shape in block.state_shapes())


class States:
    """One row of float32 holds a request's state in all layers, so one copy saves or restores it.

    The lanes come first. Snapshot n follows at `lanes + n`, where 0 is the padding's spare lane.
    """

    def __init__(
        self, blocks: Mapping[str, Block], lanes: int, snapshots: int, device: torch.device
    ) -> None:
        self._lanes, used = lanes, 0
        size = (lanes + 1 + snapshots, state_bytes(blocks) // 4)
        self.rows = torch.empty(size, dtype=torch.float32, device=device)
        self.of_block: dict[str, list[Tensor]] = {path: [] for path in blocks}
        for path, block in blocks.items():
            for shape in block.state_shapes():
                columns = self.rows[:, used : used + math.prod(shape)]
                self.of_block[path].append(columns.unflatten(1, shape))
                used += _room(shape)

    def restore(self, lane: int, snapshot: int) -> None:
        self.rows[lane] = self.rows[self._lanes + snapshot]

    def save(self, lane: int, snapshot: int) -> None:
        self.rows[self._lanes + snapshot] = self.rows[lane]


def _room(shape: Shape) -> int:
    """Rounds up, because Triton compiles a kernel again for another alignment."""
    return -(-math.prod(shape) // 16) * 16
