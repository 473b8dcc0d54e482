"""Reads a base model's config.json into a `ModelSpec`, through the table of families."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.families import FAMILIES, Traits
from lorafleet.registry.models.vision import Vision, read_vision, skeleton

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Rope:
    """A table of rotary position embeddings, and the longest sequence for which it holds.

    `scale` multiplies the cosines and sines, as YaRN and LongRoPE ask.
    """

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
    head_dim: int  # under latent attention, of the rotated part alone
    vocab: int
    norm_eps: float
    tied: bool
    dtype: str
    traits: Traits
    rope: Rope
    prefix: str = "model"
    vision: Vision | None = None

    @property
    def embedding(self) -> str:
        """The path of the token embedding."""
        return f"{self.prefix}.embed_tokens"


def read_spec(folder: Path) -> ModelSpec:
    """Reads a model's config, refusing whatever the decoder would compute differently."""
    whole = _read_config(folder)
    config, family = whole.get_text_config(), FAMILIES[whole.model_type]
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act is {config.hidden_act!r}; lorafleet computes only silu.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("The head size must be even, and the heads a multiple of the KV heads.")
    tied, vision = bool(getattr(config, "tie_word_embeddings", False)), None
    if family.towers:
        model = skeleton(whole)  # the outer and the inner config may disagree about tying
        tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        vision = read_vision(model, family.towers, head_dim // 2)
    return ModelSpec(
        family=whole.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        tied=tied,
        dtype=str(whole.dtype or config.dtype or "float32").removeprefix("torch."),
        traits=family.traits(config),
        rope=_read_rope(config, head_dim),
        prefix=family.prefix,
        vision=vision,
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
