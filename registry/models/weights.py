"""This module finds the base model's files, in a folder or on the hub, and reads its weights."""

import json
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from lorafleet.registry.errors import SetupError, some
from lorafleet.registry.models.checkpoint_names import Piece, split_expert, todays_path
from lorafleet.registry.models.sites import HEAD, list_sites, sliced_modules, whole_module
from lorafleet.registry.models.spec import MODELOPT, ModelSpec

CONFIG_FILES = ("config.json", "generation_config.json", MODELOPT)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    "added_tokens.json",
    TOOL_TEMPLATE,
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_SMALL_FILES = CONFIG_FILES + TOKENIZER_FILES
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ModelFiles:
    """ModelFiles names where a model lies: in a folder, or in a hub repository at one commit.

    The commit is fixed at the start, so that every machine reads the same files.
    """

    name: str
    commit: str | None = None
    # Those of the config and tokenizer files that the repository has. A machine's cache may hold
    # any few of them, after an interrupted download or from another program.
    small_files: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def find(cls, model: str, revision: str = "main") -> "ModelFiles":
        """Resolves --model. For a hub id, it downloads the small files and notes their commit."""
        if os.path.isdir(folder := os.path.expanduser(model)):
            return cls(os.path.abspath(folder))
        snapshot = _download(model, revision, _SMALL_FILES)
        return cls(model, snapshot.name, tuple(n for n in _SMALL_FILES if (snapshot / n).exists()))

    def folder(self, patterns: tuple[str, ...] = _SMALL_FILES) -> Path:
        """Returns a local folder with these files. The hub is asked only for what is missing."""
        if self.commit is None:
            return Path(self.name)
        folder = self._cached_folder()
        if folder and (patterns != WEIGHT_FILES or all(s.exists() for s in _shards(folder))):
            return folder
        return _download(self.name, self.commit, _SMALL_FILES + patterns)

    def _cached_folder(self) -> Path | None:
        """Returns the commit's folder in this machine's cache, if every small file is there."""
        from huggingface_hub import try_to_load_from_cache

        paths = [
            try_to_load_from_cache(self.name, n, revision=self.commit) for n in self.small_files
        ]
        cached = [Path(path) for path in paths if isinstance(path, str)]
        if not paths or len(cached) < len(paths):
            return None
        return min(cached, key=lambda path: len(path.parts)).parent


def _download(repository: str, revision: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub client passes on the errors of its HTTP library
        raise SetupError(
            f"{repository!r} is not a folder, and the hub did not deliver it: {error}"
        ) from error


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]


class BaseWeights:
    """BaseWeights reads the base model's tensors by name.

    Nothing is fetched or opened until one is read, since many processes need only the shapes.
    """

    def __init__(self, spec: ModelSpec, files: ModelFiles) -> None:
        self.spec = spec
        self.files = files
        self.on_read: Callable[[str], None] | None = None  # for progress bars
        self.shapes: dict[str, tuple[int, ...]] = {}
        for site in list_sites(spec):
            self.shapes[site.weight_name] = site.weight_shape
            if site.bias:
                self.shapes[site.bias_name] = (
                    site.weight_shape[:-1] if site.experts else (site.outputs,)
                )
        self.shapes.update(spec.vision.shapes if spec.vision else ())
        self.shapes.update(spec.constants())
        if spec.tied:
            del self.shapes[f"{HEAD}.weight"]

    def read(self, name: str, device: torch.device = _CPU) -> torch.Tensor:
        if self.spec.tied and name == f"{HEAD}.weight":
            name = f"{self.spec.embedding}.weight"
        if self.on_read:
            self.on_read(name)
        return self._read(name, device)

    def identity(self) -> str:
        """Hashes every tensor. The result does not depend on how the files are sharded."""

        def of_tensor(name: str) -> bytes:
            return xxhash.xxh3_128_digest(self.read(name).flatten().view(torch.uint8).numpy().data)

        # The first read fetches and checks the files, which the threads must not each do.
        self.read(f"{self.spec.embedding}.weight")
        with ThreadPoolExecutor(8) as threads:
            return xxhash.xxh3_128_hexdigest(b"".join(threads.map(of_tensor, sorted(self.shapes))))

    def _read(self, name: str, device: torch.device) -> torch.Tensor:
        pieces = self._stored[name]
        if None in pieces:
            return pieces[None].read().to(device)
        in_order = sorted(piece for piece in pieces if piece)
        return torch.cat([pieces[piece].read().to(device) for piece in in_order]).view(
            self.shapes[name]
        )

    @cached_property
    def _stored(self) -> dict[str, dict[Piece | None, "_Stored"]]:
        """Says where each weight lies, whole or expert by expert, and checks all their shapes."""
        stored: dict[str, dict[Piece | None, _Stored]] = {}
        try:
            for shard in _shards(self.files.folder(WEIGHT_FILES)):
                with safe_open(shard, "pt", backend="pread") as file:
                    for key in file.keys():  # noqa: SIM118 (not a mapping)
                        if located := self._locate(key):
                            shape = tuple(file.get_slice(key).get_shape())
                            stored.setdefault(located[0], {})[located[1]] = _Stored(
                                shard, key, shape
                            )
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise SetupError(
                f"Cannot read the safetensors weights of {self.files.name}: {error}"
            ) from error
        ends = f"{HEAD}.weight", f"{self.spec.embedding}.weight"
        if self.spec.tied and stored.keys() >= set(ends):
            if not torch.equal(*(stored[name][None].read() for name in ends)):
                raise SetupError(
                    "config.json ties the head to the embedding, but the checkpoint holds two "
                    "different weights. Set tie_word_embeddings to false."
                )
            del stored[ends[0]]
        self._orient_experts(stored)
        self._slice(stored)
        shapes = {name: _whole_shape(pieces) for name, pieces in stored.items()}
        if odd := sorted({name for name, _ in shapes.items() ^ self.shapes.items()}):
            raise SetupError(
                f"The weights of {self.files.name} do not fit its config.json. Missing, "
                f"unexpected or of another shape: {some(odd)}."
            )
        return stored

    def _orient_experts(self, stored: dict[str, dict[Piece | None, "_Stored"]]) -> None:
        """Has weights of [experts, inputs, outputs] read as [experts, outputs, inputs].

        gpt-oss's files always hold them so. For Qwen3-VL's the shapes tell, as in transformers.
        """
        for site in list_sites(self.spec):
            whole = stored.get(site.weight_name, {}).get(None) if site.experts else None
            if whole is None or len(whole.shape) != 3:
                continue
            turned = (whole.shape[0], whole.shape[2], whole.shape[1])
            by_shape = self.spec.family == "qwen3_vl_moe" and whole.shape != site.weight_shape
            if site.interleaved or by_shape:
                stored[site.weight_name][None] = replace(whole, shape=turned, transposed=True)
            for name in (site.weight_name, site.bias_name) if site.interleaved else ():
                if own := stored.get(name, {}).get(None):
                    stored[name][None] = replace(own, halves=site.halves)

    def _slice(self, stored: dict[str, dict[Piece | None, "_Stored"]]) -> None:
        """Replaces the weight of a module that holds several sites by each site's rows of it."""
        for slices in sliced_modules(list_sites(self.spec)).values():
            module = whole_module(slices)
            whole = stored.get(module.weight_name, {}).get(None)
            if whole and whole.shape == module.weight_shape:
                del stored[module.weight_name]
                for site, rows in slices.items():
                    own = replace(whole, shape=site.weight_shape, rows=rows)
                    stored[site.weight_name] = {None: own}

    def _locate(self, key: str) -> tuple[str, Piece | None] | None:
        """Returns a checkpoint tensor's name and expert piece, or None if it is not used."""
        module, _, leaf = key.rpartition(".")
        path, piece = split_expert(todays_path(module, self.spec), self.spec.gated_experts)
        if key.endswith("rotary_emb.inv_freq") or key.startswith(self.spec.unused):
            return None  # frequencies follow from the config
        if self.spec.why_idle(path):
            return None
        return path if leaf == "weight" and path in self.shapes else f"{path}.{leaf}", piece


@dataclass(frozen=True)
class _Stored:
    shard: Path
    key: str
    shape: tuple[int, ...]
    transposed: bool = False
    rows: slice | None = None
    halves: int = 1  # 2 if the outputs are gate and up by turns

    def read(self) -> torch.Tensor:
        with safe_open(self.shard, "pt", backend="pread") as file:
            tensor: torch.Tensor = file.get_tensor(self.key)
        tensor = tensor[self.rows] if self.rows else tensor
        tensor = tensor.mT if self.transposed else tensor
        return (side_by_side(tensor, 1) if self.halves == 2 else tensor).contiguous()


def side_by_side(outputs: torch.Tensor, axis: int) -> torch.Tensor:
    """Reorders an axis that has gate and up by turns, so that all of gate comes first."""
    return outputs.unflatten(axis, (-1, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _whole_shape(pieces: dict[Piece | None, _Stored]) -> tuple[int, ...]:
    """Returns the shape of a weight once its pieces are joined, or () if they make no whole."""
    (shape, *others), places = {piece.shape for piece in pieces.values()}, [p for p in pieces if p]
    if not places:
        return shape
    experts, halves = (max(axis) + 1 for axis in zip(*places, strict=True))
    complete = not others and len(pieces) == experts * halves
    return (experts, halves * shape[0], *shape[1:]) if complete else ()


class RandomWeights(BaseWeights):
    """RandomWeights stands in for a checkpoint under --load-format dummy.

    Each tensor is seeded by its name, so every process and device sees the same values.
    """

    # Drawing billions of numbers takes minutes. A prime period keeps a tensor's rows distinct.
    _PERIOD = 1_000_003

    def identity(self) -> str:
        return "random-" + xxhash.xxh3_128_hexdigest(repr(sorted(self.shapes.items())).encode())

    def _read(self, name: str, device: torch.device) -> torch.Tensor:
        shape = self.shapes[name]
        count = math.prod(shape)
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        values = torch.randn(min(count, self._PERIOD), generator=generator) * 0.02
        if len(shape) == 1 and name.endswith((".weight", "scale", "layer_scalar")):  # a gain
            values += 1
        if name.endswith("k_norm.weight") and self.spec.traits.scales.attention == 1:
            values /= 8  # as in Gemma 4's own; or unscaled attention makes rounding chaotic
        values = values.bfloat16().to(device)
        return values.repeat(math.ceil(count / len(values)))[:count].view(shape)
