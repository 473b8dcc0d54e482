"""The families of models that are served, each with a function that reads its config."""

from lorafleet.registry.models.families import deepseek, gemma, gpt_oss, llama, nemotron, qwen
from lorafleet.registry.models.families.family import Family

__all__ = ["FAMILIES", "Family"]

# By the config's `model_type`.
FAMILIES: dict[str, Family] = {
    model_type: family
    for maker in (llama, qwen, deepseek, gemma, gpt_oss, nemotron)
    for model_type, family in maker.FAMILIES.items()
}
