"""The level `loading`, which `engine` includes, times first tokens and more adapters than slots."""

import itertools
import random
import statistics
from dataclasses import replace

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, driving, store_of
from lorafleet.cluster.bench.reference import Reference
from lorafleet.cluster.bench.rig import Rig
from lorafleet.replicas.messages import AdapterRef

_ROUNDS = 8  # requests for each slot
_CONTENTS = 4  # different adapters; the rest are other tenants' copies


def measure(rig: Rig) -> None:
    deployment, slots = replace(rig.deployment, max_rank=16), rig.method.slots
    contents = [RandomAdapter(seed) for seed in range(_CONTENTS)]
    reference = Reference(rig, contents)
    rig.doing("Storing adapters")
    stored = stock(deployment, store_of(rig), contents, 4 * slots)
    with driving(rig, deployment, max_loras=slots, max_num_seqs=slots) as driver:
        error = driver.check(reference, dict(itertools.islice(stored.items(), slots)))
        rig.figures.add("loading, error over an adapter's effect", error)
        first_tokens(rig, driver, [*stored])
        churn(rig, driver, [*stored])


def first_tokens(rig: Rig, driver: Driver, refs: list[AdapterRef]) -> None:
    """Times the first token of an adapter that is in a slot, the host cache or the store."""
    rig.doing("Timing first tokens")
    (wanted, *others), repeats = refs[: rig.method.slots + 1], 3 * rig.method.repeats

    def after_eviction(from_store: bool) -> float:
        if from_store:
            driver.engine.forget(wanted.key)
        driver.run([driver.request(other, [0], max_tokens=1) for other in others])
        return driver.seconds([wanted], 1)

    seconds = {
        "base": driver.seconds([None], 1, repeats),
        "resident": driver.seconds([wanted], 1, repeats),
        "host cache": statistics.median(after_eviction(False) for _ in range(repeats)),
        "store": statistics.median(after_eviction(True) for _ in range(repeats)),
    }
    for source, value in seconds.items():
        rig.figures.add(f"engine, first token, {source}, ms", 1000 * value)
    later = seconds["host cache"] - seconds["resident"]
    rig.figures.add("engine, first token, host cache over resident, ms", 1000 * later)


def churn(rig: Rig, driver: Driver, refs: list[AdapterRef]) -> None:
    """Times traffic over more adapters than slots, whose popularity is Zipf 1.0.

    Lengths differ, so that loads fall among running requests. Some runs read most adapters
    from the store, and the worst of them counts; the last finds them in the host cache.
    """
    slots, long, draw = rig.method.slots, rig.method.long, random.Random(0)
    ranks = draw.choices(
        range(len(refs)), [1 / (i + 1) for i in range(len(refs))], k=_ROUNDS * slots
    )
    lengths = [draw.randint(long // 2, 3 * long // 2) for _ in ranks]

    def run(name: str, among: int) -> tuple[float, float, float]:
        """Returns tokens a second, the p99 step and the mean load, both in ms."""
        rig.doing(f"Timing Zipf traffic, {name}")
        for ref in refs[slots:] if name == "store" else ():
            driver.engine.forget(ref.key)
        driver.run([driver.request(ref, [0], max_tokens=1) for ref in reversed(refs[:slots])])
        before, earlier = _loads(driver, name == "store")
        done = driver.run(driver.requests([refs[rank % among] for rank in ranks], lengths), slots)
        count, seconds = _loads(driver, name == "store")
        p99 = statistics.quantiles(done.gaps, n=100)[-1]
        each = (seconds - earlier) / max(1, count - before)
        return sum(lengths) / done.seconds, 1000 * p99, 1000 * each

    add, (all_speed, all_p99, _) = rig.figures.add, run("all resident", slots)
    add("engine, Zipf, all resident, tokens/s", all_speed)
    add("engine, Zipf, all resident, p99 step ms", all_p99)
    for name, repeats in (("store", rig.method.repeats), ("host cache", 1)):
        speeds, p99s, loads = zip(*(run(name, len(refs)) for _ in range(repeats)), strict=True)
        at = f"engine, Zipf, {name}"
        add(f"{at}, a load, ms", statistics.mean(loads))
        add(f"{at}, % of all resident", 100 * add(f"{at}, tokens/s", min(speeds)) / all_speed)
        add(f"{at}, % longer p99 step", 100 * (add(f"{at}, p99 step ms", max(p99s)) / all_p99 - 1))


def _loads(driver: Driver, from_store: bool) -> tuple[int, float]:
    """Returns how many loads there have been from that source, and their total seconds."""
    stage = driver.engine.scheduler.counters().stages[0]
    loads = stage.store_loads if from_store else stage.host_loads
    return sum(loads.counts), loads.seconds
