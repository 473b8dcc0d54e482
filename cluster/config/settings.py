"""Defines each setting once. It is a flag, a LORAFLEET_* variable and a key of --config."""

import ipaddress
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lorafleet.cluster.config.config_file import read_config_file
from lorafleet.registry.errors import SetupError
from lorafleet.registry.storage.record import NAME_RULE, is_name

_Words = Annotated[list[str], NoDecode]
_Key = Annotated[str, Field(pattern=r"^[!-~]+$")]

# SGLang's names for two settings.
ALIASES = {"lora_paths": "lora_modules", "max_loras_per_batch": "max_loras"}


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

    served_model_name: str | None = _flag(None, "What requests call the base; by default MODEL")
    tokenizer: str | None = _flag(None, "A hub id or a folder; by default MODEL")
    revision: str = _flag("main", "Of MODEL on the hub")
    chat_template: str | None = _flag(None, "A file, or the template itself, for the base")
    tool_call_parser: Literal[
        "auto", "none", "hermes", "qwen", "qwen25", "llama3_json", "llama3", "mistral"
    ] = _flag("auto", "How tool calls are written; auto reads the chat template")
    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek_r1", "deepseek-r1"] = _flag(
        "auto", "How reasoning is marked; auto reads the chat template"
    )
    allow_base_change: bool = _flag(False, "Start on other base weights than the catalogue's")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _flag(
        "auto", "auto is the model's on a GPU, and float32 on a CPU"
    )
    device: Literal["auto", "cuda", "cpu"] = _flag("auto", "auto takes GPUs if there are any")
    load_format: Literal["auto", "dummy"] = _flag("auto", "dummy is seeded random weights")

    max_model_len: int | None = _flag(None, "Prompt and output together", ge=2)
    gpu_memory_utilization: float = _flag(0.9, "The part of each GPU to use", gt=0, le=1)
    kv_cache_tokens: int | None = _flag(None, "The KV cache's size; by default by memory", ge=16)
    enable_prefix_caching: bool = _flag(True, "Reuse the KV cache of a repeated prefix")
    max_num_seqs: int = _flag(256, "Requests that a pipeline runs at once", ge=1)
    max_num_batched_tokens: int | None = _flag(
        None, "Tokens in a step: 2048 on a GPU, 512 on a CPU", ge=2
    )
    pipeline_parallel_size: int = _flag(1, "Stages in each pipeline", ge=1)
    tensor_parallel_size: int = _flag(1, "Must be 1", ge=1)
    pipelines: int = _flag(1, "Copies of the whole model", ge=1)
    max_pipelines: int | None = _flag(
        None, "Autoscaling adds pipelines up to this; by default --pipelines", ge=1
    )
    scale_down_seconds: float = _flag(
        60, "How long a pipeline must be spare before it is drained", ge=0
    )
    max_queued_requests: int | None = _flag(
        None,
        "Requests of one tenant that may wait at a pipeline: 4 x --max-num-seqs, at least 128",
        ge=0,
    )
    enforce_eager: bool = _flag(False, "No CUDA graphs")

    max_loras: int = _flag(8, "Slots in each stage", ge=1)
    max_lora_rank: int = _flag(64, "The highest rank accepted", ge=1)
    saved_module_slots: int = _flag(1, "Slots with room for a whole saved head and embedding", ge=0)
    lora_extra_vocab_size: int = _flag(256, "Tokens that an adapter may add", ge=0)
    host_cache_gb: float | None = _flag(None, "Each stage's host cache; by default by memory", ge=0)
    max_cpu_loras: int | None = _flag(None, "Adapters in each host cache", ge=0)
    lora_target_modules: _Words = _flag(
        ["all"], "Suffixes, layer ranges, packed names or re:PATTERN"
    )
    lora_strict_loading: bool = _flag(False, "Refuse adapters that are partial or have no effect")
    lora_modules: Annotated[dict[str, str], NoDecode] = _flag(
        {}, "NAME=SOURCE, registered at start"
    )
    adapter_root: _Words = _flag([], "Folders, s3:// or hf:// prefixes that a source may name")

    max_images: int = _flag(4, "Images in one request", ge=0)
    max_image_pixels: int = _flag(1 << 24, "Pixels in one image", ge=1)
    allowed_media_domains: _Words = _flag([], "Hosts, or host:port, that an image URL may name")

    api_key: _Key | None = _flag(None, "The key of the tenant `default`")
    admin_key: _Key | None = _flag(None, "The key for /admin, which makes tenants")
    metrics_key: _Key | None = _flag(None, "The key for /metrics")
    allow_anonymous: bool = _flag(False, "Serve without a key off loopback")
    enable_lora: Literal[True] = _flag(True, "Always on")
    enable_auto_tool_choice: Literal[True] = _flag(True, "Always on")

    @field_validator("lora_target_modules", "adapter_root", "allowed_media_domains", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        """Reads a list from a variable, which holds either words or a JSON array."""
        if isinstance(value, str):
            return json.loads(value) if value.startswith("[") else value.split()
        return value

    @field_validator("enable_lora", "enable_auto_tool_choice", mode="before")
    @classmethod
    def _true(cls, value: object) -> object:
        """Reads text as a boolean, which pydantic does not do for a Literal."""
        return str(value).lower() in ("true", "1", "yes", "on")

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _name_sources(cls, value: Any) -> object:
        """Reads --lora-modules, in any of vLLM's and SGLang's forms, as sources by name."""
        if isinstance(value, str):
            value = (
                json.loads(value) if value.startswith("[") else re.findall(r"\{.*?\}|\S+", value)
            )
        named: dict[str, str] = {}
        for name, source in (
            value.items() if isinstance(value, dict) else map(_name_and_source, value)
        ):
            if not is_name(name):
                raise ValueError(f"{name!r} is no adapter name. {NAME_RULE}")
            if named.setdefault(name, source) != source:
                raise ValueError(f"{name!r} is given twice")
        return named

    @model_validator(mode="after")
    def _fit_together(self) -> "Settings":
        """Refuses settings that contradict each other, and makes the paths absolute."""
        if self.tensor_parallel_size > 1:
            raise ValueError(
                "lorafleet splits a model by layers: use --pipeline-parallel-size in place of "
                "--tensor-parallel-size"
            )
        if self.saved_module_slots > self.max_loras:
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
        if self.base_name in self.lora_modules:
            raise ValueError("--lora-modules uses the base model's name")
        self.state_dir = Path(os.path.abspath(self.state_dir.expanduser()))
        if self.log_file:
            self.log_file = Path(os.path.abspath(self.log_file.expanduser()))
        return self

    @property
    def base_name(self) -> str:
        """The name by which requests ask for the base model."""
        return self.served_model_name or self.model

    @property
    def most_pipelines(self) -> int:
        return self.max_pipelines or self.pipelines

    @property
    def has_key(self) -> bool:
        return bool(self.api_key or self.admin_key or self.metrics_key)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _name_and_source(entry: Any) -> tuple[str, str]:
    """Reads one entry of --lora-modules: NAME=SOURCE, a hub id, or a JSON object."""
    if isinstance(entry, str) and not entry.startswith("{"):
        name, _, source = entry.partition("=")
        # As in SGLang, a hub id alone is also the name.
        entry = {"name": name, "path": entry if "/" in entry and "=" not in entry else source}
    elif isinstance(entry, str):
        entry = json.loads(entry)
    if isinstance(entry, dict) and "lora_name" in entry:
        if str(entry.get("pinned", False)).lower() != "false":
            raise ValueError('pin an adapter once it is served, with PATCH {"pinned": true}')
        entry = {key.removeprefix("lora_"): v for key, v in entry.items() if key != "pinned"}
    if (
        not isinstance(entry, dict)
        or entry.keys() - {"base_model_name"} != {"name", "path"}
        or not entry["path"]
    ):
        raise ValueError('an entry is NAME=SOURCE, or {"name": …, "path": …}')
    return str(entry["name"]), entry["path"]


def load_settings(flags: dict[str, Any], config: str | None = None) -> Settings:
    """Merges the sources of settings: a flag beats a variable, which beats the file.

    An error names the flag, variable or line of the file that the wrong value came from.
    """
    config = config or os.environ.get("LORAFLEET_CONFIG")
    names = [*Settings.model_fields, *ALIASES]
    from_file = read_config_file(Path(config), names) if config else {}
    environment = {name.upper(): value for name, value in os.environ.items()}
    variables = {n: environment[v] for n in names if (v := _variable(n)) in environment}
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    layers: list[tuple[dict[str, Any], Callable[[str], str]]] = [
        (from_file, lambda name: f"{name.replace('_', '-')} in {config}"),
        (variables, _variable),
        (flags, lambda name: f"--{name.replace('_', '-')}"),
    ]
    for layer, origin in layers:
        for given, value in layer.items():
            name = ALIASES.get(given, given)
            if name != given and name in layer:
                raise SetupError(f"{origin(given)} is another name for {origin(name)}. Give one.")
            values[name], origins[name] = value, origin(given)
    try:
        return Settings(**values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing":
                message = "Name a MODEL"
            elif problem["loc"]:
                message = f"{origins[str(problem['loc'][0])]}: {message}"
            problems.append(f"{message}.")
        raise SetupError(" ".join(problems)) from None


def _variable(name: str) -> str:
    return f"LORAFLEET_{name.upper()}"
