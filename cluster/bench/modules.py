"""Narrow adapters against --lora-target-modules, through HTTP, with and without CUDA graphs."""

import asyncio
import random
import statistics

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.server import Server, Timing, serving
from lorafleet.kernels.layout import PAGE

_NARROW = (("qkv_proj",), ("o_proj",), ("gate_up_proj", "down_proj"))


def measure(rig: Rig, modes: tuple[str, ...] = ("graphs", "eager")) -> None:
    asyncio.run(_measure(rig, modes))


async def _measure(rig: Rig, modes: tuple[str, ...]) -> None:
    full = RandomAdapter(0)
    adapters = [full, *(RandomAdapter(0, modules=modules) for modules in _NARROW)]
    reference, add = Reference(rig, adapters), rig.figures.add
    for mode in modes:
        unflagged = {}
        for served in adapters:
            targets = " ".join(served.modules)
            flags = ["--lora-target-modules", *served.modules]
            flags += ["--enforce-eager"] * (mode == "eager")
            async with serving(rig, *flags, max_num_seqs=rig.method.slots) as server:
                name = f"modules, {mode}, {targets}"
                add(f"{name}, ready, s", server.seconds_to_ready)
                add(f"{name}, KV cache, tokens", PAGE * int(server.logged(r"(\d+) pages")[0]))
                # Under the flag, the full adapter must act as the narrow one does without it.
                models = {a.name: a for a in adapters} if served is full else {full.name: served}
                await server.register(adapters if served is full else [full])
                error = await server.check(reference, models)
                add(f"{name}, error over an adapter's effect", error)
                if served is full:
                    for each in adapters:
                        label = f"modules, {mode}, {' '.join(each.modules)}, no flag"
                        unflagged[each] = await _time(rig, server, each.name, label)
                    continue
                flagged, without = (
                    await _time(rig, server, full.name, f"{name}, flag"),
                    unflagged[served],
                )
                add(f"{name}, % later first token", 100 * (without.first / flagged.first - 1))
                add(f"{name}, % slower tokens", 100 * (without.each / flagged.each - 1))


async def _time(rig: Rig, server: Server, model: str, name: str) -> Timing:
    """Means over requests that arrive at random, at the same moments in every cell."""
    rig.doing(f"Timing {name}")
    method, draw = rig.method, random.Random(0)
    moments = [draw.uniform(0, method.slots / method.arrivals) for _ in range(method.slots)]

    async def arrive(moment: float, prompt: list[int]) -> Timing:
        await asyncio.sleep(moment - min(moments))
        return await server.stream(model, prompt, method.long)

    prompts = rig.prompts(method.slots)
    await server.stream(model, prompts[0], 2)
    timings = await asyncio.gather(*map(arrive, moments, prompts))
    first, each = (
        statistics.mean(t.first for t in timings),
        statistics.mean(t.each for t in timings),
    )
    rig.figures.add(f"{name}, first token, ms", 1000 * first)
    rig.figures.add(f"{name}, ms a token", 1000 * each)
    return Timing(first, each)
