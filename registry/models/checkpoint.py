"""Finds each of the base's weights in its safetensors files, whatever names and form they have."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lorafleet.registry.errors import SetupError, some
from lorafleet.registry.models.checkpoint_names import BOTH, Piece, split_expert, todays_path
from lorafleet.registry.models.checksums import Checksums, OtherWeights, WeightHash
from lorafleet.registry.models.quantization.formats import Format, Fp8, Shape
from lorafleet.registry.models.quantization.quantized import Quantized, concatenate, stack
from lorafleet.registry.models.sites import HEAD, list_sites, sliced_modules, whole_module
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.registry.models.tensor_files import FLOATS, Header, read_headers

log = logging.getLogger(__name__)

# Scales that were calibrated for rounding activations and the KV cache.
_CALIBRATED = (
    "input_scale", "activation_scale", ".input_global_scale", ".input_zero_point", ".q_scale",
    ".k_scale", ".v_scale", ".kv_scale",
)  # fmt: skip


@dataclass(frozen=True)
class _Stored:
    """A weight, or one expert's piece of it, and what turns it into the decoder's layout."""

    parts: Mapping[str, Header]  # by the suffixes of its format; a plain weight has only ""
    shape: Shape
    format: Format | None = None
    transposed: bool = False
    rows: slice | None = None
    halves: int = 1  # 2 if the outputs are gate and up by turns

    def read(self, device: torch.device, hashed: WeightHash | None) -> Tensor | Quantized:
        parts = {}
        for suffix, own in sorted(self.parts.items()):
            tensor = own.read() if self.format else self._arrange(self._turn(own.read()))
            if hashed:
                hashed.add([tensor])
            parts[suffix] = (self._turn(tensor) if self.format else tensor).to(device)
        return self.format.read(parts).by_rows(self._arrange) if self.format else parts[""]

    def blocks(self, suffix: str) -> Iterator[Tensor]:
        """Yields, a block at a time, what `read` hashes of one part."""
        own = self.parts[suffix]
        if self.format:
            return own.blocks()
        if self.rows and self.rows.step:  # of one expert, which is small
            return iter([self._arrange(own.read())])
        moved = self.transposed or self.halves == 2
        blocks = (block.view(FLOATS[own.dtype]) for block in own.blocks(self.rows, moved))
        if not moved:
            return blocks
        return (self._arrange(self._turn(block.view(-1, *own.shape[1:]))) for block in blocks)

    def _turn(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.transposed and tensor.dim() == 3 else tensor

    def _arrange(self, tensor: Tensor) -> Tensor:
        tensor = tensor[self.rows] if self.rows else tensor
        return (side_by_side(tensor, 1) if self.halves == 2 else tensor).contiguous()


_Pieces = dict[Piece | None, _Stored]


class Checkpoint:
    """Says where each weight lies, whole or expert by expert. Opening it checks all the shapes.

    Given the `checksums` that these files should have, it checks each weight as it reads it.
    """

    def __init__(
        self,
        spec: ModelSpec,
        shapes: Mapping[str, Shape],
        shards: Iterable[Path],
        name: str,
        checksums: Checksums | None = None,
    ) -> None:
        self._spec, self._shapes, self._name = spec, shapes, name
        self.checksums = checksums
        self._stored: dict[str, _Pieces] = {}
        for key, stored in self._weights_among(read_headers(shards)):
            if located := self._locate(key):
                self._stored.setdefault(located[0], {})[located[1]] = stored
        self._drop_copies()
        self._orient_experts()
        self._part_experts()
        self._slice()
        self._check()

    def read(self, name: str, device: torch.device) -> Tensor | Quantized:
        hashed = self._new_hash(name) if self.checksums else None
        try:
            weight = self._join(self._stored[name], self._shapes[name], device, hashed)
        except (KeyError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not self.format_of(name):
                raise
            why = f"its tensor {error} is missing" if isinstance(error, KeyError) else error
            raise SetupError(f"Cannot read the quantised {name} of {self._name}: {why}.") from error
        if self.checksums and hashed and not self.checksums.agree(name, hashed.digest()):
            shard = next(self._headers_of(name)).shard
            raise OtherWeights(
                f"{name} in {shard} is not the weight that {self._name} had when it was hashed. "
                "Every machine must have the same files, and they must not change while they are "
                "served. Restore them, or start again to hash them anew."
            )
        return weight

    def digest(self, name: str) -> bytes:
        """Hashes a weight in bounded memory, however large it is."""
        hashed = self._new_hash(name)
        for _, stored in sorted(self._stored[name].items()):
            for suffix in sorted(stored.parts):
                hashed.add(stored.blocks(suffix))
        return hashed.digest()

    def format_of(self, name: str) -> Format | None:
        return next(iter(self._stored[name].values())).format

    def _headers_of(self, name: str) -> Iterator[Header]:
        return (own for stored in self._stored[name].values() for own in stored.parts.values())

    def _new_hash(self, name: str) -> WeightHash:
        if self.format_of(name):
            return WeightHash(None)
        dtypes = {FLOATS[own.dtype] for own in self._headers_of(name)}
        return WeightHash(functools.reduce(torch.promote_types, dtypes))

    @staticmethod
    def _join(
        pieces: _Pieces, shape: Shape, device: torch.device, hashed: WeightHash | None
    ) -> Tensor | Quantized:
        if None in pieces:
            return pieces[None].read(device, hashed)
        parts = [pieces[piece].read(device, hashed) for piece in sorted(filter(None, pieces))]
        quantized = [part for part in parts if isinstance(part, Quantized)]
        if not quantized:
            return torch.cat([part for part in parts if isinstance(part, Tensor)]).view(shape)
        halves = len(parts) // shape[0]
        return stack([concatenate(quantized[i : i + halves]) for i in range(0, len(parts), halves)])

    def _weights_among(self, headers: dict[str, Header]) -> Iterator[tuple[str, _Stored]]:
        """Gathers the tensors of each quantised weight under its name. The rest are plain."""
        scheme = self._spec.quantization
        # Those that a bare name marks go last, since another format's scales may have their dtype.
        for form in sorted(scheme.formats if scheme else (), key=lambda form: not form.suffixes[0]):
            mark = form.suffixes[0]
            for key in sorted(
                k for k in headers if k.endswith(mark) and not k.endswith(_CALIBRATED)
            ):
                if key not in headers or headers[key].dtype not in form.dtypes:
                    continue
                stem = key.removesuffix(mark)
                parts = {s: headers.pop(stem + s) for s in form.suffixes if stem + s in headers}
                yield stem + form.replaces, _Stored(parts, form.shape(parts), form)
        if calibrated := {key for key in headers if scheme and key.endswith(_CALIBRATED)}:
            log.info(
                "The checkpoint's %d scales for activations and the KV cache are not used: each "
                "token gets a scale of its own, or is not rounded.",
                len(calibrated),
            )
        for key, header in headers.items():
            if key not in calibrated:
                yield key, _Stored({"": header}, header.shape)

    def _locate(self, key: str) -> tuple[str, Piece | None] | None:
        """Returns a checkpoint tensor's name and expert piece, or None if it is not used."""
        spec, (module, _, leaf) = self._spec, key.rpartition(".")
        path, piece = split_expert(todays_path(module, spec), spec.gated_experts)
        if key.endswith("rotary_emb.inv_freq") or key.startswith(spec.unused):
            return None  # frequencies follow from the config
        if spec.why_idle(path):
            return None
        if leaf == "bias" and piece and f"{path}_bias" in self._shapes:
            return f"{path}_bias", piece
        return path if leaf == "weight" and path in self._shapes else f"{path}.{leaf}", piece

    def _drop_copies(self) -> None:
        """Leaves out a tied head, and the biases of zeros that AutoGPTQ gives every module."""
        stored, ends = self._stored, (f"{HEAD}.weight", f"{self._spec.embedding}.weight")
        if self._spec.tied and stored.keys() >= set(ends):
            # With checksums, whoever made them has compared the two.
            if not (self.checksums or _equal(*(next(self._headers_of(name)) for name in ends))):
                raise SetupError(
                    "config.json ties the head to the embedding, but the checkpoint holds two "
                    "different weights. Set tie_word_embeddings to false."
                )
            del stored[ends[0]]
        for name in stored.keys() - self._shapes.keys() if self._spec.quantization else ():
            if name.endswith(".bias") and not any(h.read().any() for h in self._headers_of(name)):
                del stored[name]

    def _orient_experts(self) -> None:
        """Has weights of [experts, inputs, outputs] read as [experts, outputs, inputs].

        gpt-oss's 16-bit files always hold them so. For Qwen3-VL's the shapes tell, as in
        transformers. Formats that pack their inputs have those last.
        """
        stored = self._stored
        for site in list_sites(self._spec):
            whole = stored.get(site.weight_name, {}).get(None) if site.experts else None
            if whole is None or len(whole.shape) != 3:
                continue
            turned = (whole.shape[0], whole.shape[2], whole.shape[1])
            by_shape = self._spec.family == "qwen3_vl_moe" and whole.shape != site.weight_shape
            if (site.interleaved or by_shape) and isinstance(whole.format, Fp8 | None):
                stored[site.weight_name][None] = replace(whole, shape=turned, transposed=True)
            for name in (site.weight_name, site.bias_name) if site.interleaved else ():
                if own := stored.get(name, {}).get(None):
                    stored[name][None] = replace(own, halves=site.halves)

    def _part_experts(self) -> None:
        """Makes two pieces of an expert's module that has gate and up by turns, as Unsloth's do."""
        for site in list_sites(self._spec):
            for name in (site.weight_name, site.bias_name) if site.interleaved else ():
                pieces = self._stored.get(name, {})
                for expert in [piece[0] for piece in pieces if piece and piece[1] == BOTH]:
                    both = pieces.pop((expert, BOTH))
                    for half in (0, 1):
                        shape = (len(range(half, both.shape[0], 2)), *both.shape[1:])
                        pieces[expert, half] = replace(both, shape=shape, rows=slice(half, None, 2))

    def _slice(self) -> None:
        """Replaces the weight of a module that holds several sites by each site's rows of it."""
        for slices in sliced_modules(list_sites(self._spec)).values():
            module = whole_module(slices)
            whole = self._stored.get(module.weight_name, {}).get(None)
            if whole and whole.shape == module.weight_shape:
                del self._stored[module.weight_name]
                for site, rows in slices.items():
                    own = replace(whole, shape=site.weight_shape, rows=rows)
                    self._stored[site.weight_name] = {None: own}

    def _check(self) -> None:
        shapes = {name: _whole_shape(pieces) for name, pieces in self._stored.items()}
        if odd := sorted({name for name, _ in shapes.items() ^ self._shapes.items()}):
            raise SetupError(
                f"The weights of {self._name} do not fit its config.json. Missing, "
                f"unexpected or of another shape: {some(odd)}."
            )
        for name, pieces in self._stored.items():
            plain = [piece.parts[""] for piece in pieces.values() if piece.format is None]
            if 0 < len(plain) < len(pieces):
                raise SetupError(f"In {self._name}, only some experts of {name} are quantised.")
            if plain and plain[0].dtype not in FLOATS:
                raise SetupError(
                    f"{self._name} holds {plain[0].key} as {plain[0].dtype}, which no "
                    "quantization_config in its config.json explains."
                )
        if self._spec.quantization and not any(map(self.format_of, self._stored)):
            raise SetupError(
                f"The config.json of {self._name} has a quantization_config, but none of its "
                "weights is quantised. Remove that entry."
            )


def side_by_side(outputs: Tensor, axis: int) -> Tensor:
    """Reorders an axis that has gate and up by turns, so that all of gate comes first."""
    pairs = torch.unflatten(outputs, axis, (-1, 2))
    return pairs.transpose(axis, axis + 1).flatten(axis, axis + 1)


def _equal(first: Header, second: Header) -> bool:
    """Compares two tensors, a block at a time if they are stored alike."""
    if first.dtype != second.dtype or first.shape != second.shape or first.dtype not in FLOATS:
        return torch.equal(first.read(), second.read())
    pairs, dtype = zip(first.blocks(), second.blocks(), strict=True), FLOATS[first.dtype]
    return all(torch.equal(one.view(dtype), other.view(dtype)) for one, other in pairs)


def _whole_shape(pieces: _Pieces) -> Shape:
    """Returns the shape of a weight once its pieces are joined, or () if they make no whole."""
    (shape, *others), places = {piece.shape for piece in pieces.values()}, [p for p in pieces if p]
    if not places:
        return shape
    experts, halves = (max(axis) + 1 for axis in zip(*places, strict=True))
    complete = not others and len(pieces) == experts * halves
    return (experts, halves * shape[0], *shape[1:]) if complete else ()
