"""A model's sites: the places where an adapter's tensors can act.

The plan places tensors by this list and the decoder is built from it, so nothing can be accepted
that would not be applied.
"""

from dataclasses import dataclass
from typing import Literal

from lorafleet.registry.model import ModelSpec

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"


@dataclass(frozen=True)
class Site:
    """A module, by the path that PEFT gives it.

    `layer` is -1 before the first layer and the number of layers after the last. Sites of one
    `group` read the same input and are computed by one matrix product, side by side.
    """

    path: str
    kind: Literal["linear", "embedding", "head", "norm"]
    layer: int
    inputs: int
    outputs: int
    group: str
    bias: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_end(self) -> bool:
        """The embedding and the head: a row for each token, and one weight on a tied base."""
        return self.kind in ("embedding", "head")

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.kind == "norm":
            return (self.outputs,)
        if self.kind == "embedding":
            return (self.inputs, self.outputs)
        return (self.outputs, self.inputs)


def list_sites(spec: ModelSpec) -> list[Site]:
    """Every module that has weights, in the order of computation."""
    hidden, inner, traits = spec.hidden, spec.intermediate, spec.traits
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    head_norms = ("q_norm", "k_norm") if traits.qk_norm else ()

    def norm(path: str, layer: int, width: int) -> Site:
        return Site(path, "norm", layer, width, width, path)

    def linears(
        parent: str, layer: int, group: str, inputs: int, bias: bool, **outputs: int
    ) -> list[Site]:
        return [
            Site(f"{parent}.{name}", "linear", layer, inputs, width, f"{parent}.{group}", bias)
            for name, width in outputs.items()
        ]

    modules = [Site(EMBEDDING, "embedding", -1, spec.vocab, hidden, EMBEDDING)]
    for i in range(spec.layers):
        layer = f"model.layers.{i}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        modules += [
            norm(f"{layer}.input_layernorm", i, hidden),
            *linears(
                attn,
                i,
                "qkv_proj",
                hidden,
                traits.qkv_bias,
                q_proj=queries,
                k_proj=keys,
                v_proj=keys,
            ),
            *(norm(f"{attn}.{name}", i, spec.head_dim) for name in head_norms),
            *linears(attn, i, "o_proj", queries, traits.o_bias, o_proj=hidden),
            norm(f"{layer}.post_attention_layernorm", i, hidden),
            *linears(
                mlp, i, "gate_up_proj", hidden, traits.mlp_bias, gate_proj=inner, up_proj=inner
            ),
            *linears(mlp, i, "down_proj", inner, traits.mlp_bias, down_proj=hidden),
        ]
    return [
        *modules,
        norm(FINAL_NORM, spec.layers, hidden),
        Site(HEAD, "head", spec.layers, hidden, spec.vocab, HEAD),
    ]


def stage_layers(layers: int, stages: int) -> list[range]:
    """Each stage's range of `Site.layer`. Earlier stages take the odd layers: they have no head."""
    size, odd = divmod(layers, stages)
    borders = [-1, *(i * size + min(i, odd) for i in range(1, stages)), layers + 1]
    return [range(borders[i], borders[i + 1]) for i in range(stages)]
