"""The level `experts` times decoding on a mixture of experts, with and without adapters.

It also compares a step with its floor: the time that reading its bytes from memory takes.
"""

import functools
from dataclasses import replace
from typing import Any

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import driving, speeds, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.cluster.bench.step_cost import count_chosen, step_bytes
from lorafleet.kernels.ops import ops_for
from lorafleet.registry.errors import SetupError

_ADAPTERS = 4


def measure(rig: Rig) -> None:
    if not any(site.experts for site in rig.deployment.sites.values()):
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
    context = rig.method.prompt + (rig.method.short + rig.method.long) / 2
    for batch, chosen in _count_chosen(rig, batches).items():
        floor = 1000 * step_bytes(deployment, batch, context, chosen) / bandwidth
        add(f"experts, batch {batch}, chosen in a layer", chosen)
        add(f"experts, batch {batch}, base over its floor", steps[batch] / floor)


def _count_chosen(rig: Rig, batches: tuple[int, ...]) -> dict[int, float]:
    """Runs the timed steps again without CUDA graphs, and counts the experts that they use."""
    ops, method, chosen = ops_for(rig.device), rig.method, {}
    options: dict[str, Any] = {"max_loras": 0, "max_num_seqs": batches[-1], "enforce_eager": True}
    with driving(rig, rig.deployment, ops, **options) as driver:
        for batch in batches:
            rig.doing(f"Counting experts at batch {batch}")
            decode = functools.partial(driver.seconds, [None] * batch, method.long)
            chosen[batch] = count_chosen(ops, batch, decode, method.short / method.long)
    return chosen
