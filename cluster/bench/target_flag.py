"""The level `flag` times an o_proj adapter with and without --lora-target-modules, eagerly.

Without CUDA graphs a step is bound by the host, whose speed drifts too much for clusters that run
one after the other. So two engines take turns, and the card must have room for both.
"""

import statistics
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import driving, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig

_TOKENS = 4
_TURNS = 30  # for each repeat


def measure(rig: Rig) -> None:
    narrow, slots, add = RandomAdapter(0, modules=("o_proj",)), rig.method.slots, rig.figures.add
    reference, engines = Reference(rig, [narrow]), {}
    plain = replace(rig.deployment, max_rank=narrow.rank)
    options: dict[str, Any] = {"max_loras": slots, "max_num_seqs": slots, "enforce_eager": True}
    with ExitStack() as stack:
        for label, served in (("no flag", plain), ("flag", replace(plain, targets=narrow.modules))):
            driver = stack.enter_context(driving(rig, served, **options))
            stored = stock(served, store_of(rig), [narrow], 1)
            add(f"eager, {label}, error over an adapter's effect", driver.check(reference, stored))
            engines[label] = driver, [*stored]
        rig.doing("Timing o_proj with and without the flag")
        turns = [
            [driver.run(driver.requests(load, [_TOKENS])) for driver, load in engines.values()]
            for _ in range(_TURNS * rig.method.repeats)
        ]
    firsts = [[run.seconds - sum(run.gaps) for run in turn] for turn in turns]
    steps = [[statistics.mean(run.gaps) for run in turn] for turn in turns]
    for name, pairs in (("first token", firsts), ("a token", steps)):
        for label, own in zip(engines, zip(*pairs, strict=True), strict=True):
            add(f"eager, {label}, {name}, ms", 1000 * statistics.median(own))
        ratio = statistics.median(without / flagged for without, flagged in pairs)
        add(f"eager, {name}, % more without the flag", 100 * (ratio - 1))
