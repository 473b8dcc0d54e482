"""The base model's files and weights."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from lorafleet.registry.errors import SetupError, some
from lorafleet.registry.model import ModelSpec
from lorafleet.registry.sites import EMBEDDING, HEAD, list_sites

CONFIG_FILES = ("config.json", "generation_config.json")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ModelFiles:
    """A folder, or a hub repository at one commit, so that every machine reads the same files."""

    name: str
    commit: str | None = None

    @classmethod
    def find(cls, model: str, revision: str = "main") -> "ModelFiles":
        if os.path.isdir(folder := os.path.expanduser(model)):
            return cls(os.path.abspath(folder))
        return cls(model, _download(model, revision, CONFIG_FILES + TOKENIZER_FILES).name)

    def folder(self, patterns: tuple[str, ...] = CONFIG_FILES + TOKENIZER_FILES) -> Path:
        """A local folder that holds these files. The hub is asked only for what is missing."""
        if self.commit is None:
            return Path(self.name)
        from huggingface_hub import try_to_load_from_cache

        weights = patterns == WEIGHT_FILES
        for name in ("config.json", "tokenizer_config.json"):
            cached = try_to_load_from_cache(self.name, name, revision=self.commit)
            if isinstance(cached, str):
                folder = Path(cached).parent
                if not weights or all(shard.exists() for shard in _shards(folder)):
                    return folder
        return _download(self.name, self.commit, CONFIG_FILES + TOKENIZER_FILES + patterns)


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
    """Reads the base model's tensors by name. Nothing is fetched or opened until one is read."""

    def __init__(self, spec: ModelSpec, files: ModelFiles) -> None:
        self.spec = spec
        self.files = files
        self.shapes: dict[str, tuple[int, ...]] = {}
        for site in list_sites(spec):
            self.shapes[f"{site.path}.weight"] = site.weight_shape
            if site.bias:
                self.shapes[f"{site.path}.bias"] = (site.outputs,)
        if spec.tied:
            del self.shapes[f"{HEAD}.weight"]

    def read(self, name: str, device: torch.device = _CPU) -> torch.Tensor:
        if self.spec.tied and name == f"{HEAD}.weight":
            name = f"{EMBEDDING}.weight"
        return self._read(name, device)

    def identity(self) -> str:
        """A hash of every tensor, whatever the sharding."""

        def of_tensor(name: str) -> bytes:
            return xxhash.xxh3_128_digest(self.read(name).view(torch.uint8).numpy().data)

        self.read(f"{EMBEDDING}.weight")  # fetches and checks the files once, before the threads
        with ThreadPoolExecutor(8) as threads:
            return xxhash.xxh3_128_hexdigest(b"".join(threads.map(of_tensor, sorted(self.shapes))))

    def _read(self, name: str, device: torch.device) -> torch.Tensor:
        return _read_tensor(self._shard_of[name], name).to(device)

    @cached_property
    def _shard_of(self) -> dict[str, Path]:
        shard_of, shapes = {}, {}
        try:
            for shard in _shards(self.files.folder(WEIGHT_FILES)):
                with safe_open(shard, "pt", backend="pread") as file:
                    for name in file.keys():  # noqa: SIM118 (not a mapping)
                        if not name.endswith("rotary_emb.inv_freq"):  # follows from the config
                            shard_of[name] = shard
                            shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise SetupError(
                f"Cannot read the safetensors weights of {self.files.name}: {error}"
            ) from error
        head, embedding = f"{HEAD}.weight", f"{EMBEDDING}.weight"
        if self.spec.tied and head in shapes and embedding in shapes:
            if not torch.equal(*(_read_tensor(shard_of[n], n) for n in (head, embedding))):
                raise SetupError(
                    "config.json ties the head to the embedding, but the checkpoint holds two "
                    "different weights. Set tie_word_embeddings to false."
                )
            del shapes[head]
        if odd := sorted({name for name, _ in shapes.items() ^ self.shapes.items()}):
            raise SetupError(
                f"The weights of {self.files.name} do not fit its config.json. Missing, "
                f"unexpected or of another shape: {some(odd)}."
            )
        return shard_of


def _read_tensor(shard: Path, name: str) -> torch.Tensor:
    with safe_open(shard, "pt", backend="pread") as file:
        tensor: torch.Tensor = file.get_tensor(name)
        return tensor


class RandomWeights(BaseWeights):
    """--load-format dummy: seeded by each tensor's name, and the same on every device."""

    # Drawing billions of numbers takes minutes. A prime period keeps a tensor's rows distinct.
    _PERIOD = 1_000_003

    def identity(self) -> str:
        return "random-" + xxhash.xxh3_128_hexdigest(repr(sorted(self.shapes.items())).encode())

    def _read(self, name: str, device: torch.device) -> torch.Tensor:
        shape = self.shapes[name]
        count = math.prod(shape)
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        values = torch.randn(min(count, self._PERIOD), generator=generator) * 0.02
        if name.endswith("norm.weight"):
            values += 1
        values = values.bfloat16().to(device)
        return values.repeat(math.ceil(count / len(values)))[:count].view(shape)
