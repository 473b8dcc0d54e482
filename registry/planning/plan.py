"""A plan: what an adapter does under one deployment, or why it is refused."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from lorafleet.registry.errors import Code, Refusal, some
from lorafleet.registry.models.sites import label

PLAN = "plan.json"


class Module(msgspec.Struct, array_like=True):
    path: str
    layer: int
    rank: int
    forms: list[str]
    effect: bool
    applied: bool
    size: int  # bytes in a slot


class Notice(msgspec.Struct):
    code: str
    message: str


class Refused(msgspec.Struct):
    code: Code
    message: str


class Summary(msgspec.Struct):
    """The little of a plan that metrics need, kept in the catalogue."""

    layers: dict[int, int]
    skipped: int

    def count(self, layers: range) -> int:
        return sum(count for layer, count in self.layers.items() if layer in layers)


class Plan(msgspec.Struct):
    """Independent of the number of stages and of strictness, so that those can change freely."""

    digest: str | None = None
    upload_bytes: int = 0
    modules: list[Module] = []
    renamed: dict[str, str] = {}
    warnings: list[Notice] = []
    vocab: int = 0
    wide: bool = False  # needs one of --saved-module-slots
    refused: Refused | None = None

    @property
    def applied(self) -> list[Module]:
        return [module for module in self.modules if module.applied]

    @property
    def lost(self) -> list[str]:
        """The modules that have an effect which this deployment leaves out."""
        return [module.path for module in self.modules if module.effect and not module.applied]

    @property
    def has_effect(self) -> bool:
        return any(module.effect for module in self.modules)

    @property
    def is_full(self) -> bool:
        return self.refused is None and self.has_effect and not self.lost

    def summary(self) -> Summary:
        applied = [] if self.refused else self.applied
        layers = Counter(module.layer for module in applied)
        return Summary(dict(layers), len(self.modules) - len(applied))

    def shortfall(self) -> Refusal | None:
        """What is a warning by default, and a refusal under strict loading."""
        if lost := self.lost:
            return Refusal(
                "partial_coverage",
                f"{len(lost)} of the adapter's {len(self.modules)} modules lie outside this "
                f"deployment's --lora-target-modules and will not apply: {kinds(lost)}. Ask for "
                "wider targets, or train on the served modules.",
            )
        if not self.has_effect:
            return Refusal(
                "no_effect",
                "The adapter changes nothing: it answers exactly as the base model does. Was it "
                "saved before training?",
            )
        return None

    def verdict(self, strict: bool) -> Refusal | None:
        if self.refused:
            return Refusal(self.refused.code, self.refused.message)
        return self.shortfall() if strict else None


def kinds(paths: Sequence[str]) -> str:
    """Modules for a message, as in `q_proj (layers 0-3, 7), lm_head`."""
    layers: dict[str, list[int]] = {}
    for path in paths:
        numbers = [int(part) for part in path.split(".") if part.isdigit()]
        layers.setdefault(label(path), []).extend(numbers[:1])
    return some((f"{name}{_spans(found)}" for name, found in layers.items()), 16)


def _spans(layers: list[int]) -> str:
    spans: list[list[int]] = []
    for layer in layers:
        if spans and spans[-1][1] == layer - 1:
            spans[-1][1] = layer
        else:
            spans.append([layer, layer])
    listed = some(f"{first}-{last}" if first < last else str(first) for first, last in spans)
    return f" (layer{'s' * (len(layers) > 1)} {listed})" if layers else ""
