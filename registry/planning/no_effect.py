"""This module explains why an adapter computes exactly what the base model does."""

from lorafleet.registry.adapter.config import AdapterConfig
from lorafleet.registry.adapter.tensor_keys import Role
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.planning.placement import Placed

ZERO_ALPHA = (
    "lora_alpha is 0, which multiplies the LoRA by zero. verl's model merger has written that by "
    "mistake. Set lora_alpha in adapter_config.json to the value that was used in training."
)
IDLE_MIX = "Each of its parts has a weight of about 0, or changes nothing itself."


def scale_of(module: Placed) -> float:
    """Returns the largest scale of a module's LoRA, or of those of its single experts."""
    return max(abs(each.scale) for each in module.pieces.values() or [module])


def why_no_effect(modules: dict[str, Placed], config: AdapterConfig, deployment: Deployment) -> str:
    """Returns the cause in a sentence or two, with its remedy."""
    loras = [each for m in modules.values() if m.rank for each in m.pieces.values() or [m]]

    def all_zero(role: Role) -> bool:
        return not any(lora.tensors[role].read().any() for lora in loras)

    if not loras:
        return "Its saved weights equal the base's. Was it saved before training?"
    if not any(lora.scale for lora in loras):
        return (
            "alpha_pattern gives every module an alpha of 0." if config.lora_alpha else ZERO_ALPHA
        )
    zero_a, zero_b = all_zero("a"), all_zero("b")
    if zero_a and zero_b:
        return (
            "Both factors are zero, which no training leaves. Were they saved after a merge that "
            "reset them, or without being gathered?"
        )
    # PEFT starts an embedding's LoRA with A at zero, and any other with B at zero.
    if not any(m.tensors["a" if m.site.kind == "embedding" else "b"].read().any() for m in loras):
        return "Its factors still have their initial zeros. Was it saved before training?"
    if zero_a:
        return "Every lora_A is zero. Were the weights gathered before they were saved?"
    return (
        f"In every module a factor is zero, or rounds to zero in {deployment.dtype_name} once it "
        "is scaled. Check lora_alpha and the size of its values."
    )
