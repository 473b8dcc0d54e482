"""The level `experts` times decoding on a mixture of experts, with and without adapters.

It also compares a step with its floor: the time that reading its bytes from memory takes.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import driving, speeds, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.kernels.layout import PAGE, Routes
from lorafleet.kernels.ops import ops_for
from lorafleet.registry.errors import SetupError
from lorafleet.replicas.model.decoder import cache_shape

_ADAPTERS = 4


def measure(rig: Rig) -> None:
    if not rig.deployment.spec.traits.experts:
        raise SetupError("The level `experts` needs a mixture of experts.")
    deployment, add = replace(rig.deployment, max_rank=16), rig.figures.add
    bandwidth, batches = rig.bandwidth(), rig.method.batches[1:3]
    contents = [RandomAdapter(seed) for seed in range(_ADAPTERS)]
    reference = Reference(rig, contents)
    rig.doing("Storing adapters")
    stored, steps = stock(deployment, store_of(rig), contents, _ADAPTERS), {}
    with driving(rig, deployment, max_loras=_ADAPTERS, max_num_seqs=batches[-1]) as driver:
        add("experts, error over an adapter's effect", driver.check(reference, stored))
        for batch in batches:
            name = f"experts, batch {batch}"
            steps[batch], adapted = speeds(
                rig,
                {
                    f"{name}, base": (driver, [None] * batch),
                    f"{name}, adapters": (driver, spread([*stored], batch)),
                },
            )
            add(f"{name}, % of the base's speed", 100 * steps[batch] / adapted)
    for batch, chosen in _count_chosen(rig, batches).items():
        floor = 1000 * _step_bytes(rig, batch, chosen) / bandwidth
        add(f"experts, batch {batch}, chosen in a layer", chosen)
        add(f"experts, batch {batch}, base over its floor", steps[batch] / floor)


def _count_chosen(rig: Rig, batches: tuple[int, ...]) -> dict[int, float]:
    """Returns, for each batch size, the mean number of experts that a layer uses in a step.

    The timed steps are run again without CUDA graphs, so that each routing can be seen.
    """
    ops, method, chosen = ops_for(rig.device), rig.method, {}
    route, seen = ops.route, list[Routes]()

    def watched(*arguments: Any) -> Routes:
        seen.append(route(*arguments))
        return seen[-1]

    ops.route = watched  # type: ignore[assignment]
    options = {"max_loras": 0, "max_num_seqs": batches[-1], "enforce_eager": True}
    with driving(rig, rig.deployment, ops, **options) as driver:
        for batch in batches:
            rig.doing(f"Counting experts at batch {batch}")
            seen.clear()
            driver.seconds([None] * batch, method.long)
            counts = [routes.counts for routes in seen if len(routes.experts) == batch]
            timed = torch.stack(counts[len(counts) * method.short // method.long :])
            chosen[batch] = (timed > 0).sum(1).float().mean().item()
    return chosen


def _step_bytes(rig: Rig, batch: int, chosen: float) -> float:
    """Returns the bytes that a step must read: each weight it uses once, and the KV cache."""
    deployment, method = rig.deployment, rig.method
    weights = sum(
        math.prod(site.weight_shape) * (chosen / site.experts if site.experts else 1)
        for site in deployment.sites.values()
        if site.kind != "embedding"
    )
    tokens = batch * (method.prompt + (method.short + method.long) / 2)
    cached = tokens * deployment.spec.layers * math.prod(cache_shape(deployment.spec, 1)) / PAGE
    return (weights + cached) * deployment.dtype.itemsize
