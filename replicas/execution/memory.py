"""Divides a stage's memory among weights, slots, working space, states and the KV cache."""

import bisect
import logging
import math
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from lorafleet.kernels.layout import PAGE
from lorafleet.registry.errors import SetupError
from lorafleet.registry.limits import GIB, MIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD
from lorafleet.registry.planning.footprint import pool_bytes
from lorafleet.replicas.execution.kv_split import KvSplit
from lorafleet.replicas.lora.slot_pool import slot_sizes, table_bytes
from lorafleet.replicas.model.states import state_bytes
from lorafleet.replicas.options import EngineOptions

log = logging.getLogger(__name__)

_CUDA_OVERHEAD = 1.5 * GIB  # what torch cannot see: the context, and the code of kernels and graphs
_NCCL_OVERHEAD = 1 * GIB  # likewise, the buffers of a shard's collectives
_CPU_CACHE, _CPU_POOL = 4 * GIB, 1 * GIB
_POOL_PART = 0.15
_LARGE_STEP, _ROOM_FOR_LARGE_STEPS = 4096, 16 * GIB


def longest_request(deployment: Deployment, options: EngineOptions) -> int:
    """Returns the most positions that a request may have, if the KV cache has room."""
    limit = deployment.spec.rope.max_positions
    if options.max_model_len and options.max_model_len > limit:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is past the model's {limit} positions."
        )
    return options.max_model_len or limit


def host_cache_bytes(options: EngineOptions) -> float:
    """Returns how much host memory a stage, or each of its shards, may fill with adapters."""
    shards = options.tensor_parallel_size
    if options.host_cache_gb is not None:
        return options.host_cache_gb * GIB / shards
    share = min(options.device_share, 1 / shards)
    return min(psutil.virtual_memory().total / 8 * share, 32 * GIB / shards)


def count_snapshots(deployment: Deployment, options: EngineOptions) -> int:
    """Returns for how many prefixes a recurrent model keeps its state, to resume from there."""
    return max(4, options.max_num_seqs // 4) if deployment.spec.recurrent else 0


class Parts(NamedTuple):
    """A stage's budget and its parts, in bytes, without what only a GPU can measure."""

    budget: float
    weights: float
    slots: float
    states: float
    overhead: float
    cache: float


class StageMemory:
    """A stage's budget, and what takes it. Make it before anything is allocated.

    Its `options` are the operator's, with fewer lanes if the default leaves too little room.
    A shard gives its own view of the deployment. With `card_bytes`, the device is not asked.
    `pool_limit` is the size of pool on which the shards have agreed.
    """

    def __init__(
        self,
        deployment: Deployment,
        stage: int,
        options: EngineOptions,
        device: torch.device,
        card_bytes: float | None = None,
        pool_limit: int | None = None,
    ) -> None:
        spec, layers = deployment.spec, deployment.stage_layers[stage]
        self._deployment, self._stage, self.layers = deployment, stage, layers
        self._on_gpu = device.type == "cuda"
        self._budget = _allowance(options, card_bytes) if card_bytes else _budget(options, device)
        sites = {path: site for path, site in deployment.sites.items() if site.layer in layers}
        if spec.tied and spec.embedding in sites:
            sites.pop(HEAD, None)
        size, held = deployment.dtype.itemsize, deployment.base.held_bytes
        self._weights = sum(
            held(site, size) if self._on_gpu else size * math.prod(site.weight_shape)
            for site in sites.values()
        )
        self._state = state_bytes(spec.blocks(layers))
        unseen = _CUDA_OVERHEAD + _NCCL_OVERHEAD * (options.tensor_parallel_size > 1)
        self._overhead = unseen if self._on_gpu else 0
        self.positions = longest_request(deployment, options)
        tokens = options.kv_cache_tokens or options.max_model_len or min(self.positions, 256)
        self._least = math.ceil(tokens / PAGE)
        if self._least * PAGE < (options.max_model_len or 0):
            raise SetupError("--kv-cache-tokens is less than --max-model-len.")
        self.split = KvSplit(deployment, options, self.positions, self._on_gpu)
        self._spare = self._budget - self._weights - self._overhead
        self._spare -= self.split.nbytes(self._least, layers)
        self.pool: int | None = None  # its bytes, if adapters share them
        if options.pool_by_bytes:
            self.pool = pool_limit if pool_limit is not None else self._fit_pool(options)
            self._slots = [self.pool + table_bytes(deployment, layers, options.slots)]
        else:
            self._slots = slot_sizes(deployment, layers, options.slots)
        self._spare -= sum(self._slots)
        lanes, large_step = self._fit_lanes(options), self._fit_large_step(options)
        self.options = replace(options, max_num_seqs=lanes, large_step=large_step)

    def count_pages(self, loaded: int = 0, working: float = 0.0, tower: float = 0.0) -> int:
        """Returns how many KV pages fit, with page 0, or raises an error that lists the rest.

        On a GPU it is given what was measured: all that has been `loaded`, the `working` space of
        a step, and what the `tower` needs beyond that.
        """
        options, slots, states = self.options, self._slots, self._count_states(self.options)
        held = states * self._state
        buffers = max(0, loaded - self._weights - sum(slots) - held)
        if (spare := self._spare - held - buffers - working) < 0:
            cache = self.split.nbytes(self._least, self.layers)
            parts = [
                f"weights {self._weights / GIB:.2f}",
                self._describe_pool(),
                f"working space {(self._overhead + buffers + working) / GIB:.2f}",
                *([f"{states} recurrent states {held / GIB:.2f}"] if held else []),
                f"KV cache for {self._least * PAGE} tokens {cache / GIB:.2f}",
            ]
            pool_flags = "--max-loras, --max-lora-rank" if self.pool is None else "--lora-pool-gb"
            raise SetupError(
                f"Stage {self._stage} does not fit in its {self._budget / GIB:.1f} GiB: "
                f"{' + '.join(parts)}. Lower {pool_flags}, --max-model-len, "
                "--max-num-seqs or --max-num-batched-tokens, narrow --lora-target-modules, or add "
                "stages or shards."
            )
        if tower > spare / 2:  # an image that finds no room fails alone, so the start goes on
            log.warning(
                "The vision tower may take %.2f GiB, and %.2f are kept for it. The largest images "
                "may fail; --max-image-pixels refuses them at once.",
                *(tower / GIB, (tower := spare / 2) / GIB),
            )
        if options.kv_cache_tokens:
            return self._least + 1
        room = spare - tower + self.split.nbytes(self._least, self.layers)
        if not self._on_gpu:
            room = min(room, _CPU_CACHE * options.device_share)
        return max(self._least, self.split.most_pages(room, self.layers)) + 1

    def parts(self, pages: int | None) -> Parts:
        """Returns what takes the budget with so many pages, or with the fewest that would do."""
        states = self._count_states(self.options) * self._state
        cache = self.split.nbytes(pages - 1 if pages else self._least, self.layers)
        return Parts(self._budget, self._weights, sum(self._slots), states, self._overhead, cache)

    def _describe_pool(self) -> str:
        slots = self._slots
        if self.pool is not None:
            return f"a pool for adapters {sum(slots) / GIB:.2f}"
        return (
            f"{len(slots)} slots of rank {self._deployment.max_rank} {sum(slots) / GIB:.2f} "
            f"({sum(slots[-1:]) / GIB:.3f} each, {sum(slots[:1]) / GIB:.3f} with saved modules)"
        )

    def _fit_pool(self, options: EngineOptions) -> int:
        """Returns the pool's bytes: as asked, or else a part of what the weights have left.

        That is never less than eight of the largest adapters take, or else one, if a cache is left.
        """
        if options.lora_pool_gb is not None:
            return pool_bytes(options.lora_pool_gb, options.tensor_parallel_size)
        spare = max(0.0, self._spare)
        part = _POOL_PART * spare if self._on_gpu else min(_POOL_PART * spare, _CPU_POOL)
        slots = slot_sizes(self._deployment, self.layers, 8)
        if sum(slots) > 0.8 * spare:
            part, slots = 2 * _POOL_PART * spare, slots[:1] if slots[0] <= 0.8 * spare else []
        return int(max(part, sum(slots))) // 256 * 256

    def _fit_large_step(self, options: EngineOptions) -> int:
        """Allows large steps on a whole model that has a GPU with room to spare.

        Stages overlap better on small steps, and a window's pages are counted for those.
        """
        if self._deployment.stages * options.tensor_parallel_size > 1 or self.split.window:
            return 0
        if options.large_step is not None:
            return options.large_step
        roomy = self._on_gpu and self._spare >= _ROOM_FOR_LARGE_STEPS
        useful = self.positions > _LARGE_STEP and not options.max_num_batched_tokens
        return _LARGE_STEP if roomy and useful else 0

    def _count_states(self, options: EngineOptions) -> int:
        return options.max_num_seqs + 1 + count_snapshots(self._deployment, options)

    def _fit_lanes(self, options: EngineOptions) -> int:
        """Lowers the default count of lanes until their states take half of the spare memory."""

        def needs(lanes: int) -> int:
            return 2 * self._state * self._count_states(replace(options, max_num_seqs=lanes))

        asked = options.max_num_seqs
        if not options.may_lower_lanes or not self._state or needs(asked) <= self._spare:
            return asked
        lanes = max(1, bisect.bisect_right(range(1, asked), self._spare, key=needs))
        log.warning(
            "Stage %d runs %d requests at once and not %d, since each has a state of %.0f MiB. "
            "A --max-num-seqs that is given is taken as it is.",
            *(self._stage, lanes, asked, self._state / MIB),
        )
        return lanes


def count_pages(
    deployment: Deployment, stage: int, options: EngineOptions, device: torch.device
) -> int:
    """Returns the most KV pages that a stage could have room for, before anything is measured."""
    return StageMemory(deployment, stage, options, device).count_pages()


def _budget(options: EngineOptions, device: torch.device) -> float:
    if device.type != "cuda":
        return float(psutil.virtual_memory().total * options.device_share)
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(_allowance(options, total), free)


def _allowance(options: EngineOptions, card_bytes: float) -> float:
    return card_bytes * options.gpu_memory_utilization * options.device_share
