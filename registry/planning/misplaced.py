"""This module explains why a tensor key names no module of the base model.

The causes call for different remedies, and only some of them mean that the base is the wrong one.
"""

import re

from lorafleet.registry.adapter.tensor_keys import TensorKey
from lorafleet.registry.models.checkpoint_names import todays_path
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD
from lorafleet.registry.models.vision import INNER, Vision

_OTHER_BASE = "Was it trained on another base?"
# A pattern in the tensor key, and what it shows. The first that matches is the explanation.
_SIGNS = (
    (
        r"\.lora_(embedding_)?[AB]\.(?!default\.)[^.]+\.(weight|bias)$|\.lora_embedding_[AB]\.",
        "has an adapter's name in it, as a model's whole state dict does. Save that one adapter "
        "with save_pretrained.",
    ),
    (
        r"\.lora[._](up|down)\b|^lora_(unet|te)|\.lora_[ab](\.weight)?$|\.linear_(in|out)\.weight$",
        "is named as another library names a LoRA's factors. Convert the adapter to PEFT's "
        "format, with lora_A.weight and lora_B.weight.",
    ),
    (
        r"(^|\.)(v_head|value_head)\.",
        "is a value head, which serves only training. Save the policy's adapter without it.",
    ),
    (
        r"\.(absmax|quant_map|quant_state|nested_absmax|SCB|qweight|qzeros|g_idx)\b",
        "is part of a quantised base's own weights. Save only the adapter, with the PEFT model's "
        "save_pretrained.",
    ),
    (
        r"\.experts\.w[123]\.lora_",
        "stacks the experts as Tinker does. Convert the adapter to PEFT's format, with "
        "tinker_cookbook's build_lora_adapter.",
    ),
)
_FUSED = ("qkv_proj", "gate_up_proj", "query_key_value", "c_attn", "W_pack")


def explain(name: str, key: TensorKey | None, deployment: Deployment) -> str:
    """Returns the rest of a sentence that begins with the tensor's key."""
    for sign, cause in _SIGNS:
        if re.search(sign, name):
            return cause
    module, _, leaf = name.removeprefix("base_model.model.").rpartition(".")
    tensor, vision = f"{todays_path(module, deployment.spec)}.{leaf}", deployment.spec.vision
    if tensor in deployment.spec.constants() or (vision and tensor in vision.tensors):
        return "is a tensor of the base that no adapter can change here. Train with it frozen."
    if vision and key and (in_tower := _in_tower(key.path, vision)):
        return in_tower
    sites, layers = deployment.sites, deployment.spec.layers
    example = next(s for s in sites.values() if s.kind == "linear" and not s.tower)
    usual = f"keys look like base_model.model.{example.path}.lora_A.weight"
    if key is None:
        return f"is no tensor of a LoRA, whose {usual}. Save the adapter with save_pretrained."
    if f"model.{key.path}" in sites:
        return (
            "lacks one `model.`, so it was trained on the base without its head, as for "
            "embeddings. If it is an embedder, set task_type to FEATURE_EXTRACTION."
        )
    if key.path == HEAD:
        return "is on lm_head, which a classifier does not have. Save one adapter alone."
    if not vision and re.search(r"vision|visual|projector", key.path):
        return f"belongs to a vision tower, and this model reads only text. {_OTHER_BASE}"
    layer = re.match(rf"{re.escape(deployment.spec.prefix)}\.layers\.([0-9]+)\.", key.path)
    if layer and int(layer[1]) >= layers:
        return f"is for layer {layer[1]}, and this model has 0 to {layers - 1}. {_OTHER_BASE}"
    if layer and key.path.rpartition(".")[2] in _FUSED and ".experts." not in key.path:
        return (
            "is for a fused projection, whose parts are separate modules in this model. If the "
            "trainer fused them, export the adapter for the separate ones."
        )
    return f"names no module of this {layers}-layer model, whose {usual}. {_OTHER_BASE}"


def _in_tower(path: str, vision: Vision) -> str | None:
    """Explains a LoRA on a module that the image side has, but that is no site."""
    if vision.is_clamped(path):
        return (
            "is on the wrapper that clamps a projection, so the trainer removed or changed that "
            f"wrapper. Train on the module inside it, {path.rpartition('.')[2]}{INNER}, or leave "
            "the vision tower out."
        )
    if any(name.rpartition(".")[0] == path for name in vision.tensors):
        return (
            "adapts a table or a bare parameter of the image side, where only projections and "
            "convolutions can take a LoRA. Leave it out of the targets."
        )
    return None
