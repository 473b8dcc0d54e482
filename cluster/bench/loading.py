"""Times loading, within the level `engine`: first tokens, and more adapters than slots."""

import random
import statistics

from lorafleet.cluster.bench.driver import Driver
from lorafleet.cluster.bench.rig import Rig
from lorafleet.replicas.messages import AdapterRef

_ROUNDS = 8  # requests for each slot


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

    Lengths differ, so that loads fall among running requests. The first run reads most adapters
    from the store; the second finds them in the host cache.
    """
    slots, long, draw = rig.method.slots, rig.method.long, random.Random(0)
    ranks = draw.choices(
        range(len(refs)), [1 / (i + 1) for i in range(len(refs))], k=_ROUNDS * slots
    )
    lengths = [draw.randint(long // 2, 3 * long // 2) for _ in ranks]

    def run(name: str, among: int) -> tuple[float, float]:
        rig.doing(f"Timing Zipf traffic, {name}")
        driver.run([driver.request(ref, [0], max_tokens=1) for ref in reversed(refs[:slots])])
        before, earlier = _loads(driver, name == "store")
        done = driver.run(driver.requests([refs[rank % among] for rank in ranks], lengths), slots)
        count, seconds = _loads(driver, name == "store")
        if count > before:
            each = 1000 * (seconds - earlier) / (count - before)
            rig.figures.add(f"engine, Zipf, {name}, a load, ms", each)
        p99 = statistics.quantiles(done.gaps, n=100)[-1]
        return (
            rig.figures.add(f"engine, Zipf, {name}, tokens/s", sum(lengths) / done.seconds),
            rig.figures.add(f"engine, Zipf, {name}, p99 step ms", 1000 * p99),
        )

    all_speed, all_p99 = run("all resident", slots)
    for name in ("store", "host cache"):
        speed, p99 = run(name, len(refs))
        rig.figures.add(f"engine, Zipf, {name}, % of all resident", 100 * speed / all_speed)
        rig.figures.add(f"engine, Zipf, {name}, % longer p99 step", 100 * (p99 / all_p99 - 1))


def _loads(driver: Driver, from_store: bool) -> tuple[int, float]:
    """Returns how many loads there have been from that source, and their total seconds."""
    stage = driver.engine.scheduler.counters().stages[0]
    loads = stage.store_loads if from_store else stage.host_loads
    return sum(loads.counts), loads.seconds
