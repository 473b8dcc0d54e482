"""This module finds the base model's files, in a folder or on the hub, and reads its weights."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError

from lorafleet.kernels.layout import Code
from lorafleet.registry.errors import Outage, SetupError, may_pass
from lorafleet.registry.models.checkpoint import Checkpoint
from lorafleet.registry.models.checksums import Checksums
from lorafleet.registry.models.quantization.quantized import Quantized
from lorafleet.registry.models.quantization.recipes import Recipe, imitation, recipe_for
from lorafleet.registry.models.sites import HEAD, Site, list_sites, sliced_modules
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
        folder = _download(self.name, self.commit, _SMALL_FILES + patterns)
        if patterns == WEIGHT_FILES:
            with _reading(self):  # the index may give its shards any names
                missing = [shard for shard in _shards(folder) if not shard.exists()]
                names = tuple(str(shard.relative_to(folder)) for shard in missing)
            return _download(self.name, self.commit, names) if names else folder
        return folder

    def stamp(self) -> str:
        """Returns a name for the weights' files that changes when they do, without reading them."""
        facts: list[object] = [self.name, self.commit]
        if self.commit is None:
            folder = self.folder()
            facts += [(folder / n).read_bytes() for n in CONFIG_FILES if (folder / n).exists()]
            with _reading(self):
                found = [(shard.name, shard.stat()) for shard in _shards(folder)]
            facts += [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())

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
        raise (Outage if may_pass(error) else SetupError)(
            f"{repository!r} is not a folder, and the hub did not deliver it: {error}"
        ) from error


@contextlib.contextmanager
def _reading(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise SetupError(f"Cannot read the safetensors weights of {files.name}: {error}") from error


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]


class BaseWeights:
    """BaseWeights reads the base model's tensors by name.

    Nothing is fetched or opened until one is read, since many processes need only the shapes.
    Once it has `checksums`, which are kept when it is pickled, it checks each weight that it reads.
    """

    def __init__(self, spec: ModelSpec, files: ModelFiles, quantize: str | None = None) -> None:
        self.spec = spec
        self.files = files
        self.quantize = quantize  # how 16-bit weights are quantised as they are read
        self.on_read: Callable[[str], None] | None = None  # for progress bars
        self.checksums: Checksums | None = None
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

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out where the weights lie, since another machine has them in its own cache."""
        return {name: value for name, value in vars(self).items() if name != "_checkpoint"}

    def read(self, name: str, device: torch.device = _CPU) -> torch.Tensor:
        """Returns the values that the model computes with, dequantised if need be."""
        held = self.read_held(name, device)
        return held.dequantize() if isinstance(held, Quantized) else held

    def read_held(self, name: str, device: torch.device = _CPU) -> torch.Tensor | Quantized:
        """Returns a weight in the form in which a GPU holds it."""
        name = self._own_name(name)
        if self.on_read:
            self.on_read(name)
        if self._recipe is None or name not in self._recipe.weights:
            return self._read(name, device)
        # bitsandbytes centres the scales on their mean over a whole module.
        slices = self._modules.get(name, {name: slice(None)})
        parts = [self._read(own, device) for own in slices]
        whole = torch.cat([part for part in parts if isinstance(part, torch.Tensor)])
        return self._recipe.quantize(whole).by_rows(lambda rows: rows[slices[name]])

    def held_bytes(self, site: Site, itemsize: int) -> float:
        """Returns the least that a site's weight takes on a GPU. Scales are not counted."""
        code = self._code(site.weight_name) if site.stays_quantized else None
        return math.prod(site.weight_shape) * {None: itemsize, "fp8": 1}.get(code, 0.5)

    def identity(self) -> str:
        """Returns a hash of every tensor, which does not depend on how the files are sharded."""
        return self._marked((self.checksums or self.hash_all()).identity)

    @cached_property
    def stamp(self) -> str:
        """The files' stamp, as the machine that first asked for it saw them."""
        return self.files.stamp()

    def hash_all(self) -> Checksums:
        """Reads every weight, in bounded memory, and keeps the checksums."""
        checkpoint = self._checkpoint  # this fetches the files, which the threads must not each do

        def of_weight(name: str) -> tuple[str, bytes]:
            if self.on_read:
                self.on_read(name)
            return name, checkpoint.digest(name)

        with _reading(self.files), ThreadPoolExecutor(8) as threads:
            self.checksums = Checksums.of(dict(threads.map(of_weight, self.shapes)))
        checkpoint.checksums = self.checksums
        return self.checksums

    def _marked(self, identity: str) -> str:
        """The same files under another quantisation are another base."""
        return f"{identity}-{self.quantize}" if self._recipe and self.quantize else identity

    def _own_name(self, name: str) -> str:
        tied = self.spec.tied and name == f"{HEAD}.weight"
        return f"{self.spec.embedding}.weight" if tied else name

    def _read(self, name: str, device: torch.device) -> torch.Tensor | Quantized:
        return self._checkpoint.read(name, device)

    def _code(self, name: str) -> Code | None:
        if self._recipe:
            return self._recipe.code if name in self._recipe.weights else None
        form = self._checkpoint.format_of(name) if self.spec.quantization else None
        return form.code if form else None

    @cached_property
    def _recipe(self) -> Recipe | None:
        return recipe_for(self.quantize, self.spec, self.files.folder()) if self.quantize else None

    @cached_property
    def _modules(self) -> dict[str, dict[str, slice]]:
        """For each weight that is some rows of a module: all of that module's, with their rows."""
        return {
            site.weight_name: {own.weight_name: rows for own, rows in slices.items()}
            for slices in sliced_modules(list_sites(self.spec)).values()
            for site in slices
        }

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        with _reading(self.files):
            shards = _shards(self.files.folder(WEIGHT_FILES))
            return Checkpoint(self.spec, self.shapes, shards, self.files.name, self.checksums)


class RandomWeights(BaseWeights):
    """RandomWeights stands in for a checkpoint under --load-format dummy.

    Each tensor is seeded by its name, so every process and device sees the same values.
    """

    # Drawing billions of numbers takes minutes. A prime period keeps a tensor's rows distinct.
    _PERIOD = 1_000_003

    def identity(self) -> str:
        shapes = xxhash.xxh3_128_hexdigest(repr(sorted(self.shapes.items())).encode())
        scheme = self.spec.quantization
        return f"random-{shapes}-{scheme.name}" if scheme else self._marked(f"random-{shapes}")

    @cached_property
    def _recipe(self) -> Recipe | None:
        return imitation(self.spec) if self.spec.quantization else super()._recipe

    def _read(self, name: str, device: torch.device) -> torch.Tensor:
        shape = self.shapes[name]
        count = math.prod(shape)
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        values = torch.randn(min(count, self._PERIOD), generator=generator) * 0.02
        if len(shape) == 1 and name.endswith((".weight", "scale", "layer_scalar")):  # a gain
            values += 1
        if name.endswith("k_norm.weight") and self.spec.traits.scales.attention == 1:
            values /= 8  # as in Gemma 4's own; or unscaled attention makes rounding chaotic
        if name.endswith("experts.down_proj") and self.spec.family == "gpt_oss":
            values /= 8  # or one change of expert, which rounding alone causes, sets off many more
        values = values.bfloat16().to(device)
        return values.repeat(math.ceil(count / len(values)))[:count].view(shape)
