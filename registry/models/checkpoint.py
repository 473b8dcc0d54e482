"""Finds each of the base's weights in its safetensors files, whatever names and form they have."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lorafleet.registry.errors import SetupError, some
from lorafleet.registry.models.checkpoint_names import Piece, split_expert, todays_path
from lorafleet.registry.models.quantization.formats import Format, Fp8, Shape
from lorafleet.registry.models.quantization.quantized import Quantized, concatenate, stack
from lorafleet.registry.models.sites import HEAD, list_sites, sliced_modules, whole_module
from lorafleet.registry.models.spec import ModelSpec

log = logging.getLogger(__name__)

_PLAIN = ("F64", "F32", "F16", "BF16")
# Scales that were calibrated for rounding activations and the KV cache.
_CALIBRATED = (
    "input_scale", "activation_scale", ".input_global_scale", ".input_zero_point", ".q_scale",
    ".k_scale", ".v_scale", ".kv_scale",
)  # fmt: skip


@dataclass(frozen=True)
class _Header:
    shard: Path
    key: str
    shape: Shape
    dtype: str

    def read(self) -> Tensor:
        with safe_open(self.shard, "pt", backend="pread") as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor


@dataclass(frozen=True)
class _Stored:
    """A weight, or one expert's piece of it, and what turns it into the decoder's layout."""

    parts: Mapping[str, _Header]  # by the suffixes of its format; a plain weight has only ""
    shape: Shape
    format: Format | None = None
    transposed: bool = False
    rows: slice | None = None
    halves: int = 1  # 2 if the outputs are gate and up by turns

    def read(self, device: torch.device) -> Tensor | Quantized:
        if self.format is None:
            return self._arrange(self._turn(self.parts[""].read())).to(device)
        parts = {suffix: self._turn(own.read()).to(device) for suffix, own in self.parts.items()}
        return self.format.read(parts).by_rows(self._arrange)

    def _turn(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.transposed and tensor.dim() == 3 else tensor

    def _arrange(self, tensor: Tensor) -> Tensor:
        tensor = tensor[self.rows] if self.rows else tensor
        return (side_by_side(tensor, 1) if self.halves == 2 else tensor).contiguous()


_Pieces = dict[Piece | None, _Stored]


class Checkpoint:
    """Says where each weight lies, whole or expert by expert. Opening it checks all the shapes."""

    def __init__(
        self, spec: ModelSpec, shapes: Mapping[str, Shape], shards: Iterable[Path], name: str
    ) -> None:
        self._spec, self._shapes, self._name = spec, shapes, name
        self._stored: dict[str, _Pieces] = {}
        for key, stored in self._weights_among(dict(_headers(shards))):
            if located := self._locate(key):
                self._stored.setdefault(located[0], {})[located[1]] = stored
        self._drop_copies()
        self._orient_experts()
        self._slice()
        self._check()

    def read(self, name: str, device: torch.device) -> Tensor | Quantized:
        try:
            return self._join(self._stored[name], self._shapes[name], device)
        except (KeyError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not self.format_of(name):
                raise
            why = f"its tensor {error} is missing" if isinstance(error, KeyError) else error
            raise SetupError(f"Cannot read the quantised {name} of {self._name}: {why}.") from error

    def format_of(self, name: str) -> Format | None:
        return next(iter(self._stored[name].values())).format

    def tensors_of(self, name: str) -> Iterator[Tensor]:
        """Yields what the files hold of a weight, in an order that does not depend on them."""
        for _, stored in sorted(self._stored[name].items()):
            yield from (stored.parts[suffix].read() for suffix in sorted(stored.parts))

    @staticmethod
    def _join(pieces: _Pieces, shape: Shape, device: torch.device) -> Tensor | Quantized:
        if None in pieces:
            return pieces[None].read(device)
        parts = [pieces[piece].read(device) for piece in sorted(filter(None, pieces))]
        quantized = [part for part in parts if isinstance(part, Quantized)]
        if not quantized:
            return torch.cat([part for part in parts if isinstance(part, Tensor)]).view(shape)
        halves = len(parts) // shape[0]
        return stack([concatenate(quantized[i : i + halves]) for i in range(0, len(parts), halves)])

    def _weights_among(self, headers: dict[str, _Header]) -> Iterator[tuple[str, _Stored]]:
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
        return path if leaf == "weight" and path in self._shapes else f"{path}.{leaf}", piece

    def _drop_copies(self) -> None:
        """Leaves out a tied head, and the biases of zeros that AutoGPTQ gives every module."""
        stored, ends = self._stored, (f"{HEAD}.weight", f"{self._spec.embedding}.weight")
        if self._spec.tied and stored.keys() >= set(ends):
            if not torch.equal(*(next(self.tensors_of(name)) for name in ends)):
                raise SetupError(
                    "config.json ties the head to the embedding, but the checkpoint holds two "
                    "different weights. Set tie_word_embeddings to false."
                )
            del stored[ends[0]]
        for name in stored.keys() - self._shapes.keys() if self._spec.quantization else ():
            if name.endswith(".bias") and not any(map(torch.any, self.tensors_of(name))):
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
            if plain and plain[0].dtype not in _PLAIN:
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


def _headers(shards: Iterable[Path]) -> Iterator[tuple[str, _Header]]:
    for shard in shards:
        with safe_open(shard, "pt", backend="pread") as file:
            for key in file.keys():  # noqa: SIM118 (not a mapping)
                own = file.get_slice(key)
                yield key, _Header(shard, key, tuple(own.get_shape()), own.get_dtype())


def _whole_shape(pieces: _Pieces) -> Shape:
    """Returns the shape of a weight once its pieces are joined, or () if they make no whole."""
    (shape, *others), places = {piece.shape for piece in pieces.values()}, [p for p in pieces if p]
    if not places:
        return shape
    experts, halves = (max(axis) + 1 for axis in zip(*places, strict=True))
    complete = not others and len(pieces) == experts * halves
    return (experts, halves * shape[0], *shape[1:]) if complete else ()
