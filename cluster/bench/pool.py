"""The level `pool` times a pool by bytes: hundreds of resident adapters, and thousands in turn."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import Driver, driving, speeds, store_of
from lorafleet.cluster.bench.reference import Reference, WrongOutput
from lorafleet.cluster.bench.rig import Rig
from lorafleet.registry.limits import GIB
from lorafleet.replicas.messages import AdapterRef

_CONTENTS = 4  # different adapters; the rest are other tenants' copies
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_FEW = 5
_ROUNDS = 6  # requests for each lane

Stored = Mapping[AdapterRef, RandomAdapter]


def measure(rig: Rig) -> None:
    rig = replace(rig, deployment=replace(rig.deployment, max_rank=16))
    large = [RandomAdapter(seed) for seed in range(_CONTENTS)]
    small = [RandomAdapter(seed, 8, _ATTENTION) for seed in range(_CONTENTS)]
    reference, errors = Reference(rig, large + small), []
    for contents, count, held, time in (
        (large, rig.method.resident, rig.method.resident, _all_resident),
        (small, rig.method.fleet, rig.method.fleet // 4, _traffic),
    ):
        rig.doing("Storing adapters")
        stored = stock(rig.deployment, store_of(rig), contents, count)
        (size,) = next(iter(stored)).sizes
        room: dict[str, Any] = {"lora_pool_gb": held * size / GIB}
        if held < count:  # the usual host cache goes by the machine's memory, and may hold fewer
            room["host_cache_gb"] = count * size / GIB
        with driving(rig, rig.deployment, max_loras=None, **room) as driver:
            _touch(driver, [*stored][::-1])
            checked = dict(itertools.islice(stored.items(), rig.method.slots))
            errors.append(driver.check(reference, checked))
            time(rig, driver, stored)
    rig.figures.add("pool, error over an adapter's effect", max(errors))


def _touch(driver: Driver, refs: Sequence[AdapterRef]) -> None:
    """Loads each in turn, which leaves it in the host cache."""
    lanes = driver.engine.scheduler.counters().lanes
    driver.run([driver.request(ref, [0], max_tokens=1) for ref in refs], lanes)
    driver.settle()


def _all_resident(rig: Rig, driver: Driver, stored: Stored) -> None:
    """Times a batch whose adapters all differ, against the time that reading them takes."""
    if (resident := driver.engine.scheduler.counters().slots_filled) != len(stored):
        raise WrongOutput(f"A pool for {len(stored)} adapters holds {resident}.")
    rig.figures.add("pool, resident adapters", resident)
    refs = [*stored][: rig.method.batches[-1]]
    base, adapted = speeds(
        rig, {"pool, base": (driver, [None] * len(refs)), "pool, all different": (driver, refs)}
    )
    floor = 1000 * sum(sum(ref.sizes) for ref in refs) / rig.bandwidth()
    rig.figures.add("pool, all different, added over their floor", (adapted - base) / floor)


def _traffic(rig: Rig, driver: Driver, stored: Stored) -> None:
    """Times traffic over a few adapters and over all. Lengths differ, so loads meet steps."""
    refs, lanes, long, draw = [*stored], rig.method.batches[-1], rig.method.long, random.Random(0)
    lengths = [draw.randint(long // 2, 3 * long // 2) for _ in range(_ROUNDS * lanes)]
    popularities = {
        "five": [1.0] * _FEW,
        "Zipf": [1 / (1 + rank) for rank in range(len(refs))],
        "uniform": [1.0] * len(refs),
    }

    def speed(name: str) -> float:
        rig.doing(f"Timing traffic, {name}")
        weights = popularities[name]
        load = draw.choices(refs[: len(weights)], weights, k=len(lengths))
        return sum(lengths) / driver.run(driver.requests(load, lengths), lanes).seconds

    # Each run is long enough to stand alone. The few come before and after, as a card drifts.
    before, *others, after = map(speed, [*popularities, "five"])
    few = rig.figures.add("pool, five, tokens/s", (before + after) / 2)
    for name, own in zip([*popularities][1:], others, strict=True):
        rig.figures.add(f"pool, {name}, % of five", 100 * own / few)
