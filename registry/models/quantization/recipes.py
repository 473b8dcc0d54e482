"""Which weights are quantised at load, and how: for --quantization, and for random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lorafleet.kernels.layout import Code
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.quantization.quantized import Quantized
from lorafleet.registry.models.quantization.rounding import to_nearest, to_nf4
from lorafleet.registry.models.sites import HEAD, list_sites
from lorafleet.registry.models.spec import ModelSpec

AT_LOAD = ("fp8", "nf4", "nf4_single")
# vLLM's and SGLang's names for a format, with the kernel that they would use for it.
_OTHER_NAMES = {
    "awq_marlin": "awq", "gptq_marlin": "gptq", "modelopt_fp4": "nvfp4", "modelopt_fp8": "fp8",
    "bitsandbytes": "nf4",
}  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    code: Code
    weights: frozenset[str]  # their names
    quantize: Callable[[Tensor], Quantized]


def resolve_flag(flag: str | None, spec: ModelSpec) -> str | None:
    """Returns the entry of AT_LOAD that --quantization asks for, or None if nothing is to do."""
    if flag is None:
        return None
    name, stored = _OTHER_NAMES.get(flag, flag), spec.quantization
    if stored and name not in (stored.name, stored.method):
        raise SetupError(
            f"--quantization {flag} does not fit this checkpoint, which is already quantised as "
            f"{stored.name}. Leave the flag out."
        )
    if not stored and name not in AT_LOAD:
        raise SetupError(
            f"--quantization {flag} cannot be made from a 16-bit checkpoint. Choose one of "
            f"{', '.join(AT_LOAD)}, or serve a checkpoint that is quantised that way."
        )
    return None if stored else name


def recipe_for(name: str, spec: ModelSpec, folder: Path) -> Recipe:
    """Returns the recipe of an entry of AT_LOAD."""
    if name == "fp8":
        return Recipe("fp8", _projections(spec), partial(to_nearest, code="fp8"))
    return Recipe("nf4", _torch_linears(spec, folder), partial(to_nf4, nested=name == "nf4"))


def imitation(spec: ModelSpec) -> Recipe:
    """Returns a recipe that gives random weights the size and speed of the config's format."""
    assert spec.quantization is not None
    form, weights = spec.quantization.formats[0], _projections(spec)
    if spec.quantization.method == "mxfp4":
        weights &= {site.weight_name for site in list_sites(spec) if site.experts}
    return Recipe(form.code, weights, partial(to_nearest, code=form.code, group=form.group))


def _projections(spec: ModelSpec) -> frozenset[str]:
    """The layers' matrices, but for routers and gates, whose few outputs steer all the others."""
    gates = {
        f"{block.path(spec.layer_path(i))}.{name}"
        for i, layer in enumerate(spec.stack)
        for _, block, _ in layer.sublayers
        for name in block.gates
    }
    return frozenset(
        site.weight_name
        for site in list_sites(spec)
        if site.kind in ("linear", "experts") and site.layer >= 0 and site.path not in gates
    )


def _torch_linears(spec: ModelSpec, folder: Path) -> frozenset[str]:
    """What transformers hands to bitsandbytes: every nn.Linear but the head, and so no experts."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(folder)
    whole = AutoModelForCausalLM if spec.prefix == "model" else AutoModelForImageTextToText
    with torch.device("meta"):
        model = whole.from_config(config)
    linears = {path for path, own in model.named_modules() if type(own) is torch.nn.Linear} - {HEAD}
    return frozenset(
        site.weight_name
        for site in list_sites(spec)
        if (site.group if site.sliced else site.path) in linears
    )
