"""Defines each setting once. It is a flag, a LORAFLEET_* variable and a key of --config."""

import ipaddress
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lorafleet.cluster.config.config_file import read_config_file
from lorafleet.cluster.config.foreign_flags import ALIASES, FOREIGN_FLAGS, NEGATED, read_switch
from lorafleet.cluster.config.values import (
    read_cache_dtype,
    read_count,
    read_dtype,
    read_length,
    read_load_format,
    read_names,
    read_quantization,
    read_required_bases,
    read_sources,
    read_traces_url,
    read_words,
)
from lorafleet.registry.errors import SetupError
from lorafleet.replicas.options import EngineOptions

ROUTER_DRAIN_SECONDS, PIPELINE_DRAIN_SECONDS = 60, 300
MOST_GB = 1 << 20  # a size above it was meant in bytes, or would overflow

_Words = Annotated[list[str], NoDecode, BeforeValidator(read_words)]
_Names = Annotated[str | list[str] | None, NoDecode, BeforeValidator(read_names)]
_Count = Annotated[int, BeforeValidator(read_count)]
_Key = Annotated[str, Field(pattern=r"^[!-~]+$")]


def _flag(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseSettings):
    """The settings of a deployment. A field's description is its flag's help."""

    model_config = SettingsConfigDict(
        env_prefix="LORAFLEET_", allow_inf_nan=False, str_min_length=1
    )

    model: str = _flag(..., "A hub id or a folder")
    host: str = _flag("127.0.0.1", "Off loopback, a key or --allow-anonymous is required")
    port: int = _flag(8000, "0 picks a free one", ge=0, le=65535)
    state_dir: Path = _flag(
        platformdirs.user_data_path("lorafleet"), "Holds the private Redis and store"
    )
    redis_url: str | None = _flag(None, "A Redis to use in place of the private one")
    store: str | None = _flag(None, "A folder or an fsspec URL, in place of the private store")
    ray_address: str | None = _flag(None, "A Ray cluster to use in place of the private one")
    routers: int = _flag(1, "Router processes, which share the port", ge=1)
    log_format: Literal["text", "json"] = _flag("text", "json writes one object a line")
    log_file: Path | None = _flag(None, "Each process appends its log here, not to standard error")
    otlp_traces_endpoint: Annotated[str | None, BeforeValidator(read_traces_url)] = _flag(
        None, "The URL of an OpenTelemetry collector's HTTP port, which gets a trace of each call"
    )

    served_model_name: _Names = _flag(None, "What requests may call the base; by default MODEL")
    tokenizer: str | None = _flag(None, "A hub id or a folder; by default MODEL")
    revision: str = _flag("main", "Of MODEL on the hub")
    chat_template: str | None = _flag(None, "A file, or the template itself, for the base")
    tool_call_parser: Literal[
        "auto", "none", "hermes", "qwen", "qwen25", "llama3_json", "llama3", "mistral",
        "qwen3_coder", "qwen3_xml", "gemma4", "openai", "gpt-oss", "glm", "glm45", "glm47",
        "deepseek_v3", "deepseekv3", "deepseek_v31", "deepseekv31", "granite", "granite4",
        "nemotron_json", "olmo3",
    ] = _flag("auto", "How tool calls are written; auto reads the chat template")  # fmt: skip
    reasoning_parser: Literal[
        "auto", "none", "qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "deepseek_v3",
        "deepseek-v3", "glm45", "glm47", "nemotron_v3", "nemotron_3", "olmo3", "gemma4", "mistral",
        "openai_gptoss", "gpt-oss",
    ] = _flag("auto", "How reasoning is marked; auto reads the chat template")  # fmt: skip
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _flag(
        "raw_logprobs", "The second gives those of the distribution that was sampled"
    )
    allow_base_change: bool = _flag(False, "Start on other base weights than the catalogue's")
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(read_dtype)
    ] = _flag("auto", "auto is the model's on a GPU, and float32 on a CPU")
    quantization: Annotated[str | None, BeforeValidator(read_quantization)] = _flag(
        None, "fp8, nf4 or nf4_single: quantise a 16-bit checkpoint as it loads"
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], BeforeValidator(read_cache_dtype)] = _flag(
        "auto", "fp8 holds twice the tokens, less exactly"
    )
    device: Literal["auto", "cuda", "cpu"] = _flag("auto", "auto takes GPUs if there are any")
    load_format: Annotated[Literal["auto", "dummy"], BeforeValidator(read_load_format)] = _flag(
        "auto", "dummy is seeded random weights"
    )

    max_model_len: Annotated[
        Annotated[_Count, Field(ge=2)] | None, BeforeValidator(read_length)
    ] = _flag(None, "Prompt and output together, as 8192, 8K, or 8k for 8,000")
    gpu_memory_utilization: float = _flag(0.9, "The part of each GPU to use", gt=0, le=1)
    kv_cache_tokens: _Count | None = _flag(None, "The KV cache's size; by default by memory", ge=16)
    enable_prefix_caching: bool = _flag(True, "Reuse the KV cache of a repeated prefix")
    max_num_seqs: _Count = _flag(256, "Requests that a pipeline runs at once", ge=1)
    max_num_batched_tokens: _Count | None = _flag(
        None, "Tokens in a step: 512 on a CPU; 2048 on a GPU, or 4096 of a lone prompt", ge=2
    )
    pipeline_parallel_size: int = _flag(1, "Stages in each pipeline", ge=1)
    tensor_parallel_size: int = _flag(1, "Shards in each stage, all on one machine", ge=1)
    stage_transport: Literal["auto", "nccl", "gloo"] = _flag(
        "auto", "What carries tensors between stages and shards; auto is NCCL between GPUs"
    )
    pipelines: int = _flag(1, "Copies of the whole model", ge=1)
    max_pipelines: int | None = _flag(
        None, "Autoscaling adds pipelines up to this; by default --pipelines", ge=1
    )
    scale_down_seconds: float = _flag(
        60, "How long a pipeline must be spare before it is drained", ge=0
    )
    router_drain_seconds: int = _flag(
        ROUTER_DRAIN_SECONDS, "How long a router that is stopped lets its calls finish", ge=0
    )
    pipeline_drain_seconds: int = _flag(
        PIPELINE_DRAIN_SECONDS, "How long a pipeline that is removed lets its requests finish", ge=0
    )
    max_queued_requests: _Count | None = _flag(
        None,
        "Requests of one tenant that may wait at a pipeline: 4 x --max-num-seqs, at least 128",
        ge=0,
    )
    enforce_eager: bool = _flag(False, "No CUDA graphs")
    speculative_tokens: int = _flag(
        0, "The most draft tokens that a step verifies for one request", ge=0, le=16
    )

    lora_pool_gb: float | None = _flag(
        None,
        "Each stage's room for adapters; by default by memory, or by --max-loras",
        gt=0,
        le=MOST_GB,
    )
    max_loras: _Count | None = _flag(
        None, "The most adapters in a pool; alone, it makes so many slots of the largest size", ge=1
    )
    max_lora_rank: _Count = _flag(64, "The highest rank accepted", ge=1)
    saved_module_slots: _Count = _flag(
        1, "Slots with room for a whole saved head and embedding", ge=0
    )
    lora_extra_vocab_size: _Count = _flag(256, "Tokens that an adapter may add", ge=0)
    host_cache_gb: float | None = _flag(None, "Each stage's host cache; by default by memory", ge=0)
    max_cpu_loras: _Count | None = _flag(None, "Adapters in each host cache", ge=0)
    lora_load_timeout: float = _flag(60, "Seconds to load an adapter into a slot", gt=0)
    lora_target_modules: _Words = _flag(
        ["all"], "Suffixes, layer ranges, packed names or re:PATTERN"
    )
    lora_strict_loading: bool = _flag(False, "Refuse adapters that are partial or have no effect")
    lora_modules: Annotated[dict[str, str], NoDecode, BeforeValidator(read_sources)] = _flag(
        {}, "NAME=SOURCE, registered at start"
    )
    delete_on_unload: bool = _flag(False, "vLLM's and SGLang's unload routes delete the name")
    require_base: Annotated[list[str] | None, NoDecode, BeforeValidator(read_required_bases)] = (
        _flag(None, "Refuse adapters whose config names a base other than MODEL or these")
    )
    adapter_root: _Words = _flag([], "Folders, s3:// or hf:// prefixes that a source may name")

    max_images: _Count = _flag(4, "Images in one request", ge=0)
    max_image_pixels: _Count = _flag(1 << 24, "Pixels in one image", ge=1)
    allowed_media_domains: _Words = _flag([], "Hosts, or host:port, that an image URL may name")

    api_key: _Key | None = _flag(None, "The key of the tenant `default`")
    admin_key: _Key | None = _flag(None, "The key for /admin, which makes tenants")
    metrics_key: _Key | None = _flag(None, "The key for /metrics")
    allow_anonymous: bool = _flag(False, "Serve without a key off loopback")
    enable_lora: Literal[True] = _flag(True, "Always on")
    enable_auto_tool_choice: Literal[True] = _flag(True, "Always on")

    _notes: list[str] = PrivateAttr([])

    @field_validator("enable_lora", "enable_auto_tool_choice", mode="before")
    @classmethod
    def _true(cls, value: object) -> object:
        """Reads text as a boolean, which pydantic does not do for a Literal."""
        return str(value).lower() in ("true", "1", "yes", "on")

    @model_validator(mode="after")
    def _fit_together(self) -> "Settings":
        """Refuses settings that contradict each other, and makes the paths absolute."""
        if self.stage_transport == "nccl" and self.device == "cpu":
            raise ValueError("--stage-transport nccl needs GPUs, and --device is cpu")
        if self.saved_module_slots > self.slots:
            raise ValueError("--saved-module-slots is a part of --max-loras, and cannot be more")
        if self.most_pipelines < self.pipelines:
            raise ValueError("--max-pipelines cannot be less than --pipelines")
        if self.admin_key and self.admin_key in (self.api_key, self.metrics_key):
            raise ValueError("--admin-key must differ from --api-key and --metrics-key")
        if not (self.on_loopback or self.has_key or self.allow_anonymous):
            raise ValueError(f"--host {self.host} needs --api-key, or else --allow-anonymous")
        if self.ray_address and not self.redis_url:
            raise ValueError("--ray-address needs a --redis-url that every node can reach")
        if self.ray_address and not self.port:
            raise ValueError("--ray-address needs a --port other than 0")
        if self.lora_modules.keys() & self.base_names:
            raise ValueError("--lora-modules uses the base model's name")
        self.state_dir = Path(os.path.abspath(self.state_dir.expanduser()))
        if self.log_file:
            self.log_file = Path(os.path.abspath(self.log_file.expanduser()))
        return self

    @property
    def base_name(self) -> str:
        """The base model's first name, which is the one that the server calls it by."""
        return self.base_names[0]

    @property
    def base_names(self) -> list[str]:
        """Every name by which a request may ask for the base model."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else names

    def without_base(self, model: str) -> str:
        """Returns ADAPTER for a request's BASE:ADAPTER, and any other name as it is."""
        bases = [name for name in self.base_names if model.startswith(f"{name}:")]
        return model.removeprefix(f"{max(bases, key=len)}:") if bases else model

    @property
    def notes(self) -> list[str]:
        """The lines that a start must log: one for each flag that was given to no effect."""
        return self._notes

    @property
    def slots(self) -> int:
        return self._pool.slots

    @property
    def pool_by_bytes(self) -> bool:
        return self._pool.pool_by_bytes

    @property
    def _pool(self) -> EngineOptions:
        return EngineOptions(max_loras=self.max_loras, lora_pool_gb=self.lora_pool_gb)

    @property
    def most_pipelines(self) -> int:
        return self.max_pipelines or self.pipelines

    @property
    def most_processes(self) -> int:
        """The stages, or their shards, of all pipelines together."""
        return self.most_pipelines * self.pipeline_parallel_size * self.tensor_parallel_size

    @property
    def has_key(self) -> bool:
        return bool(self.api_key or self.admin_key or self.metrics_key)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


KNOWN_NAMES = [*Settings.model_fields, *ALIASES, *FOREIGN_FLAGS]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def load_settings(flags: dict[str, Any], config: str | None = None) -> Settings:
    """Merges the sources of settings: a flag beats a variable, which beats the file.

    An error names the flag, variable or line of the file that the wrong value came from.
    """
    values, origins = merge_sources(flags, config)
    notes, problems = [], []
    for name in [name for name in values if name in FOREIGN_FLAGS]:
        try:
            notes.append(FOREIGN_FLAGS[name].judge(origins[name], values.pop(name)))
        except SetupError as error:
            problems.append(str(error))
    try:
        settings = Settings(**values)
    except ValidationError as error:
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing":
                message = "Name a MODEL"
            elif problem["loc"]:
                message = f"{origins[str(problem['loc'][0])]}: {message}"
            problems.append(f"{message}.")
    if problems:
        raise SetupError(" ".join(problems))
    notes += [f"{origins[name]} {why}." for name, why in _without_effect(settings)]
    settings.notes.extend(notes)
    return settings


def _without_effect(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each setting that the others leave with nothing to decide, and the reason."""
    processes = settings.pipeline_parallel_size * settings.tensor_parallel_size
    if settings.stage_transport != "auto" and processes == 1:
        yield "stage_transport", "has no effect here: a pipeline has one stage and one shard"
    if settings.saved_module_slots > 1 and settings.lora_pool_gb is not None:
        why = "--lora-pool-gb holds as many adapters with saved modules as fit"
        yield "saved_module_slots", f"has no effect here, unless it is 0: {why}"


def merge_sources(
    flags: dict[str, Any], config: str | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the value that counts for each name, still unchecked, and where it came from."""
    config = config or os.environ.get("LORAFLEET_CONFIG")
    from_file = read_config_file(Path(config), KNOWN_NAMES) if config else {}
    environment = {name.upper(): value for name, value in os.environ.items()}
    variables = {n: environment[v] for n in KNOWN_NAMES if (v := _variable(n)) in environment}
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    layers: list[tuple[dict[str, Any], Callable[[str], str]]] = [
        (from_file, lambda name: f"{name.replace('_', '-')} in {config}"),
        (variables, _variable),
        (flags, lambda name: f"--{name.replace('_', '-')}"),
    ]
    for layer, origin in layers:
        seen: dict[str, str] = {}
        for given in sorted(layer, key=ALIASES.__contains__):
            name, value = ALIASES.get(given, given), layer[given]
            if (first := seen.setdefault(name, given)) != given:
                raise SetupError(f"{origin(given)} is another name for {origin(first)}. Give one.")
            values[name] = not read_switch(origin(given), value) if given in NEGATED else value
            origins[name] = origin(given)
    return values, origins


def _variable(name: str) -> str:
    return f"LORAFLEET_{name.upper()}"
