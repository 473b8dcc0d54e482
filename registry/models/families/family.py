"""A row of the table of families, and the pieces that several families' rows are made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import LayerSpec
from lorafleet.registry.models.traits import Experts, Traits


@dataclass(frozen=True)
class Family:
    """One row of the table of families, which is keyed by the config's `model_type`."""

    architectures: tuple[str, ...]
    traits: Callable[[Any], Traits]  # of the language model's config
    prefix: str = "model"  # the language model's path
    towers: tuple[str, ...] = ()  # the modules that turn an image into embeddings
    # How the names of a checkpoint's tensors start, if they play no part in its answers.
    unused: tuple[str, ...] = ()
    # Given the config, a layer's index and the standard layer, returns the family's own.
    layer: Callable[[Any, int, LayerSpec], LayerSpec] | None = None
    audio: tuple[str, ...] = ()  # the modules that hear, which are neither read nor run
    # The config's keys for tokens that stand for images and the like, if it embeds them as padding.
    placeholders: tuple[str, ...] = ()
    eps_key: str = "rms_norm_eps"


def same_window(c: Any) -> tuple[int, ...]:
    return (getattr(c, "sliding_window", None) or 0,) * int(c.num_hidden_layers)


def windows_by_layer_type(c: Any) -> tuple[int, ...]:
    sizes = {"full_attention": 0, "sliding_attention": c.sliding_window}
    for kind in c.layer_types:
        if sizes.get(kind) is None:
            raise SetupError(
                f"layer_types holds {kind!r}; lorafleet computes full_attention, and "
                "sliding_attention where a sliding_window is in use."
            )
    return tuple(sizes[kind] for kind in c.layer_types)


def full_attention(c: Any, **more: Any) -> Traits:
    """Returns the traits of a model without sliding windows."""
    return Traits((0,) * c.num_hidden_layers, c.attention_bias, c.attention_bias, **more)


def in_every_layer(c: Any, **names: Any) -> Experts:
    layers = tuple(range(c.num_hidden_layers))
    return Experts(
        layers, c.num_local_experts, c.num_experts_per_tok, c.intermediate_size, True, **names
    )


def only(traits: Callable[[Any], Traits], *model_types: str) -> Callable[[Any], Traits]:
    """Wraps `traits` for a vision model whose config could hold any language model."""

    def read(c: Any) -> Traits:
        if c.model_type not in model_types:
            raise SetupError(
                f"Its language model is a {c.model_type}; in this family, lorafleet serves "
                f"{' and '.join(model_types)}."
            )
        return traits(c)

    return read


def with_norms(layer: LayerSpec, before: tuple[str | None, str | None]) -> LayerSpec:
    """Gives a layer these norms before its two blocks, and a norm after each."""
    first = layer.with_sublayer(0, before=before[0], after="post_attention_layernorm")
    return first.with_sublayer(1, before=before[1], after="post_feedforward_layernorm")
