"""The level `http` times clients that stream through a router, from one stage and from two."""

import asyncio
import statistics
import time
from typing import Any

from lorafleet.cluster.bench import soak
from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.cluster.bench.server import Server, serving

_SAMPLING: dict[str, dict[str, Any]] = {"greedy": {}, "top-p": {"temperature": 0.8, "top_p": 0.95}}
_OTHER_RANKS = (1, 4, 7, 12)


def measure(rig: Rig) -> None:
    asyncio.run(_measure(rig))


async def _measure(rig: Rig) -> None:
    method, add = rig.method, rig.figures.add
    timed = [RandomAdapter(seed) for seed in range(method.slots)]
    others = [RandomAdapter(0, rank) for rank in _OTHER_RANKS]
    reference = Reference(rig, timed)
    sizes = {"max_num_seqs": max(method.batches), "max_model_len": 8 * method.prompt}
    for stages in (1, 2):
        async with serving(rig, pipeline_parallel_size=stages, **sizes) as server:
            name = f"http, stages {stages}"
            add(f"{name}, ready, s", server.seconds_to_ready)
            if stages == 1:
                await server.register(timed + others)
            error = await server.check(reference, {adapter.name: adapter for adapter in timed})
            add(f"{name}, error over an adapter's effect", error)
            await _time(rig, server, name, [adapter.name for adapter in timed])
            if stages == 1:
                _compare(rig, name)
                await soak.measure(rig, server, [adapter.name for adapter in timed + others])


async def _time(rig: Rig, server: Server, name: str, models: list[str]) -> None:
    method, clients = rig.method, max(rig.method.batches)
    requests = list(zip(spread(models, clients), rig.prompts(clients), strict=True))
    for label, sampling in _SAMPLING.items():
        rig.doing(f"Timing {clients} clients, {label}")
        seconds = []
        for tokens in [2] + [method.long] * method.repeats:
            began = time.perf_counter()
            await asyncio.gather(*(server.stream(*each, tokens, **sampling) for each in requests))
            seconds.append(time.perf_counter() - began)
        speed = clients * method.long / statistics.median(seconds[1:])
        rig.figures.add(f"{name}, {label}, tokens/s", speed)
    firsts = [(await server.stream(*requests[0], 1)).first for _ in range(10 * method.repeats)]
    rig.figures.add(f"{name}, first token, ms", 1000 * statistics.median(firsts))


def _compare(rig: Rig, name: str) -> None:
    """Adds what HTTP costs over the level `engine`, if this run or the --json file has that."""
    values, add, clients = rig.figures.values, rig.figures.add, max(rig.method.batches)
    if speed := values.get(f"engine, batch {clients}, adapters {rig.method.slots}, tokens/s"):
        for label in _SAMPLING:
            own = values[f"{name}, {label}, tokens/s"]
            add(f"{name}, {label}, % of the engine's greedy", 100 * own / speed)
    if first := values.get("engine, first token, resident, ms"):
        add(
            f"{name}, first token over the engine's, ms", values[f"{name}, first token, ms"] - first
        )
