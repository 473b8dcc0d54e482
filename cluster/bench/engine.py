"""The level `engine` times whole steps and prefills, with adapters and with no LoRA path."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lorafleet.cluster.bench import loading
from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, Load, driving, in_turns, speeds, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig, spread
from lorafleet.replicas.messages import AdapterRef

CONTENTS = 4  # different adapters; the rest are other tenants' copies
_PREFILLED = 8


def measure(rig: Rig) -> None:
    contents = {r: [RandomAdapter(seed, r) for seed in range(CONTENTS)] for r in (8, 16, 64)}
    reference = Reference(rig, itertools.chain(*contents.values()))
    slots, errors = rig.method.slots, []

    def start(stack: ExitStack, limit: int, **options: Any) -> Driver:
        deployment = replace(rig.deployment, max_rank=limit)
        return stack.enter_context(driving(rig, deployment, max_loras=slots, **options))

    def supply(driver: Driver, rank: int, count: int) -> list[AdapterRef]:
        rig.doing("Storing adapters")
        stored = stock(driver.engine.stage.deployment, store_of(rig), contents[rank], count)
        errors.append(driver.check(reference, dict(itertools.islice(stored.items(), slots))))
        return [*stored]

    small = {"max_num_seqs": slots, "host_cache_gb": 0}
    with ExitStack() as last, ExitStack() as first:  # the card has room for two engines
        bare = first.enter_context(driving(rig, rig.deployment, max_loras=0))
        errors.append(bare.check(reference, {}))
        with ExitStack() as stack:
            driver = start(stack, 16)
            refs = supply(driver, 16, 4 * slots)
            _steps(rig, bare, driver, refs)
            loading.first_tokens(rig, driver, refs)
            loading.churn(rig, driver, refs)
        high = start(last, 128, **small)
        loads: dict[str, tuple[Driver, Load]] = {
            "engine, rank 64, no LoRA": (bare, [None] * slots),
            "engine, rank 64": (high, supply(high, 64, slots)),
        }
        without, adapted = speeds(rig, loads)
        rig.figures.add("engine, rank 64, added ms", adapted - without)
        first.close()
        low = start(last, 8, **small)
        loads = {
            "engine, rank 8 under 128": (high, supply(high, 8, slots)),
            "engine, rank 8 under 8": (low, supply(low, 8, slots)),
        }
        rig.figures.add("engine, rank 8, % more under 128 than 8", _over(*speeds(rig, loads)))
    rig.figures.add("engine, error over an adapter's effect", max(errors))


def _steps(rig: Rig, bare: Driver, driver: Driver, refs: list[AdapterRef]) -> None:
    method, add = rig.method, rig.figures.add
    for batch in method.batches:
        at, plain = f"engine, batch {batch}", [None] * batch
        loads: dict[str, tuple[Driver, Load]] = {f"{at}, no LoRA": (bare, plain)}
        if batch in (1, method.slots):
            loads[f"{at}, base"] = driver, plain
            loads[f"{at}, adapters 1"] = driver, refs[:1] * batch
        count = method.adapters_for(batch)
        loads[f"{at}, adapters {count}"] = driver, spread(refs[:count], batch)
        without, *others = speeds(rig, loads)
        for name, step in zip([*loads][1:], others, strict=True):
            if name.endswith("base"):
                add(f"{name}, % over no LoRA", _over(step, without))
            else:
                add(f"{name}, added ms", step - without)
    prompts = refs[: method.adapters_for(_PREFILLED)]
    both: list[tuple[Driver, Load]] = [(bare, [None] * len(prompts)), (driver, prompts)]
    without, adapted = in_turns(both, 1, 3 * method.repeats)
    add("engine, prefill, no LoRA, ms", 1000 * without)
    add("engine, prefill, % over no LoRA", _over(adapted, without))


def _over(value: float, other: float) -> float:
    """Returns by how many percent `value` exceeds `other`."""
    return 100 * (value / other - 1)
