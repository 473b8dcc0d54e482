"""A plan says what an adapter does under one deployment, or why it is refused."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from lorafleet.registry.adapter.tasks import GENERATES, Tasks
from lorafleet.registry.errors import Code, Refusal, some
from lorafleet.registry.models.sites import label

PLAN = "plan.json"


class Module(msgspec.Struct, array_like=True):
    """A Module is the plan's entry for one site that the adapter has tensors for.

    `effect` says that it computes something other than the base does, and `applied` that its site
    is within --lora-target-modules.
    """

    path: str
    layer: int
    rank: int
    forms: list[str]
    effect: bool
    applied: bool
    size: int  # bytes in a slot


class Notice(msgspec.Struct):
    """A Notice is a warning for the adapter's owner, which does not stop it from being served."""

    code: str
    message: str


class Refused(msgspec.Struct):
    """This is a Refusal as data, so that it can be stored in a plan."""

    code: Code
    message: str


class Summary(msgspec.Struct):
    """A Summary counts a plan's applied modules by layer, and its skipped ones.

    The catalogue keeps it, so that metrics need not read plans from the store.
    """

    layers: dict[int, int]
    skipped: int
    sizes: dict[int, int] = {}  # bytes by layer, which the first release did not keep

    def count(self, layers: range) -> int:
        """Returns the number of applied modules in these layers."""
        return sum(count for layer, count in self.layers.items() if layer in layers)


class Plan(msgspec.Struct):
    """A Plan lists each module of an adapter, whether it applies, and what its owner is told.

    It depends neither on the number of stages nor on strict loading, so those can change without
    planning again.
    """

    digest: str | None = None
    upload_bytes: int = 0
    modules: list[Module] = []
    renamed: dict[str, str] = {}
    warnings: list[Notice] = []
    vocab: int = 0
    wide: bool = False  # needs one of --saved-module-slots
    refused: Refused | None = None
    why_no_effect: str = ""
    idle: dict[str, str] = {}  # by path, modules that can change no answer here, with the reason
    base_name: str = ""  # as its config gives it
    tasks: Tasks = GENERATES
    trigger: tuple[int, ...] = ()  # of an activated LoRA
    labels: tuple[str, ...] = ()  # of a classifier
    mix: dict[str, float] = {}  # the weight of each version that it was made of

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
        sizes = dict.fromkeys(layers, 0)
        for module in applied:
            sizes[module.layer] += module.size
        return Summary(dict(layers), len(self.modules) - len(applied), sizes)

    def shortfall(self) -> Refusal | None:
        """Returns why the adapter will not act in full, or changes nothing, if that is so.

        This is a warning by default, and a refusal under strict loading.
        """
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
                "The adapter changes nothing: it answers exactly as the base model does. "
                f"{self.why_no_effect}".rstrip(),
            )
        return None

    def verdict(self, strict: bool) -> Refusal | None:
        """Returns why the adapter is not served, or None if it is."""
        if self.refused:
            return Refusal(self.refused.code, self.refused.message)
        return self.shortfall() if strict else None


def kinds(paths: Sequence[str]) -> str:
    """Describes modules for a message, as in `q_proj (layers 0-3, 7), lm_head`."""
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
