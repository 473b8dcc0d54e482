"""Refuses a base that is not served, by saying first what it is and then what is nearest."""

import os
from typing import Any

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.families import FAMILIES

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_KIN = 3  # how many letters the names of two related families start with


def check_family(config: dict[str, Any]) -> None:
    """Judges the family before the format, so that nobody fetches 16-bit weights in vain."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        problem = f"Its family is not served. {_nearest(config)}"
    elif not set(_architectures(config)) <= set(family.architectures):
        problem = f"Of that family, lorafleet serves {' and '.join(family.architectures)}."
    else:
        return
    raise SetupError(f"{describe(config)} {problem}")


def describe(config: dict[str, Any]) -> str:
    """Returns a sentence that says what a config.json is of."""
    kind, text = config.get("model_type"), _section(config, "text_config") or config
    name = " and ".join(_architectures(config)) or "of no named architecture"
    facts = [f"{name} ({f'model_type {kind}' if kind else 'no model_type'})"]
    if count := next(filter(None, map(text.get, _EXPERT_COUNTS)), None):
        facts.append(f"with {count} experts")
    if config.get("vision_config"):
        facts.append("with a vision tower")
    if quantisation := quantization_of(config):
        method = quantisation.get("quant_method")
        facts.append(f"quantised as {method}" if method else "quantised")
    return f"This model is {', '.join(facts)}."


def _nearest(config: dict[str, Any]) -> str:
    inner = str(_section(config, "text_config").get("model_type"))
    if inner in FAMILIES:
        return f"lorafleet serves its language model alone, as {FAMILIES[inner].architectures[0]}."
    kind = str(config.get("model_type"))
    shared = {name: len(os.path.commonprefix([name, kind])) for name in FAMILIES}  # noqa: RUF071
    if (most := max(shared.values())) >= _KIN:
        kin = ", ".join(name for name, count in shared.items() if count == most)
        return f"The nearest that lorafleet serves: {kin}."
    return f"lorafleet serves nothing related, only {', '.join(sorted(FAMILIES))}."


def _architectures(config: dict[str, Any]) -> list[str]:
    names = config.get("architectures") or []
    return [str(name) for name in (names if isinstance(names, list) else [names])]


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """MLX writes `quantization`, and some vision models mark only their language model."""
    found = (
        _section(holder, key)
        for holder in (config, _section(config, "text_config"))
        for key in ("quantization_config", "quantization")
    )
    return next(filter(None, found), {})


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    found = config.get(key)
    return found if isinstance(found, dict) else {}
