"""`lorafleet serve --dry-run`: how weights, slots and cache would fit, from config.json alone."""

from dataclasses import replace

import torch

from lorafleet.cluster.commands.output import show, table
from lorafleet.cluster.config.blueprint import describe, engine_options, fraction_of_a_device
from lorafleet.cluster.config.settings import MOST_GB, Settings
from lorafleet.cluster.launch.gpus import inspect_cards, suited_to
from lorafleet.kernels.layout import PAGE
from lorafleet.registry.errors import SetupError
from lorafleet.registry.limits import GIB
from lorafleet.registry.models.cuts import Shard
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.shard_view import shard_view
from lorafleet.replicas.execution.memory import StageMemory
from lorafleet.replicas.lora.slot_pool import slot_sizes
from lorafleet.replicas.options import EngineOptions

_HEADINGS = ("GiB", "Layers", "Budget", "Weights", "Slots", "States", "CUDA", "KV cache")


def dry_run(settings: Settings, card_gb: float | None) -> int:
    """Prints each process's memory, and raises the start's own error if one would not fit.

    With `card_gb` each process has such a card. Without, they divide this machine's.
    """
    if settings.device == "cpu":
        raise SetupError("--dry-run sizes a deployment on GPUs, and --device is cpu.")
    if card_gb is not None and not 0 < card_gb <= MOST_GB:
        raise SetupError("--card-memory-gb must be a number above 0, in GiB.")
    if card_gb is None and (settings.ray_address or not torch.cuda.device_count()):
        raise SetupError("The cards are not on this machine. Give their --card-memory-gb.")
    show(*settings.notes)
    cards = [] if card_gb else inspect_cards(settings, through_ray=False)
    card_bytes = card_gb * GIB if card_gb else min(card.memory for card in cards)
    share = fraction_of_a_device(settings, len(cards)) if cards else 1.0
    # Random weights take the format that the config names, so no checkpoint is opened.
    deployment = replace(suited_to(cards, describe(settings, True)), random_weights=True)
    stages = _budgets(deployment, engine_options(settings, share), card_bytes)
    try:
        pages = min(memory.count_pages() for memory in stages.values())
    except SetupError:
        _show(settings, deployment, stages, card_bytes, None)
        raise
    _show(settings, deployment, stages, card_bytes, pages)
    first, tokens = next(iter(stages.values())), (pages - 1) * PAGE
    lanes = min(memory.options.max_num_seqs for memory in stages.values())
    show(
        f"It fits. The KV cache holds at most {tokens:,} tokens, for {lanes} requests at once of "
        f"up to {min(first.positions, tokens):,} each.",
        *_pool_too_small(deployment, stages, settings.tensor_parallel_size),
        "A start takes from that what it measures: the working space of a step and of a vision "
        "tower, and the scales of quantised weights.",
    )
    return 0


def _budgets(
    deployment: Deployment, options: EngineOptions, card_bytes: float
) -> dict[str, StageMemory]:
    """Returns the budget of each stage, or of each of its shards, by its name."""
    count, device = options.tensor_parallel_size, torch.device("cuda")
    views = {Shard(i, count): shard_view(deployment, Shard(i, count)) for i in range(count)}
    return {
        shard.name(stage): StageMemory(view, stage, options, device, card_bytes)
        for stage in range(deployment.stages)
        for shard, view in views.items()
    }


def _pool_too_small(
    deployment: Deployment, stages: dict[str, StageMemory], shards: int
) -> list[str]:
    """Returns a warning if the flags allow an adapter that some pool by bytes could not hold."""
    view = shard_view(deployment, Shard(0, shards))
    for name, memory in [*stages.items()][::shards]:
        [largest] = slot_sizes(view, memory.layers, 1)
        if memory.pool is not None and largest > memory.pool:
            return [
                f"{name} has {memory.pool / GIB:.2f} GiB for adapters, and these flags allow one "
                f"of {largest / GIB:.2f}. One that exceeds the pool is refused: see --lora-pool-gb."
            ]
    return []


def _show(
    settings: Settings,
    deployment: Deployment,
    stages: dict[str, StageMemory],
    card_bytes: float,
    pages: int | None,
) -> None:
    def row(name: str, memory: StageMemory) -> list[str]:
        first, last = max(memory.layers.start, 0), min(memory.layers.stop, deployment.spec.layers)
        return [name, f"{first}-{last - 1}", *(f"{size / GIB:.2f}" for size in memory.parts(pages))]

    form = ", ".join(filter(None, (deployment.dtype_name, deployment.quantization)))
    slots = f"{settings.slots} slots of rank {settings.max_lora_rank}"
    pool = "a pool by bytes" if settings.pool_by_bytes else slots
    show(
        f"{settings.model} ({form}), with {pool}, on cards of {card_bytes / GIB:.4g} GiB:",
        table(_HEADINGS, [row(*stage) for stage in stages.items()], ""),
    )
