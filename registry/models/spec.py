"""Reads a base model's config.json into a `ModelSpec`, through the table of families."""

import itertools
import json
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import (
    Attention,
    Block,
    GatedMlp,
    LatentAttention,
    LayerSpec,
    Mixture,
    PagedAttention,
    Shape,
)
from lorafleet.registry.models.families import FAMILIES
from lorafleet.registry.models.quantization.schemes import Scheme, read_scheme
from lorafleet.registry.models.refusal import check_family, describe, quantization_of
from lorafleet.registry.models.rope import Rope, head_size, layer_config, no_rope, read_rope
from lorafleet.registry.models.sites import NormStyle
from lorafleet.registry.models.traits import Traits
from lorafleet.registry.models.vision import Vision, read_vision, skeleton

Idle = Literal["audio_tower", "shared_kv"]

MODELOPT = "hf_quant_config.json"  # where NVIDIA's quantised checkpoints say that they are
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The key under which the families with each activation name it, and its names.
_ACTIVATIONS = {
    "silu": ("hidden_act", ("silu", "swish")),
    "gelu": ("hidden_activation", ("gelu_pytorch_tanh", "gelu_new")),
    "relu2": ("mlp_hidden_act", ("relu2",)),
}


@dataclass(frozen=True)
class ModelSpec:
    """All that the decoder needs to know of a model, so that a stage never reads its config.

    The sizes and the traits describe the standard layer. Sites, caches and the decoder are all
    built from `stack`, the list of layers.
    """

    family: str
    layers: int
    hidden: int
    intermediate: int  # 0 if the family has no dense feed-forward block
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
    unused: tuple[str, ...] = ()  # how the names start of stored tensors that are not read
    own_layers: tuple[LayerSpec, ...] = ()  # of a family that departs from the standard layer
    audio: tuple[str, ...] = ()  # the modules that hear, which are neither read nor run
    stand_ins: tuple[tuple[int, int], ...] = ()  # tokens, each with the one that it is embedded as
    quantization: Scheme | None = None  # of the checkpoint

    @property
    def embedding(self) -> str:
        """The path of the token embedding."""
        return f"{self.prefix}.{self.traits.embedding}"

    @property
    def norm(self) -> NormStyle:
        return NormStyle(self.norm_eps, self.traits.norm_offset)

    @cached_property
    def stack(self) -> tuple[LayerSpec, ...]:
        return self.own_layers[: self.layers] or tuple(map(self.standard_layer, range(self.layers)))

    @property
    def attention(self) -> PagedAttention:
        """The first block of attention, for whose heads a step's work items are cut."""
        return next(s.mixer for s in self.stack if isinstance(s.mixer, PagedAttention))

    @property
    def stream(self) -> int:
        """How many numbers a stage passes to the next for each token."""
        return self.hidden + self.layers * self.traits.per_layer_width

    @property
    def window(self) -> int:
        """The most tokens that a sliding layer sees, or 0 if the model has no such layer."""
        return max(block.window for block in self.paged().values())

    def paged(self, layers: Container[int] | None = None) -> dict[str, PagedAttention]:
        """Returns the blocks of these layers, or of all, that have a KV cache of their own."""
        return {
            at: block
            for at, block in self.blocks(layers).items()
            if isinstance(block, PagedAttention) and block.kv_from is None
        }

    @cached_property
    def borrowers(self) -> dict[int, int]:
        """The layers that read another's KV cache, each with that other layer."""
        return {
            i: layer.mixer.kv_from
            for i, layer in enumerate(self.stack)
            if isinstance(layer.mixer, PagedAttention) and layer.mixer.kv_from is not None
        }

    @cached_property
    def idle(self) -> dict[str, Idle]:
        """The modules that files may hold though they play no part here, each with the reason."""
        unshared = (
            f"{self.layer_path(i)}.{self.stack[i].mixer.name}.{name}"
            for i in self.borrowers
            for name in ("k_proj", "v_proj", "k_norm")
        )
        return {**dict.fromkeys(self.audio, "audio_tower"), **dict.fromkeys(unshared, "shared_kv")}

    def why_idle(self, path: str) -> Idle | None:
        """Returns the reason if `path` is, or lies in, one of the idle modules."""
        holders = itertools.accumulate(path.split(".", 8), "{}.{}".format)
        return next(filter(None, map(self.idle.get, holders)), None)

    @property
    def gated_experts(self) -> bool:
        return self.traits.experts is None or self.traits.experts.gated

    @property
    def recurrent(self) -> bool:
        """Whether some layer carries a state from token to token, which cannot be turned back."""
        return any(layer.mixer.state_shapes() for layer in self.stack)

    def layer_path(self, index: int) -> str:
        return f"{self.prefix}.layers.{index}"

    def blocks(self, layers: Container[int] | None = None) -> dict[str, Block]:
        """Returns the blocks of these layers, or of all, by path."""
        return {
            f"{self.layer_path(i)}.{block.name}": block
            for i, layer in enumerate(self.stack)
            if layers is None or i in layers
            for _, block, _ in layer.sublayers
        }

    def constants(self, layers: Container[int] | None = None) -> dict[str, Shape]:
        """Returns the tensors of these layers, or of all, that belong to no site."""
        return {
            name: shape
            for i, layer in enumerate(self.stack)
            if layers is None or i in layers
            for name, shape in layer.constants(self.layer_path(i)).items()
        }

    def standard_layer(self, index: int) -> LayerSpec:
        """Returns Llama's layer, with the biases, windows, experts and so on of the traits."""
        traits, scale = self.traits, self.traits.scales.attention
        mixer: Block = Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope=self.rope,
            window=traits.windows[index],
            scale=scale,
            qkv_bias=traits.qkv_bias,
            o_bias=traits.o_bias,
            qk_norm=self.norm if traits.qk_norm else None,
        )
        if traits.latent:
            assert scale is not None
            mixer = LatentAttention(
                heads=self.heads,
                rope=self.rope,
                latent=traits.latent,
                rotated_dim=self.head_dim,
                scale=scale,
                bias=traits.qkv_bias,
            )
        if traits.experts and index in traits.experts.layers:
            return LayerSpec.of(mixer, Mixture.of(traits.experts, traits.mlp_bias))
        return LayerSpec.of(
            mixer,
            GatedMlp(inner=self.intermediate, bias=traits.mlp_bias, activation=traits.activation),
        )


def read_spec(folder: Path) -> ModelSpec:
    """Reads a model's config, refusing whatever the decoder would compute differently."""
    path = folder / "config.json"
    try:
        raw = dict(json.loads(path.read_bytes()))
        if (folder / MODELOPT).exists():
            own = json.loads((path := folder / MODELOPT).read_bytes()).get("quantization", {})
            raw.setdefault("quantization_config", {"quant_method": "modelopt", **own})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SetupError(f"Cannot read the model's {path}: {error}") from error
    check_family(raw)
    try:
        scheme = read_scheme(declared) if (declared := quantization_of(raw)) else None
        return replace(_read_model(_read_config(folder)), quantization=scheme)
    except SetupError as error:
        raise SetupError(f"{describe(raw)} {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise SetupError(f"{describe(raw)} Its config cannot be read: {error!r}.") from error


def _read_model(whole: Any) -> ModelSpec:
    config, family = whole.get_text_config(), FAMILIES[whole.model_type]
    standard = layer_config(config, 0)
    head_dim, kv_heads = head_size(standard), standard.num_key_value_heads
    if head_dim % 2 or config.num_attention_heads % kv_heads:
        raise SetupError("The head size must be even, and the heads a multiple of the KV heads.")
    traits = family.traits(config)
    if any(getattr(own, "is_causal", True) is False for own in (whole, config)):
        raise SetupError("The config sets is_causal to false; lorafleet's attention is causal.")
    rope = _first_rope(config, traits.partial_rope) if traits.rope else no_rope(config)
    key, names = _ACTIVATIONS[traits.activation]
    if (found := getattr(config, key)) not in names:
        raise SetupError(f"{key} is {found!r}; in this family lorafleet computes only {names[0]}.")
    if family.placeholders and config.pad_token_id is None:
        raise SetupError("It needs a pad_token_id, as which an image's tokens are embedded.")
    tied, vision = bool(getattr(config, "tie_word_embeddings", False)), None
    if family.towers:
        model = skeleton(whole)  # the outer and the inner config may disagree about tying
        tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        if whole.vision_config:
            vision = read_vision(model, family.towers, len(rope.frequencies))
    spec = ModelSpec(
        family=whole.model_type,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=getattr(config, "intermediate_size", 0),
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=config.vocab_size,
        norm_eps=getattr(config, family.eps_key),
        tied=tied,
        dtype=str(whole.dtype or config.dtype or "float32").removeprefix("torch."),
        traits=traits,
        rope=rope,
        prefix=family.prefix,
        vision=vision,
        unused=tuple(start.format(layers=config.num_hidden_layers) for start in family.unused),
        audio=family.audio,
        stand_ins=tuple((getattr(whole, key), config.pad_token_id) for key in family.placeholders),
    )
    if family.layer is None:
        return spec
    own = tuple(family.layer(config, i, layer) for i, layer in enumerate(spec.stack))
    return replace(spec, own_layers=own)


def _first_rope(config: Any, partial: bool) -> Rope:
    """Checks every layer's table, and returns the first with the length for which all hold."""
    ropes = [read_rope(config, i) for i in range(config.num_hidden_layers)]
    for i, rope in enumerate(ropes):
        if not partial and 2 * len(rope.frequencies) != head_size(layer_config(config, i)):
            raise SetupError("partial_rotary_factor is set, but this family rotates whole heads.")
    return replace(ropes[0], max_positions=min(rope.max_positions for rope in ropes))


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise many unrelated types
        raise SetupError(f"transformers cannot read {folder / 'config.json'}: {error}") from error
