"""Divides a stage's memory among weights, slots, working space, states and the KV cache."""

import math

import psutil
import torch

from lorafleet.kernels.layout import PAGE
from lorafleet.registry.errors import SetupError
from lorafleet.registry.limits import GIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.sites import HEAD
from lorafleet.replicas.execution.kv_split import KvSplit
from lorafleet.replicas.lora.slot_pool import slot_sizes
from lorafleet.replicas.model.states import state_bytes
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.sampling.step_outputs import SCORED_AT_ONCE

_CUDA_OVERHEAD = 1.5 * GIB  # the context, kernels, graphs and cuBLAS's workspaces
_TOWER_SPACE = 2 * GIB
_CPU_CACHE = 4 * GIB


def longest_request(deployment: Deployment, options: EngineOptions) -> int:
    """Returns the most positions that a request may have, if the KV cache has room."""
    limit = deployment.spec.rope.max_positions
    if options.max_model_len and options.max_model_len > limit:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is past the model's {limit} positions."
        )
    return options.max_model_len or limit


def host_cache_bytes(options: EngineOptions) -> float:
    """Returns how much host memory a stage may fill with adapters."""
    if options.host_cache_gb is not None:
        return options.host_cache_gb * GIB
    return min(psutil.virtual_memory().total / 8 * options.device_share, 32 * GIB)


def count_snapshots(deployment: Deployment, options: EngineOptions) -> int:
    """Returns for how many prefixes a recurrent model keeps its state, to resume from there."""
    return max(4, options.max_num_seqs // 4) if deployment.spec.recurrent else 0


def count_pages(
    deployment: Deployment, stage: int, options: EngineOptions, device: torch.device
) -> int:
    """Returns how many KV pages a stage has room for. Call it before anything is allocated.

    If the stage cannot fit, the error lists what takes the memory.
    """
    spec, layers, size = deployment.spec, deployment.stage_layers[stage], deployment.dtype.itemsize
    on_gpu = device.type == "cuda"
    sites = {path: site for path, site in deployment.sites.items() if site.layer in layers}
    if spec.tied and spec.embedding in sites:
        sites.pop(HEAD, None)
    weights = size * sum(math.prod(site.weight_shape) for site in sites.values())
    slots = slot_sizes(deployment, layers, options.max_loras)

    # Twice a layer's activations, as graphs keep their own; and the sampler's copies of the logits.
    extra = {type(b): b.working_bytes(spec.hidden, size) for b in spec.blocks().values()}
    each_token = size * (5 * spec.intermediate + 10 * spec.hidden) + sum(extra.values())
    working = 2.0 * options.step_tokens(on_gpu) * each_token
    if spec.vision and stage == 0 and on_gpu:
        working += _TOWER_SPACE
    if spec.layers in layers:
        working += 10 * 4 * max(options.max_num_seqs, SCORED_AT_ONCE) * spec.vocab
    if on_gpu:
        free, total = torch.cuda.mem_get_info(device)
        working += _CUDA_OVERHEAD
        budget = total * options.gpu_memory_utilization * options.device_share
        budget = min(
            budget, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        )
    else:
        budget = psutil.virtual_memory().total * options.device_share

    longest, room = longest_request(deployment, options), budget - weights - sum(slots) - working
    split = KvSplit(deployment, options, longest, on_gpu)
    states = options.max_num_seqs + 1 + count_snapshots(deployment, options)
    room -= (held := states * state_bytes(spec.blocks(layers)))
    if options.kv_cache_tokens:
        pages = least = math.ceil(options.kv_cache_tokens / PAGE)
    else:
        least = math.ceil((options.max_model_len or min(longest, 256)) / PAGE)
        wanted = room if on_gpu else min(room, _CPU_CACHE * options.device_share)
        pages = max(least, split.most_pages(wanted, layers))
    if (cache := split.nbytes(least, layers)) > room:
        recurrent = (
            f" + {states} recurrent states {held / GIB:.2f} (by --max-num-seqs)" if held else ""
        )
        raise SetupError(
            f"Stage {stage} does not fit in its {budget / GIB:.1f} GiB: weights {weights / GIB:.2f}"
            f" + {len(slots)} slots of rank {deployment.max_rank} {sum(slots) / GIB:.2f} "
            f"({slots[-1] / GIB:.3f} each, {slots[0] / GIB:.3f} with saved modules) + working "
            f"space {working / GIB:.2f}{recurrent} + KV cache for {least * PAGE} tokens "
            f"{cache / GIB:.2f}. Lower --max-loras, --max-lora-rank or --max-model-len, "
            "narrow --lora-target-modules, or add stages."
        )
    if pages * PAGE < (options.max_model_len or 0):
        raise SetupError("--kv-cache-tokens is less than --max-model-len.")
    return pages + 1  # and page 0
