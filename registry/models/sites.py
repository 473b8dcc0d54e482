"""A model's sites: the places where an adapter's tensors can act.

The plan places tensors by this list and the decoder is built from it, so nothing can be accepted
that would not be applied.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from lorafleet.registry.models.spec import ModelSpec
from lorafleet.registry.models.vision import TowerModule

HEAD = "lm_head"


@dataclass(frozen=True)
class Site:
    """A module, or a parameter that holds every expert's weight, by the path that PEFT gives it.

    `layer` is -1 before the first layer and the number of layers after the last. Linear sites of
    one `group` read the same input and are computed by one matrix product, side by side.
    """

    path: str
    kind: Literal["linear", "experts", "embedding", "head", "norm"]
    layer: int
    inputs: int
    outputs: int
    group: str
    bias: bool = False
    experts: int = 0
    tower: bool = False  # on the image side
    patch: tuple[int, ...] = ()  # of a convolution: its inputs, as channels and a kernel

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_end(self) -> bool:
        """Whether this is the embedding or the head, which a tied base stores as one weight."""
        return self.kind in ("embedding", "head")

    @property
    def in_attention(self) -> bool:
        return ".self_attn." in self.path

    @property
    def halves(self) -> int:
        """How many projections lie side by side in this one weight: 2 for gate and up."""
        return 2 if self.name == "gate_up_proj" else 1

    @property
    def weight_name(self) -> str:
        return self.path if self.experts else f"{self.path}.weight"

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.kind == "norm":
            return (self.outputs,)
        if self.kind == "embedding":
            return (self.inputs, self.outputs)
        if self.experts:
            return (self.experts, self.outputs, self.inputs)
        return (self.outputs, *(self.patch or (self.inputs,)))

    def of_one_expert(self, path: str) -> "Site":
        """Returns the site that one expert's projection would be, as older files store it."""
        return replace(
            self, path=path, kind="linear", outputs=self.outputs // self.halves, experts=0
        )


def list_sites(spec: ModelSpec) -> list[Site]:
    """Returns every site of the model, in the order in which the decoder computes them."""
    sites = [Site(spec.embedding, "embedding", -1, spec.vocab, spec.hidden, spec.embedding)]
    sites += map(_in_tower, spec.vision.modules if spec.vision else ())
    for i in range(spec.layers):
        layer = f"{spec.prefix}.layers.{i}"
        attention = _latent_attention if spec.traits.latent else _attention
        sites += [
            _norm(f"{layer}.input_layernorm", i, spec.hidden),
            *attention(spec, f"{layer}.self_attn", i),
            _norm(f"{layer}.post_attention_layernorm", i, spec.hidden),
            *_feed_forward(spec, layer, i),
        ]
    head = Site(HEAD, "head", spec.layers, spec.hidden, spec.vocab, HEAD)
    return [*sites, _norm(f"{spec.prefix}.norm", spec.layers, spec.hidden), head]


def _norm(path: str, layer: int, width: int) -> Site:
    return Site(path, "norm", layer, width, width, path)


def _linear(
    path: str, layer: int, inputs: int, outputs: int, bias: bool = False, group: str = ""
) -> Site:
    return Site(path, "linear", layer, inputs, outputs, group or path, bias)


def _attention(spec: ModelSpec, at: str, i: int) -> list[Site]:
    traits, queries, keys = spec.traits, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    return [
        *(
            _linear(f"{at}.{name}", i, spec.hidden, width, traits.qkv_bias, f"{at}.qkv_proj")
            for name, width in widths.items()
        ),
        *(
            _norm(f"{at}.{name}", i, spec.head_dim)
            for name in ("q_norm", "k_norm")
            if traits.qk_norm
        ),
        _linear(f"{at}.o_proj", i, queries, spec.hidden, traits.o_bias),
    ]


def _latent_attention(spec: ModelSpec, at: str, i: int) -> list[Site]:
    latent, bias, hidden = spec.traits.latent, spec.traits.qkv_bias, spec.hidden
    assert latent is not None
    queries = spec.heads * (latent.plain_dim + spec.head_dim)
    query_sites = [_linear(f"{at}.q_proj", i, hidden, queries)]
    if latent.q_rank:
        query_sites = [
            _linear(f"{at}.q_a_proj", i, hidden, latent.q_rank, bias),
            _norm(f"{at}.q_a_layernorm", i, latent.q_rank),
            _linear(f"{at}.q_b_proj", i, latent.q_rank, queries),
        ]
    return [
        *query_sites,
        _linear(f"{at}.kv_a_proj_with_mqa", i, hidden, latent.kv_rank + spec.head_dim, bias),
        _norm(f"{at}.kv_a_layernorm", i, latent.kv_rank),
        _linear(
            f"{at}.kv_b_proj", i, latent.kv_rank, spec.heads * (latent.plain_dim + latent.value_dim)
        ),
        _linear(f"{at}.o_proj", i, spec.heads * latent.value_dim, hidden, bias),
    ]


def _gated(spec: ModelSpec, at: str, i: int, inner: int) -> list[Site]:
    bias = spec.traits.mlp_bias
    return [
        _linear(f"{at}.gate_proj", i, spec.hidden, inner, bias, f"{at}.gate_up_proj"),
        _linear(f"{at}.up_proj", i, spec.hidden, inner, bias, f"{at}.gate_up_proj"),
        _linear(f"{at}.down_proj", i, inner, spec.hidden, bias),
    ]


def _feed_forward(spec: ModelSpec, layer: str, i: int) -> list[Site]:
    experts, hidden = spec.traits.experts, spec.hidden
    if experts is None or i not in experts.layers:
        return _gated(spec, f"{layer}.mlp", i, spec.intermediate)
    at = f"{layer}.{experts.block}"
    shapes = {"gate_up_proj": (hidden, 2 * experts.inner), "down_proj": (experts.inner, hidden)}
    return [
        _linear(f"{at}.{experts.router}", i, hidden, experts.count),
        *(
            Site(
                f"{at}.experts.{name}", "experts", i, *shape, f"{at}.experts", experts=experts.count
            )
            for name, shape in shapes.items()
        ),
        *(
            _gated(spec, f"{at}.shared_experts", i, experts.shared_inner)
            if experts.shared_inner
            else ()
        ),
    ]


def _in_tower(module: TowerModule) -> Site:
    outputs, *inputs = module.weight_shape
    if module.is_norm:
        return replace(_norm(module.path, -1, outputs), bias=module.bias, tower=True)
    site = _linear(module.path, -1, math.prod(inputs), outputs, module.bias)
    return replace(site, tower=True, patch=tuple(inputs) if len(inputs) > 1 else ())


def label(path: str) -> str:
    """Returns a short name that tells a module from the others of its layer."""
    parts = path.split(".")
    if {"visual", "vision_model", "connector"} & set(parts):
        return f"vision {parts[-2 if parts[-1].isdigit() else -1]}"
    return ".".join(parts[-2:]) if path.rpartition(".")[0].endswith("experts") else parts[-1]


def stage_layers(layers: int, stages: int) -> list[range]:
    """Returns each stage's range of `Site.layer`.

    Layers that do not divide evenly go to the earlier stages, since the last also has the head.
    """
    size, odd = divmod(layers, stages)
    borders = [-1, *(i * size + min(i, odd) for i in range(1, stages)), layers + 1]
    return [range(borders[i], borders[i + 1]) for i in range(stages)]
