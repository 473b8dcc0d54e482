"""Reads a config's rotary position embeddings into a table of frequencies."""

from dataclasses import dataclass
from typing import Any

import torch

from lorafleet.registry.errors import SetupError


@dataclass(frozen=True)
class Rope:
    """A table of rotary position embeddings, and the longest sequence for which it holds.

    `scale` multiplies the cosines and sines, as YaRN and LongRoPE ask.
    """

    frequencies: tuple[float, ...]
    scale: float
    max_positions: int


def read_rope(config: Any, head_dim: int) -> Rope:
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
