"""The engine level: whole steps and prefills, with adapters and with no LoRA path at all."""

import itertools
from dataclasses import replace

from lorafleet.cluster.bench import loading
from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, Load, Speed, driving, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig, spread

CONTENTS = 4  # different adapters; the rest are other tenants' copies
_PREFILLED = 8


def measure(rig: Rig) -> None:
    method, add = rig.method, rig.figures.add
    contents = {r: [RandomAdapter(seed, r) for seed in range(CONTENTS)] for r in (8, 16, 64)}
    reference = Reference(rig, itertools.chain(*contents.values()))
    deployment, prefilled = replace(rig.deployment, max_rank=16), method.adapters_for(_PREFILLED)

    with driving(rig, deployment, max_loras=0) as driver:
        errors = [driver.check(reference, {})]
        bare = {n: _speed(rig, driver, f"batch {n}, no LoRA", [None] * n) for n in method.batches}
        bare_prefill = driver.seconds([None] * prefilled, 1, 3 * method.repeats)
        add("engine, prefill, no LoRA, ms", 1000 * bare_prefill)

    rig.doing("Storing adapters")
    stored = stock(deployment, store_of(rig), contents[16], 4 * method.slots)
    refs = [*stored]
    with driving(rig, deployment, max_loras=method.slots) as driver:
        errors.append(driver.check(reference, {ref: stored[ref] for ref in refs[: method.slots]}))
        for batch in method.batches[::2]:
            name = f"batch {batch}, base"
            speed = _speed(rig, driver, name, [None] * batch)
            add(f"engine, {name}, % over no LoRA", 100 * (speed.step_ms / bare[batch].step_ms - 1))
        loads = [(batch, method.adapters_for(batch)) for batch in method.batches]
        for batch, count in [*loads, (method.slots, 1)]:
            name = f"batch {batch}, adapters {count}"
            speed = _speed(rig, driver, name, spread(refs[:count], batch))
            add(f"engine, {name}, added ms", speed.step_ms - bare[batch].step_ms)
        prefill = driver.seconds(refs[:prefilled], 1, 3 * method.repeats)
        add("engine, prefill, % over no LoRA", 100 * (prefill / bare_prefill - 1))
        loading.first_tokens(rig, driver, refs)
        loading.churn(rig, driver, refs)

    steps = {}
    for limit, ranks in ((8, [8]), (128, [8, 64])):
        deployment = replace(rig.deployment, max_rank=limit)
        options = {"max_loras": method.slots, "max_num_seqs": method.slots, "host_cache_gb": 0}
        with driving(rig, deployment, None, **options) as driver:
            for rank in ranks:
                stored = stock(deployment, store_of(rig), contents[rank], method.slots)
                errors.append(driver.check(reference, stored))
                name = f"batch {method.slots}, rank {rank} under {limit}"
                steps[rank, limit] = _speed(rig, driver, name, [*stored]).step_ms
    add("engine, rank 64, added ms", steps[64, 128] - bare[method.slots].step_ms)
    add("engine, rank 8, % more under 128 than 8", 100 * (steps[8, 128] / steps[8, 8] - 1))
    add("engine, error over an adapter's effect", max(errors))


def _speed(rig: Rig, driver: Driver, name: str, load: Load) -> Speed:
    rig.doing(f"Timing {name}")
    speed = driver.speed(load)
    rig.figures.add(f"engine, {name}, step ms", speed.step_ms)
    rig.figures.add(f"engine, {name}, tokens/s", speed.tokens_per_s)
    return speed
