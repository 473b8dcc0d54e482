"""Lists the tensors in the base's safetensors files, and reads one whole or a block at a time."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lorafleet.registry.errors import SetupError
from lorafleet.registry.limits import MIB

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BLOCK_BYTES = 16 * MIB


@dataclass(frozen=True)
class Header:
    """One tensor of a file. `start` and `size` place its bytes there."""

    shard: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    start: int
    size: int

    def read(self) -> Tensor:
        with safe_open(self.shard, "pt", backend="pread") as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor

    def blocks(self, rows: slice | None = None, whole_rows: bool = False) -> Iterator[Tensor]:
        """Yields the bytes of the tensor, or of some `rows` of its first axis, in order.

        safetensors can slice a tensor too, but it reads all of it, or maps the file, to do so.
        """
        row = self.size // self.shape[0] if rows or whole_rows else 1
        first, last = (rows.start * row, rows.stop * row) if rows else (0, self.size)
        step = max(1, BLOCK_BYTES // row) * row
        with self.shard.open("rb") as file:
            file.seek(self.start + first)
            for at in range(first, last, step):
                block = torch.empty(min(step, last - at), dtype=torch.uint8)
                if file.readinto(block.numpy().data) < len(block):
                    raise SetupError(f"{self.shard} ends in the middle of {self.key}.")
                yield block


def read_headers(shards: Iterable[Path]) -> dict[str, Header]:
    """Returns every tensor of these files, by its key."""
    headers = {}
    for shard in shards:
        # safetensors checks the whole header, but does not tell where a tensor lies.
        with safe_open(shard, "pt", backend="pread") as checked, shard.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
            for key in checked.keys():  # noqa: SIM118 (not a mapping)
                own, (first, last) = entries[key], entries[key]["data_offsets"]
                place = 8 + length + first, last - first
                headers[key] = Header(shard, key, tuple(own["shape"]), own["dtype"], *place)
    return headers
