"""An activated LoRA acts from its trigger on, and the base computes all that comes before."""

from lorafleet.registry import limits
from lorafleet.registry.adapter.config import AdapterConfig
from lorafleet.registry.adapter.tasks import GENERATES, Tasks
from lorafleet.registry.errors import Refusal
from lorafleet.registry.planning.placement import Placed
from lorafleet.registry.planning.plan import kinds

_SET = "alora_invocation_tokens is set"


def check_trigger(
    modules: dict[str, Placed], config: AdapterConfig, tasks: Tasks, vocab: int
) -> tuple[int, ...]:
    """Returns the adapter's trigger, if it has one, or refuses what would not wait for it."""
    if not (trigger := config.alora_invocation_tokens):
        return ()
    if len(trigger) > limits.TRIGGER_TOKENS:
        raise Refusal("too_large", f"The trigger has more than {limits.TRIGGER_TOKENS} tokens.")
    if config.task_type != "CAUSAL_LM" or tasks != GENERATES:
        raise Refusal(
            "unsupported",
            f"{_SET}, but PEFT looks for the trigger only in a model that generates, under "
            "task_type CAUSAL_LM. Train it so.",
        )
    if always := [path for path, module in modules.items() if not _waits(module)]:
        raise Refusal(
            "unsupported",
            f"{_SET}, but in PEFT its tensors on {kinds(always)} do not wait for the trigger. "
            "Train only a plain LoRA, on the language model's projections.",
        )
    if max(trigger) >= vocab:
        raise Refusal(
            "shape_mismatch",
            f"The trigger holds token {max(trigger)}, but the vocabulary has {vocab} tokens. Was "
            "it made with another tokenizer?",
        )
    return tuple(trigger)


def _waits(module: Placed) -> bool:
    projects = module.site.kind in ("linear", "head") and not module.site.tower
    return projects and module.tensors.keys() <= {"a", "b", "b_bias"}
