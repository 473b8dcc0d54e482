"""Reads a config's rotary position embeddings into a table of frequencies."""

from dataclasses import dataclass
from typing import Any

import torch

from lorafleet.registry.errors import SetupError


@dataclass(frozen=True)
class Rope:
    """A table of rotary position embeddings, and the longest sequence for which it holds.

    `scale` multiplies the cosines and sines, as YaRN and LongRoPE ask. Each frequency turns two
    numbers at the start of a head, so a shorter table leaves the rest of the head as it is.
    """

    frequencies: tuple[float, ...]
    scale: float
    max_positions: int


def no_rope(config: Any) -> Rope:
    return Rope((), 1.0, config.max_position_embeddings)


def head_size(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def layer_config(config: Any, layer: int) -> Any:
    """Returns the config as one layer sees it. In Gemma 4 the heads differ from layer to layer."""
    return config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config


def read_rope(config: Any, layer: int = 0) -> Rope:
    """Reads the model's one table, or a layer's if the config has one for each kind of layer."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config, options, by_type = layer_config(config, layer), config.rope_parameters, {}
    if "full_attention" in options or "sliding_attention" in options:
        by_type["layer_type"] = config.layer_types[layer]
        options = options[by_type["layer_type"]]
    kind = options.get("rope_type")
    if kind not in ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"):
        raise SetupError(f"lorafleet does not compute RoPE of type {kind!r}.")
    turned = int(head_size(config) * options.get("partial_rotary_factor", 1.0))
    if kind == "default":
        exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
        frequencies, scale = 1.0 / options["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, **by_type)
    # Past these lengths dynamic and longrope change the frequencies of tokens already cached.
    limit = config.max_position_embeddings
    if kind == "longrope":
        limit = options["original_max_position_embeddings"]
    elif kind == "yarn" and options.get("factor"):
        limit = max(limit, int(options["factor"] * options["original_max_position_embeddings"]))
    return Rope(tuple(frequencies.tolist()), float(scale), limit)
