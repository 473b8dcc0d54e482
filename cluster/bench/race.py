"""The level `race` times each of the workloads through HTTP, from its first call to its last."""

import asyncio
import statistics
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.server import BASE, Server, serving
from lorafleet.cluster.bench.workloads import WORKLOADS, Call, count_adapters, draw_calls
from lorafleet.registry.errors import SetupError

_LONGEST = 32_768
_CHECKED = 4  # adapters that are compared with the reference
_ENOUGH_SECONDS = 8  # after which a workload is not repeated


def measure(rig: Rig) -> None:
    asyncio.run(_measure(rig))


async def _measure(rig: Rig) -> None:
    longest = min(_LONGEST, rig.deployment.spec.rope.max_positions)
    workloads = _chosen(rig, longest)
    adapters = [RandomAdapter(seed) for seed in range(count_adapters(rig.method.slots))]
    models, checked = [BASE, *(adapter.name for adapter in adapters)], adapters[:_CHECKED]
    reference = Reference(rig, checked)
    async with serving(rig, max_model_len=longest) as server:
        await server.register(adapters)
        error = await server.check(reference, {adapter.name: adapter for adapter in checked})
        rig.figures.add("race, error over an adapter's effect", error)
        # This leaves all in the host cache, and the most called ones in slots.
        await asyncio.gather(*(server.complete(own, reference.prompt, 2) for own in models[::-1]))
        for name, calls in workloads.items():
            rig.doing(f"Timing {name}")
            runs: list[float] = []  # the first warms up
            while len(runs) < 2 or (
                len(runs) <= rig.method.repeats and sum(runs) < _ENOUGH_SECONDS
            ):
                runs.append(await _seconds(server, models, calls, WORKLOADS[name].sampling))
            rig.figures.add(f"race, {name}, s", statistics.median(runs[1:]))


def _chosen(rig: Rig, longest: int) -> dict[str, list[Call]]:
    """Returns the calls of the workloads that were named, or of all that the model has room for."""
    spec, chosen = rig.deployment.spec, {}
    image = spec.vision.image_token if spec.vision else None
    for name, calls in draw_calls(spec.vocab, rig.method.slots, rig.method.divisor).items():
        if rig.workloads and name not in rig.workloads:
            continue
        if (needed := max(len(call.prompt) + call.output for call in calls)) > longest:
            why = f"The workload {name!r} needs {needed} positions, and the model has {longest}."
            if rig.workloads:
                raise SetupError(why)
            print(f"{why} It is left out.", file=sys.stderr)
        else:
            chosen[name] = [
                replace(call, prompt=[token - (token == image) for token in call.prompt])
                for call in calls
            ]
    return chosen


async def _seconds(
    server: Server, models: list[str], calls: list[Call], sampling: Mapping[str, float]
) -> float:
    began = time.perf_counter()
    await asyncio.gather(
        *(server.complete(models[c.adapter], c.prompt, c.output, **sampling) for c in calls)
    )
    return time.perf_counter() - began
