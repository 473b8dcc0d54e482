"""The packed form holds an adapter as the very bytes of a slot, in the model's order of sites.

A stage's share is therefore one run of weights.bin, and loading it is one read and one copy.
"""

import math
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Literal

import msgspec
import torch
import xxhash

from lorafleet.registry import limits
from lorafleet.registry.models.sites import Site

MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
ALIGNMENT = 256
_RESERVE_STEP = 32 << 20

Part = Literal["a", "b", "gain", "shift", "weight", "rows", "index"]


class PackedPart(msgspec.Struct, array_like=True):
    """A PackedPart locates one tensor of a site, such as its `a` or its `gain`."""

    offset: int  # in bytes, from the start of its site
    shape: tuple[int, ...]


class PackedSite(msgspec.Struct, array_like=True):
    """A PackedSite locates all of one site's tensors in weights.bin, and holds their checksum."""

    path: str
    layer: int
    offset: int
    size: int
    checksum: str
    parts: dict[Part, PackedPart]

    @property
    def rank(self) -> int:
        return self.parts["b"].shape[-2] if "b" in self.parts else 0

    @property
    def split(self) -> int:
        """The number of rows from an expert's A for gate to its A for up, or 0 if they have one."""
        a = self.parts.get("a")
        return a.shape[1] - self.rank if a and len(a.shape) == 3 else 0


class Manifest(msgspec.Struct):
    """The Manifest lists what weights.bin holds, and the upload and deployment it was made for."""

    digest: str
    fingerprint: str
    vocab: int
    sites: list[PackedSite]


def part_dtype(part: Part, dtype: torch.dtype) -> torch.dtype:
    return {"gain": torch.float32, "shift": torch.float32, "index": torch.int32}.get(part, dtype)


def part_shapes(
    site: Site, rank: int, vocab: int, rows: int, halves: int
) -> dict[Part, tuple[int, ...]]:
    """Returns the shape of every tensor that a site can hold.

    Slot pools are sized by it and loads are checked against it, so that the two cannot disagree.
    `rows` counts trained tokens, or a classifier's labels.
    """
    if site.kind == "norm":
        return dict.fromkeys(("weight", "shift") if site.bias else ("weight",), (site.outputs,))
    if site.kind == "score":
        return {"weight": (min(rows, site.outputs), site.inputs)}
    if site.experts:
        return {
            "a": (site.experts, halves * rank, site.inputs),
            "b": (site.experts, rank, site.outputs),
        }
    outputs = vocab if site.kind == "head" else site.outputs
    shapes: dict[Part, tuple[int, ...]] = {"b": (rank, outputs), "gain": (outputs,)}
    if site.kind == "embedding":
        if site.is_end:
            shapes["weight"] = (vocab, outputs)
        else:  # the table of per-layer inputs is never resized, and too large to replace
            vocab, rows = site.inputs, min(rows, limits.TOKEN_ROWS)
        return shapes | {"a": (vocab, rank), "rows": (rows, outputs), "index": (vocab,)}
    shapes |= {"a": (rank, site.inputs), "shift": (outputs,)}
    if site.kind == "head":
        shapes |= {"weight": (vocab, site.inputs), "rows": (rows, site.inputs), "index": (rows,)}
    return shapes


def part_bytes(part: Part, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """Returns the size of a tensor in the packed form, rounded up to the alignment."""
    size = math.prod(shape) * part_dtype(part, dtype).itemsize
    return size + -size % ALIGNMENT


def checksum(values: memoryview, parts: dict[Part, PackedPart]) -> str:
    """Hashes a site's bytes and its layout, since the same bytes in another shape act otherwise."""
    digest = xxhash.xxh3_128(msgspec.json.encode(parts))
    digest.update(values)
    return digest.hexdigest()


def arrangement(sites: list[PackedSite], vocab: int) -> bytes:
    """Returns all that a manifest says but its checksums. Adapters trained alike have the same."""
    places = [(site.path, site.layer, site.offset, site.size, site.parts) for site in sites]
    return msgspec.msgpack.encode((vocab, places))


class PackedWriter:
    """A PackedWriter appends sites to weights.bin, and collects their entries for the manifest.

    It reserves disk space as the file grows, because the upload's size is no bound: a LoRA on a few
    experts is packed with zeros for all the others.
    """

    def __init__(self, folder: Path, reserve: Callable[[int], None]) -> None:
        self._reserve, self._room = reserve, 0
        self.sites: list[PackedSite] = []
        self._file = (folder / WEIGHTS).open("wb")

    def __enter__(self) -> "PackedWriter":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._file.close()

    def add(self, site: Site, tensors: dict[Part, torch.Tensor]) -> None:
        parts, size = {}, 0
        for part, tensor in tensors.items():
            parts[part] = PackedPart(size, tuple(tensor.shape))
            size += part_bytes(part, parts[part].shape, tensor.dtype)
        if size > self._room:
            self._room = max(size, _RESERVE_STEP)
            self._reserve(self._room)
        self._room -= size
        block = torch.zeros(size, dtype=torch.uint8)
        for part, tensor in tensors.items():
            block[parts[part].offset :][: tensor.nbytes] = tensor.flatten().view(torch.uint8)
        values, offset = block.numpy().data, self._file.tell()
        self._file.write(values)
        self.sites.append(
            PackedSite(site.path, site.layer, offset, size, checksum(values, parts), parts)
        )
