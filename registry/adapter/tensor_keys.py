"""This module splits a tensor key into the module that it belongs to and its role there.

Trainers and PEFT versions spell the same key in several ways, which all end here as one.
"""

import re
from dataclasses import dataclass
from typing import Literal

from lorafleet.registry.models.checkpoint_names import todays_path
from lorafleet.registry.models.sites import HEAD
from lorafleet.registry.models.spec import ModelSpec

Role = Literal[
    "a", "b", "embedding_a", "embedding_b", "b_bias", "magnitude",
    "bias", "weight", "copy", "tokens", "training",
]  # fmt: skip

TINKER_HEAD = "model.unembed_tokens"
_PREFIX = ["base_model", "model"]
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# An ending, its role, and how PEFT writes it today if that differs. Longer endings come first.
_ENDINGS: tuple[tuple[str, Role, str | None], ...] = (
    ("base_layer.token_adapter.base_layer.weight", "copy", None),
    ("base_layer.token_adapter.trainable_tokens_delta", "tokens", None),
    ("token_adapter.base_layer.weight", "copy", None),
    ("token_adapter.trainable_tokens_delta", "tokens", None),
    ("lora_A.weight", "a", None),
    ("lora_B.weight", "b", None),
    ("lora_B.bias", "b_bias", None),
    ("lora_magnitude_vector.weight", "magnitude", "lora_magnitude_vector"),
    ("base_layer.weight", "copy", None),
    ("base_layer.bias", "bias", None),
    ("original_module.weight", "copy", None),
    ("modules_to_save.weight", "weight", "weight"),
    ("lora_embedding_A", "embedding_a", None),
    ("lora_embedding_B", "embedding_b", None),
    ("lora_magnitude_vector", "magnitude", None),
    ("weight", "weight", None),
    ("bias", "bias", None),
)
_NAMED_AFTER = ("lora_", "modules_to_save", "trainable_tokens_delta")
# A model that was wrapped twice, by PEFT or for data parallelism, has these before its paths.
_OUTER_MODELS = re.compile(r"(module\.|base_model\.model\.)+")
_TRAINING_ONLY = ("lora_velora_", "lora_monteclora_")


@dataclass(frozen=True)
class TensorKey:
    """A TensorKey is a parsed tensor key. `canonical` is how today's PEFT would spell it."""

    saved_as: str  # the module's name in training, which the config's patterns refer to
    path: str  # its name in this model
    role: Role
    canonical: str


def parse_key(key: str, spec: ModelSpec, headless: bool = False) -> TensorKey | None:
    """Parses a tensor key, or returns None if it does not end like any tensor of a LoRA.

    Only whole dotted components are renamed, so that no substring can match by accident. A
    `headless` adapter was trained on the model without its head, whose paths lack one `model.`.
    """
    parts = key.split(".")
    while parts[0] in (*_WRAPPERS, "module") and len(parts) > 1:
        del parts[0]
    if parts[:2] == _PREFIX:
        del parts[:2]
    parts = [
        part
        for before, part in zip(["", *parts], parts, strict=False)
        if not (part == "default" and before.startswith(_NAMED_AFTER))
    ]
    for i, part in enumerate(parts):
        if part.startswith(_TRAINING_ONLY):
            return _key(parts[:i], "training", ".".join(parts[i:]), spec, headless)
    for ending, role, today in _ENDINGS:
        count = ending.count(".") + 1
        if parts[-count:] == ending.split("."):
            return _key(parts[:-count], role, today or ending, spec, headless)
    return None


def spellings(saved_as: str) -> tuple[str, ...]:
    """Returns the names by which a config may refer to a module that was saved under this one.

    Where a trainer's name is not transformers', its config may have been written for either.
    """
    usual = _usual_name(saved_as)
    return (saved_as,) if usual == saved_as else (saved_as, usual)


def _usual_name(name: str) -> str:
    if outer := _OUTER_MODELS.match(name):
        name = name[outer.end() :]
    return HEAD if name == TINKER_HEAD else name


def _key(
    saved_as: list[str], role: Role, ending: str, spec: ModelSpec, headless: bool
) -> TensorKey:
    name = _usual_name(".".join(part for part in saved_as if part not in _WRAPPERS))
    path = todays_path(f"model.{name}" if headless else name, spec)
    today = path.removeprefix("model.") if headless else path
    return TensorKey(".".join(saved_as), path, role, ".".join([*_PREFIX, today, ending]))
