"""Runs a long mixed workload in the level `http`, to see if kernels compile or memory grows."""

import asyncio
import random
from collections.abc import Awaitable

import psutil
import torch

from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.server import BASE, Server, Timing
from lorafleet.replicas.execution.stage import LATE_COMPILE

_PARTS = 5  # the first fills the caches
_SAMPLING: list[dict[str, float]] = [
    {},
    {"temperature": 1, "top_p": 0.9},
    {"presence_penalty": 1},
    {"logprobs": 2},
]


async def measure(rig: Rig, server: Server, adapters: list[str]) -> None:
    method, draw, add = rig.method, random.Random(0), rig.figures.add
    (text,) = rig.prompts(1, 7 * method.prompt)

    def request() -> Awaitable[Timing]:
        longest = len(text) if draw.random() < 0.02 else method.prompt
        prompt, model = text[: round(longest ** draw.random())], draw.choice([BASE, *adapters])
        return server.stream(model, prompt, draw.randint(1, 4), **draw.choice(_SAMPLING))

    sent, sizes = 0, []
    for part in range(1, _PARTS + 1):
        rig.doing(f"Mixed workload: {sent} of {method.soak} requests")
        while sent < method.soak * part // _PARTS:
            wave = draw.randint(1, 2 * max(method.batches))
            await asyncio.gather(*(request() for _ in range(wave)))
            sent += wave
        sizes.append(_memory(rig, server))
    add("soak, requests", sent)
    add("soak, kernels compiled after ready", len(server.logged(LATE_COMPILE)))
    for kind in sizes[0]:
        for part, size in enumerate(sizes, 1):
            add(f"soak, {kind} memory after part {part} of {_PARTS}, MiB", size[kind] >> 20)
        add(f"soak, {kind} memory, % grown", 100 * (sizes[-1][kind] / sizes[0][kind] - 1))


def _memory(rig: Rig, server: Server) -> dict[str, int]:
    launcher = psutil.Process(server.process.pid)
    sizes = {"host": sum(p.memory_info().rss for p in [launcher, *launcher.children(True)])}
    if rig.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(rig.device)
        sizes["GPU"] = total - free
    return sizes
