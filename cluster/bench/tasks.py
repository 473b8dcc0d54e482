"""The level `tasks` times classifying and embedding against prefill, on eight adapters."""

import statistics
from dataclasses import replace

import msgspec
import torch

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, driving, store_of
from lorafleet.cluster.bench.reference import MOST_ERROR, Reference, WrongOutput
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.replicas.messages import AdapterRef, Request, Task

_CONTENTS = 2  # different adapters; the rest are other tenants' copies
_LABELS = 8


def measure(rig: Rig) -> None:
    deployment, method, add = replace(rig.deployment, max_rank=16), rig.method, rig.figures.add
    count, contents = method.batches[1], [RandomAdapter(seed) for seed in range(_CONTENTS)]
    reference = Reference(rig, contents)
    rig.doing("Storing adapters")
    generating = stock(deployment, store_of(rig), contents, count)
    classifying = stock(
        deployment, store_of(rig), [replace(own, labels=_LABELS) for own in contents], count
    )
    loads = {Task.GENERATE: generating, Task.CLASSIFY: classifying, Task.EMBED: generating}
    texts = rig.prompts(2 * method.batches[-1])
    with driving(rig, deployment, max_loras=None) as driver:
        errors = [driver.check(reference, generating)]
        for twin, (ref, content) in zip(generating, classifying.items(), strict=True):
            errors.append(_check(driver, reference.prompt, ref, content, twin))
        add("tasks, error over an adapter's effect", max(errors))

        def speed(task: Task) -> float:
            pairs = zip(spread([*loads[task]], len(texts)), texts, strict=True)
            run = driver.run([_request(driver, task, *pair) for pair in pairs])
            return sum(map(len, texts)) / run.seconds

        rig.doing("Timing")
        rounds = [[speed(task) for task in loads] for _ in range(1 + method.repeats)]
    prefill, *others = map(statistics.median, zip(*rounds[1:], strict=True))
    add("tasks, prefill, tokens/s", prefill)
    for task, own in zip([*loads][1:], others, strict=True):
        add(f"tasks, {task.value}, tokens/s", own)
        add(f"tasks, {task.value}, % of prefill", 100 * own / prefill)


def _request(driver: Driver, task: Task, ref: AdapterRef | None, text: list[int]) -> Request:
    return msgspec.structs.replace(driver.request(ref, text, max_tokens=1), task=task)


def _check(
    driver: Driver, text: list[int], ref: AdapterRef, content: RandomAdapter, twin: AdapterRef
) -> float:
    """Compares a classifier with its head on the embedding of a twin, which has been checked."""
    asked = (Task.CLASSIFY, ref), (Task.EMBED, twin), (Task.EMBED, None)
    run = driver.run([_request(driver, task, adapter, text) for task, adapter in asked])
    logits, adapted, base = (
        torch.frombuffer(bytearray(outputs[-1].pooled or b""), dtype=torch.float32)
        for outputs in run.outputs.values()
    )
    head = content.score(len(base)).float()
    error = (logits - head @ adapted).abs().mean() / (head @ (adapted - base)).abs().mean()
    if not error < MOST_ERROR:
        raise WrongOutput(f"{content.name} is off by {error:.2g} of what its LoRA changes.")
    return float(error)
