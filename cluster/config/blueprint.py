"""The blueprint: the settings, resolved once at start into what every replica is given."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError
from lorafleet.registry.management.service import Registry
from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.quantization.recipes import resolve_flag
from lorafleet.registry.models.shards import divide
from lorafleet.registry.models.spec import DTYPES, read_spec
from lorafleet.registry.models.targets import split_entries
from lorafleet.registry.models.weights import ModelFiles
from lorafleet.registry.planning.footprint import Footprints, pool_bytes
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.store import Store
from lorafleet.replicas.options import EngineOptions


def wants_gpu(settings: Settings) -> bool:
    """Says whether to run on GPUs, judging by this machine. With --ray-address, Ray is asked."""
    return settings.device == "cuda" or (
        settings.device == "auto" and torch.cuda.device_count() > 0
    )


def describe(settings: Settings, on_gpu: bool) -> Deployment:
    """Reads the model's config, and returns it with the settings that decide a verdict."""
    files = ModelFiles.find(settings.model, settings.revision)
    spec = read_spec(files.folder())
    dtype = settings.dtype if settings.dtype != "auto" else spec.dtype if on_gpu else "float32"
    if dtype not in DTYPES:
        raise SetupError(f"The model is saved as {dtype}. Choose a --dtype.")
    if settings.tensor_parallel_size > 1:  # one that does not fit stops the start here
        divide(spec, Shard(0, settings.tensor_parallel_size))
    if settings.speculative_tokens and spec.recurrent:
        raise SetupError(
            "--speculative-tokens does not work on a model with recurrent layers, whose state "
            "cannot be turned back from a wrong draft. Leave it out."
        )
    return Deployment(
        files,
        spec,
        dtype,
        targets=split_entries(settings.lora_target_modules),
        max_rank=settings.max_lora_rank,
        stages=settings.pipeline_parallel_size,
        strict=settings.lora_strict_loading,
        random_weights=settings.load_format == "dummy",
        extra_vocab=settings.lora_extra_vocab_size,
        saved_module_slots=settings.saved_module_slots,
        tokenizer_files=ModelFiles.find(settings.tokenizer) if settings.tokenizer else None,
        names=(settings.model, *settings.base_names, files.name),
        quantize=resolve_flag(settings.quantization, spec),
    )


def engine_options(settings: Settings, device_share: float) -> EngineOptions:
    """Returns the settings that a stage reads, which have the same names in EngineOptions."""
    own: dict[str, Any] = {
        "device_share": device_share,
        "exact_num_seqs": "max_num_seqs" in settings.model_fields_set,
        "large_step": None,
    }
    names = [field.name for field in fields(EngineOptions) if field.name not in own]
    return EngineOptions(**own, **{name: getattr(settings, name) for name in names})


def fraction_of_a_device(settings: Settings, devices: int) -> float:
    """Returns what each stage or shard gets of a device, to the four places that Ray takes."""
    return math.floor(10_000 / math.ceil(settings.most_processes / devices)) / 10_000


def absolute(location: str) -> str:
    """Makes a local path absolute, since replicas have another working folder and another home."""
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


@dataclass(frozen=True)
class Blueprint:
    """Everything that a replica needs to start. It is pickled, and is the same for all of them.

    `device_share` is the fraction of a GPU, or of the CPUs, that one stage or shard may use.
    """

    cluster: str  # names this start's live state in Redis, which another start may share
    settings: Settings
    deployment: Deployment
    redis_url: str
    store: Store
    chat_template: str | None
    on_gpu: bool
    device_share: float

    def __post_init__(self) -> None:
        if self.settings.stage_transport == "nccl" and not self.on_gpu:
            raise SetupError("--stage-transport nccl needs GPUs, and there are none.")

    @property
    def gang_size(self) -> int:
        """The processes of one pipeline: one for each shard of each stage."""
        return self.deployment.stages * self.settings.tensor_parallel_size

    @property
    def scratch_root(self) -> Path:
        return self.settings.state_dir / "scratch"

    def engine_options(self) -> EngineOptions:
        return engine_options(self.settings, self.device_share)

    def registry(self, measured: Callable[[], Sequence[int]] = tuple) -> Registry:
        """Opens a new registry, with its own connections to Redis. The caller closes it.

        `measured` returns the bytes of each stage's pool, as running pipelines have them.
        """
        settings, stages = self.settings, self.deployment.stages
        asked, shards = settings.lora_pool_gb, settings.tensor_parallel_size

        def pools() -> Sequence[int]:
            if asked is not None:
                return (pool_bytes(asked, shards),) * stages
            return measured() if settings.pool_by_bytes else ()

        return Registry(
            *(self.deployment, Catalogue(self.redis_url), self.store, self.scratch_root),
            *(settings.slots, settings.require_base, Footprints(self.deployment, shards, pools)),
        )
