"""Finds where an activated LoRA begins to act in a prompt."""

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import pause
from lorafleet.cluster.serving.context import Target
from lorafleet.registry.errors import brief
from lorafleet.replicas.token_text import as_text

_WINDOW = 4096  # tokens searched in one slice


async def find_trigger(target: Target, tokens: list[int]) -> int:
    """Returns the start of the trigger's last occurrence, or 0 if the adapter needs none.

    Without its trigger PEFT would answer as the base, which here is a 400.
    """
    if not (trigger := target.trigger):
        return 0
    wanted = as_text(trigger)
    for start in reversed(range(0, len(tokens), _WINDOW)):
        window = as_text(tokens[start : start + _WINDOW + len(trigger) - 1])
        if (found := window.rfind(wanted)) >= 0:
            return start + found
        await pause()
    text = target.dialect.tokenizer.decode(list(trigger), skip_special_tokens=False)
    raise ApiError(
        400,
        "missing_trigger",
        f"{target.name} is an activated LoRA, and the prompt lacks its trigger {brief(text)}, "
        f"which is the tokens {brief(list(trigger))}. Only the base would answer. Text next to the "
        "trigger can change its tokens; /tokenize shows them.",
        "prompt",
    )
