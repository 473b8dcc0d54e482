"""The hashes of the base's weights: one that identifies the base, and one to check each weight by.

Catalogues hold the identity, so what is hashed, and in which order, must never change.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from lorafleet.registry.errors import SetupError


class OtherWeights(SetupError):
    """A weight that was read is not the one that the start hashed."""


@dataclass(frozen=True)
class Checksums:
    """What hashing a checkpoint gave."""

    identity: str
    weights: dict[str, int]  # by name

    @classmethod
    def of(cls, digests: Mapping[str, bytes]) -> "Checksums":
        """Gathers the digest of each weight."""
        identity = xxhash.xxh3_128_hexdigest(b"".join(digests[name] for name in sorted(digests)))
        return cls(identity, {name: xxhash.xxh3_64_intdigest(own) for name, own in digests.items()})

    def agree(self, name: str, digest: bytes) -> bool:
        return self.weights[name] == xxhash.xxh3_64_intdigest(digest)


class WeightHash:
    """Hashes one weight from its stored tensors, each of which may come in several blocks.

    A plain weight has a `dtype`, and is hashed as the one tensor that its pieces make. A quantised
    one has a digest for each of its tensors.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._hashes = [xxhash.xxh3_128()] if dtype else []

    def add(self, blocks: Iterable[Tensor]) -> None:
        """Takes the next stored tensor."""
        if self._dtype is None:
            self._hashes.append(xxhash.xxh3_128())
        for block in blocks:
            values = block.to(self._dtype or block.dtype).flatten()
            self._hashes[-1].update(values.view(torch.uint8).numpy().data)

    def digest(self) -> bytes:
        return b"".join(own.digest() for own in self._hashes)
