"""The level `modules` times narrow adapters with and without --lora-target-modules, over HTTP."""

import asyncio
import random
import statistics
from collections.abc import Callable

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.server import BASE, Server, Timing, serving
from lorafleet.kernels.layout import PAGE

_NARROW = (("qkv_proj",), ("o_proj",), ("gate_up_proj", "down_proj"))
_ALONE_TOKENS = 4
_ALONE_PAIRS = {"graphs": 10, "eager": 30}  # for each repeat; the host is noisier than the card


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
                        pairs = _pairs(rig, mode, each)
                        unflagged[each] = await _time(rig, server, each.name, label, pairs)
                    continue
                pairs = _pairs(rig, mode, served)
                flagged = await _time(rig, server, full.name, f"{name}, flag", pairs)
                for how, without in unflagged[served].items():
                    ratio = without / flagged[how]
                    add(f"{name}, {how}% later first token", 100 * (ratio.first - 1))
                    add(f"{name}, {how}% slower tokens", 100 * (ratio.each - 1))


def _pairs(rig: Rig, mode: str, adapter: RandomAdapter) -> int:
    """Returns how many pairs `_alone` times. That is slow, so only o_proj's adapter gets any."""
    return _ALONE_PAIRS[mode] * rig.method.repeats if adapter.modules == ("o_proj",) else 0


async def _time(rig: Rig, server: Server, model: str, name: str, pairs: int) -> dict[str, Timing]:
    rig.doing(f"Timing {name}")
    await server.stream(model, rig.prompts(1)[0], _ALONE_TOKENS)  # the first has set-up costs
    arriving = await _arriving(rig, server, model)
    rig.figures.add(f"{name}, first token, ms", 1000 * arriving.first)
    rig.figures.add(f"{name}, ms a token", 1000 * arriving.each)
    if not pairs:
        return {"": arriving}
    alone = await _alone(rig, server, model, pairs)
    rig.figures.add(f"{name}, alone, first token over the base's", alone.first)
    rig.figures.add(f"{name}, alone, a token over the base's", alone.each)
    return {"": arriving, "alone, ": alone}


async def _arriving(rig: Rig, server: Server, model: str) -> Timing:
    """Returns mean times of requests that arrive at random, at the same moments in every run."""
    method, draw = rig.method, random.Random(0)
    moments = [draw.uniform(0, method.slots / method.arrivals) for _ in range(method.slots)]

    async def arrive(moment: float, prompt: list[int]) -> Timing:
        await asyncio.sleep(moment - min(moments))
        return await server.stream(model, prompt, method.long)

    timings = await asyncio.gather(*map(arrive, moments, rig.prompts(method.slots)))
    return _over_all(statistics.mean, timings)


async def _alone(rig: Rig, server: Server, model: str, pairs: int) -> Timing:
    """Returns the times of lone requests, as multiples of the base's, with which they take turns.

    That removes what blurs two clusters' arrivals by a few percent: the wait for a running step,
    and drift in the machine's speed.
    """
    ratios = []
    for prompt in rig.prompts(pairs):
        own, base = [await server.stream(each, prompt, _ALONE_TOKENS) for each in (model, BASE)]
        ratios.append(own / base)
    return _over_all(statistics.median, ratios)


def _over_all(average: Callable[[list[float]], float], timings: list[Timing]) -> Timing:
    return Timing(average([t.first for t in timings]), average([t.each for t in timings]))
