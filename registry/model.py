"""A base model's shape, read from its config.json through a table of families."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lorafleet.registry.errors import SetupError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Traits:
    """Where families differ. `windows` has a sliding window, or 0, for each layer."""

    windows: tuple[int, ...]
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float
    max_positions: int


@dataclass(frozen=True)
class ModelSpec:
    """All that the decoder needs to know of a model, so that a stage never reads its config."""

    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_eps: float
    tied: bool
    dtype: str
    traits: Traits
    rope: Rope


def _windows_by_layer_type(config: Any) -> tuple[int, ...]:
    sizes = {"full_attention": 0, "sliding_attention": config.sliding_window}
    for kind in config.layer_types:
        if sizes.get(kind) is None:
            raise SetupError(
                f"layer_types holds {kind!r}; lorafleet computes full_attention, and "
                "sliding_attention where a sliding_window is in use."
            )
    return tuple(sizes[kind] for kind in config.layer_types)


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    traits: Callable[[Any], Traits]


FAMILIES = {
    "llama": Family(
        ("LlamaForCausalLM",),
        lambda c: Traits(
            (0,) * c.num_hidden_layers, c.attention_bias, c.attention_bias, c.mlp_bias
        ),
    ),
    "mistral": Family(
        ("MistralForCausalLM",),
        lambda c: Traits((c.sliding_window or 0,) * c.num_hidden_layers),
    ),
    # What transformers calls a Mistral whose config has layer_types.
    "ministral": Family(
        ("MistralForCausalLM", "MinistralForCausalLM"), lambda c: Traits(_windows_by_layer_type(c))
    ),
    "qwen2": Family(
        ("Qwen2ForCausalLM",), lambda c: Traits(_windows_by_layer_type(c), qkv_bias=True)
    ),
    "qwen3": Family(
        ("Qwen3ForCausalLM",),
        lambda c: Traits(
            _windows_by_layer_type(c), c.attention_bias, c.attention_bias, qk_norm=True
        ),
    ),
}


def read_spec(folder: Path) -> ModelSpec:
    """Reads a model's config, refusing whatever the decoder would compute differently."""
    config = _read_config(folder)
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act is {config.hidden_act!r}; lorafleet computes only silu.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("The head size must be even, and the heads a multiple of the KV heads.")
    return ModelSpec(
        family=config.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        tied=bool(config.tie_word_embeddings),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        traits=FAMILIES[config.model_type].traits(config),
        rope=_read_rope(config, head_dim),
    )


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    path = folder / "config.json"
    try:
        raw = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"Cannot read the model's {path}: {error}") from error
    if raw.get("quantization_config") or raw.get("quantization"):
        raise SetupError(
            "This checkpoint is quantised. Serve the float32, bfloat16 or float16 model that it "
            "was made from; adapters trained on the quantised one are accepted there."
        )
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None or not set(raw.get("architectures") or ()) <= set(family.architectures):
        served = sorted({name for entry in FAMILIES.values() for name in entry.architectures})
        found = raw.get("architectures") or raw.get("model_type")
        raise SetupError(f"lorafleet serves {', '.join(served)}; this model is {found}.")
    if raw.get("is_causal") is False:
        raise SetupError("The config sets is_causal to false; lorafleet's attention is causal.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise many unrelated types
        raise SetupError(f"transformers cannot read {path}: {error}") from error


def _read_rope(config: Any, head_dim: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    options = config.rope_parameters
    kind = options.get("rope_type")
    if kind not in ("default", "linear", "dynamic", "llama3", "yarn", "longrope"):
        raise SetupError(f"lorafleet does not compute RoPE of type {kind!r}.")
    if options.get("partial_rotary_factor", 1.0) != 1.0:
        raise SetupError("partial_rotary_factor is set; lorafleet rotates whole heads.")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / options["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    # Past these lengths dynamic and longrope change the frequencies of tokens already cached.
    limit = config.max_position_embeddings
    if kind == "longrope":
        limit = options["original_max_position_embeddings"]
    elif kind == "yarn" and options.get("factor"):
        limit = max(limit, int(options["factor"] * options["original_max_position_embeddings"]))
    return Rope(tuple(frequencies.tolist()), float(scale), limit)
