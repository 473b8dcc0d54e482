"""A model's sites: the places where an adapter's tensors can act.

The plan places tensors by this list and the decoder is built from it, so nothing can be accepted
that would not be applied.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from lorafleet.registry.models.traits import Experts
from lorafleet.registry.models.vision import INNER, TowerModule

if TYPE_CHECKING:  # a spec's blocks declare their sites with this module
    from lorafleet.registry.models.spec import ModelSpec

HEAD = "lm_head"
SCORE = "score"  # a classifier's head, which its adapter brings whole
# The modules that make each layer's own embedding of a token, within the language model.
PER_LAYER_TABLE = "embed_tokens_per_layer"
PER_LAYER_PROJECTION = "per_layer_model_projection"
PER_LAYER_NORM = "per_layer_projection_norm"
_TOWERS = {
    "visual", "vision_model", "connector", "vision_tower", "multi_modal_projector", "embed_vision",
}  # fmt: skip
_AMBIGUOUS = ("attn.norm", "mixer.norm", "router.proj")

Kind = Literal["linear", "experts", "embedding", "head", "norm", "score"]


@dataclass(frozen=True)
class NormStyle:
    """How an RMS norm computes. It multiplies by `offset` + its weight."""

    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Site:
    """A module, or a parameter that holds every expert's weight, by the path that PEFT gives it.

    `layer` is -1 before the first layer and the number of layers after the last. Linear sites of
    one `group` read the same input and are computed by one matrix product, side by side.
    """

    path: str
    kind: Kind
    layer: int
    inputs: int
    outputs: int
    group: str
    bias: bool = False
    experts: int = 0
    tower: bool = False  # on the image side
    patch: tuple[int, ...] = ()  # of a convolution: its inputs, as channels and a kernel
    in_attention: bool = False  # or in whichever block mixes the layer's tokens
    halves: int = 1  # 2 where each expert's gate and up lie side by side in the weight
    style: NormStyle | None = None  # of a norm that the decoder computes
    sliced: bool = False  # in the model it is some rows of one module, whose path is `group`
    interleaved: bool = False  # as `Experts` says

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_end(self) -> bool:
        """Whether this is the embedding or the head, which a tied base stores as one weight."""
        return self.kind in ("embedding", "head") and self.name != PER_LAYER_TABLE

    @property
    def stays_quantized(self) -> bool:
        """Whether a GPU holds it quantised, if it comes so. Any other is dequantised at load."""
        return self.kind in ("linear", "experts") and not self.tower

    @property
    def weight_name(self) -> str:
        return self.path if self.experts else f"{self.path}.weight"

    @property
    def bias_name(self) -> str:
        return f"{self.path}_bias" if self.experts else f"{self.path}.bias"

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
            self,
            path=path,
            kind="linear",
            outputs=self.outputs // self.halves,
            experts=0,
            halves=1,
            bias=False,
        )


@dataclass(frozen=True)
class SiteList:
    """Collects the sites that blocks declare, by names that are relative to `path`."""

    path: str
    layer: int
    in_attention: bool = False
    all: list[Site] = field(default_factory=list)

    def inside(self, name: str) -> "SiteList":
        """Returns a view for a submodule, which adds to the same list."""
        return replace(self, path=f"{self.path}.{name}")

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = False) -> None:
        self.group(name, inputs, {name: outputs}, bias)

    def group(
        self,
        group: str,
        inputs: int,
        widths: dict[str, int],
        bias: bool = False,
        fused: bool = False,
    ) -> None:
        """Adds up to three projections of one input, which the decoder computes as `group`.

        If the model has them `fused` in one module of that name, they are one site.
        """
        for name, outputs in ({group: sum(widths.values())} if fused else widths).items():
            self._add(name, "linear", inputs, outputs, group, bias=bias)

    def slices(self, module: str, inputs: int, widths: dict[str, int]) -> None:
        """Adds a group that is one module in the model, whose rows some trainers adapt apart."""
        for name, outputs in widths.items():
            self._add(name, "linear", inputs, outputs, module, sliced=True)

    def norm(self, name: str, width: int, style: NormStyle) -> None:
        self._add(name, "norm", width, width, name, style=style)

    def embedding(self, name: str, vocab: int, width: int) -> None:
        self._add(name, "embedding", vocab, width, name)

    def experts(self, experts: Experts, width: int) -> None:
        """Adds the two parameters of experts whose inputs and outputs are `width` wide."""
        halves = 1 + experts.gated
        for name, inputs, outputs, own in (
            (experts.first, width, halves * experts.inner, halves),
            ("down_proj", experts.inner, width, 1),
        ):
            self._add(
                f"experts.{name}", "experts", inputs, outputs, "experts", bias=experts.bias,
                experts=experts.count, halves=own, interleaved=experts.interleaved,
            )  # fmt: skip

    def _add(
        self, name: str, kind: Kind, inputs: int, outputs: int, group: str, **more: Any
    ) -> None:
        path, group = f"{self.path}.{name}", f"{self.path}.{group}"
        more["in_attention"] = self.in_attention
        self.all.append(Site(path, kind, self.layer, inputs, outputs, group, **more))


def list_sites(spec: "ModelSpec") -> list[Site]:
    """Returns every site of the model, in the order in which the decoder computes them."""
    inputs = SiteList(spec.prefix, -1)
    inputs.embedding(spec.traits.embedding, spec.vocab, spec.hidden)
    if width := spec.traits.per_layer_width:
        inputs.embedding(PER_LAYER_TABLE, spec.vocab, spec.layers * width)
        inputs.linear(PER_LAYER_PROJECTION, spec.hidden, spec.layers * width)
        # The model first divides this norm's input by √hidden, which only changes its epsilon.
        inputs.norm(PER_LAYER_NORM, width, NormStyle(spec.norm_eps * spec.hidden))
    sites = [*inputs.all, *map(_in_tower, spec.vision.modules if spec.vision else ())]
    for i, layer in enumerate(spec.stack):
        sites += layer.sites(spec.layer_path(i), i, spec.hidden, spec.norm)
    SiteList(spec.prefix, spec.layers, all=sites).norm(
        spec.traits.final_norm, spec.hidden, spec.norm
    )
    return [*sites, Site(HEAD, "head", spec.layers, spec.hidden, spec.vocab, HEAD)]


def sliced_modules(sites: Iterable[Site]) -> dict[str, dict[Site, slice]]:
    """Returns, by path, each module that holds several sites, with each one's rows."""
    modules: dict[str, dict[Site, slice]] = {}
    for site in sites:
        if site.sliced:
            own = modules.setdefault(site.group, {})
            first = sum(earlier.outputs for earlier in own)
            own[site] = slice(first, first + site.outputs)
    return modules


def whole_module(slices: Mapping[Site, slice]) -> Site:
    """Returns the site that one of `sliced_modules` would be, as PEFT and checkpoints see it."""
    last, rows = [*slices.items()][-1]
    return replace(last, path=last.group, outputs=rows.stop, sliced=False)


def _in_tower(module: TowerModule) -> Site:
    path, (outputs, *inputs) = module.path, module.weight_shape
    if module.is_norm:
        return Site(path, "norm", -1, outputs, outputs, path, module.bias, tower=True)
    group = path.removesuffix(INNER)  # so that `q_proj` selects a projection inside its wrapper
    site = Site(path, "linear", -1, math.prod(inputs), outputs, group, module.bias, tower=True)
    return replace(site, patch=tuple(inputs) if len(inputs) > 1 else ())


def label(path: str) -> str:
    """Returns a short name that tells a module from the others of its layer."""
    parts = path.split(".")
    if _TOWERS & set(parts):
        return f"vision {parts[-2 if parts[-1].isdigit() or parts[-1] == 'linear' else -1]}"
    ambiguous = path.rpartition(".")[0].endswith(("experts", "expert"))
    return ".".join(parts[-2:]) if ambiguous or path.endswith(_AMBIGUOUS) else parts[-1]


def stage_layers(layers: int, stages: int) -> list[range]:
    """Returns each stage's range of `Site.layer`.

    Layers that do not divide evenly go to the earlier stages, since the last also has the head.
    """
    size, odd = divmod(layers, stages)
    borders = [-1, *(i * size + min(i, odd) for i in range(1, stages)), layers + 1]
    return [range(borders[i], borders[i + 1]) for i in range(stages)]
