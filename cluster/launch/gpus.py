"""Looks at the GPUs before anything is downloaded, on this machine or on a node of Ray."""

import dataclasses
import logging
from collections.abc import Sequence

from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.deployment import Deployment
from lorafleet.replicas.execution.cards import Card, find_cards

log = logging.getLogger(__name__)
_REMIND_SECONDS = 30
_SLIVER = 0.001  # of a GPU, which is enough for Ray to show it to a task


def inspect_cards(settings: Settings, through_ray: bool) -> list[Card]:
    """Returns cards that the stages would get, or raises if they cannot serve these settings."""
    cards = _on_a_node() if through_ray else find_cards(settings.most_processes)
    for card in cards:
        card.check(settings.dtype, settings.kv_cache_dtype)
    return cards


def suited_to(cards: Sequence[Card], deployment: Deployment) -> Deployment:
    """Returns the deployment, in float16 if --dtype auto gave bfloat16 and a card lacks that."""
    older = next((card for card in cards if not card.has_bfloat16), None)
    if older is None or deployment.dtype_name != "bfloat16":
        return deployment
    log.warning(
        "A %s has no bfloat16, so the model is served in float16. Some models, such as Gemma, "
        "overflow in it, and need --dtype float32.",
        older,
    )
    return dataclasses.replace(deployment, dtype_name="float16")


def _on_a_node() -> list[Card]:
    """Asks one node that has a GPU. If Ray scales up from none, the question makes it add one."""
    import ray

    answer = ray.remote(num_cpus=0, num_gpus=_SLIVER)(find_cards).remote()
    while not ray.wait([answer], timeout=_REMIND_SECONDS)[0]:
        log.warning("Waiting for a node of Ray with a free GPU, to check its driver and card.")
    try:
        cards: list[Card] = ray.get(answer)
    except ray.exceptions.RayTaskError as error:
        raise SetupError(f"On a node with a GPU: {error.cause}") from None
    return cards
