"""This module translates module names from other versions of transformers into today's paths."""

import re

from lorafleet.registry.models.spec import ModelSpec

Piece = tuple[int, int]  # an expert, and which half of gate_up_proj (0 for any other)
BOTH = -1  # in place of a half, for a module that has gate and up together

_LANGUAGE = re.compile(
    r"(language_model\.model|model\.language_model|model\.text_model|model|backbone)"
    r"(?=\.(layers|embed_tokens(_per_layer)?|embeddings|norm(_f)?|per_layer_\w+)(\.|$))"
)
_ONE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,6})\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
# Unsloth gives each of gpt-oss's experts two modules, and puts its router into one.
_UNSLOTH_EXPERT = re.compile(r"(.*\.experts\.(gate_up_proj|down_proj))s\.([0-9]{1,6})")
_UNSLOTH_ROUTER = ".mlp.router.linear"
_PARAMETERS = {
    "gate_proj": ("gate_up_proj", 0),
    "w1": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "w3": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
    "w2": ("down_proj", 0),
}
_GRANITE = {
    "router.layer": "router",
    "input_linear": "experts.gate_up_proj",
    "output_linear": "experts.down_proj",
}


def todays_path(name: str, spec: ModelSpec) -> str:
    """Returns the path in this model of a module that a checkpoint or an adapter names.

    Only whole dotted components are renamed, so that no substring can match by accident.
    """
    if name == "language_model.lm_head":
        return "lm_head"
    if spec.vision:
        name = spec.vision.todays_path(name)
    if found := _LANGUAGE.match(name):
        name = spec.prefix + name[found.end() :]
    if name.endswith(_UNSLOTH_ROUTER):
        return name.removesuffix(".linear")
    if spec.family.startswith("gemma4"):  # quantisers that part its experts put them in a block
        return name.replace(".moe.experts.", ".experts.")
    layer, older, rest = name.partition(".block_sparse_moe.")
    if older and spec.traits.experts:
        return f"{layer}.{spec.traits.experts.block}.{_GRANITE.get(rest, rest)}"
    return name


def lacks_head(name: str) -> bool:
    """Says whether a module is named as in the language model alone, which AutoModel loads."""
    return _LANGUAGE.match(f"model.{name}") is not None


def split_expert(path: str, gated: bool = True) -> tuple[str, Piece | None]:
    """Maps one expert's projection to the fused parameter of all experts, and its place there.

    Any other path is returned as it is, with None.
    """
    if found := _ONE_EXPERT.fullmatch(path):
        parameter, half = _PARAMETERS[found[3]] if gated else (found[3], 0)
        return f"{found[1]}.{parameter}", (int(found[2]), half)
    if found := _UNSLOTH_EXPERT.fullmatch(path):
        return found[1], (int(found[3]), BOTH if found[2] == "gate_up_proj" else 0)
    return path, None
