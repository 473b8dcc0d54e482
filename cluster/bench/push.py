"""The level `push` times a trainer's push, from its start to the new version's first token."""

import asyncio
import itertools
import random
import statistics
import time

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.server import Server, serving
from lorafleet.cluster.client import Client

_NAME, _KEPT = "policy", 2


def measure(rig: Rig) -> None:
    asyncio.run(_measure(rig))


async def _measure(rig: Rig) -> None:
    method, add, rollouts = rig.method, rig.figures.add, max(rig.method.batches)
    steps = [RandomAdapter(seed) for seed in range(1 + 3 * method.repeats)]
    first, *later = (step.write(rig.deployment, rig.work / "steps") for step in steps)
    reference, prompts = Reference(rig, steps[-1:]), rig.prompts(rollouts)
    async with serving(rig, max_num_seqs=2 * rollouts, max_model_len=8 * method.prompt) as server:
        client, pushes, totals = Client(server.url), [], []
        await asyncio.to_thread(client.push, _NAME, first)
        rig.doing(f"Timing pushes beside {rollouts} rollouts")
        done = asyncio.Event()
        running = asyncio.gather(*(_roll_out(rig, server, own, done) for own in prompts))
        await server.complete(_NAME, prompts[0], method.long)  # until they are out of step
        for folder, prompt in zip(later, itertools.cycle(prompts)):
            began = time.perf_counter()
            pushed = await asyncio.to_thread(
                client.push, _NAME, folder, activate=True, keep_versions=_KEPT
            )
            pushes.append(time.perf_counter() - began)
            await server.complete(f"{_NAME}@{pushed.version}", prompt, 1)
            totals.append(time.perf_counter() - began)
        done.set()
        await running
        client.close()
        error = await server.check(reference, {_NAME: steps[-1]})
    add("push, error over an adapter's effect", error)
    add("push, MB", sum(file.stat().st_size for file in first.iterdir()) / 1e6)
    add("push, until it returns, s", statistics.median(pushes))
    add("push, until the first token, s", statistics.median(totals))
    add("push, until the first token, slowest, s", max(totals))


async def _roll_out(rig: Rig, server: Server, prompt: list[int], done: asyncio.Event) -> None:
    """Samples from the newest version, one answer after another."""
    draw, long = random.Random(str(prompt)), rig.method.long
    while not done.is_set():
        tokens = draw.randint(long // 2, 3 * long // 2)
        await server.complete(_NAME, prompt, tokens, temperature=1.0, logprobs=0)
