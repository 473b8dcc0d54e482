"""Decides how many pipelines the queued work calls for.

Serve's own policy counts the calls made through its handles, which our requests do not use.
"""

import math
from collections.abc import Mapping
from typing import Any

from lorafleet.replicas.counters import Counters

_COMFORTABLE = 0.6  # how full the remaining pipelines may be, for one to be spare


def stats(counters: Counters) -> dict[str, float]:
    """Returns a pipeline's load. `used` is the fullest of its lanes, pool and pages, 0 to 1."""
    used = max(
        counters.running / counters.lanes,
        counters.slots_leased / counters.slots,
        counters.pool_leased / max(counters.pool_bytes, 1),
        counters.pages_held / counters.pages,
    )
    return {"pipelines": 1, "running": counters.running, "waiting": counters.waiting, "used": used}


def pipelines_wanted(totals: Mapping[str, float], target: int) -> int:
    """Returns how many pipelines there should be, given that `target` are wanted now.

    `totals` are the values of `stats`, averaged over the last seconds and summed over pipelines.
    """
    if not (count := round(totals.get("pipelines", 0))):
        return target
    running, waiting = totals["running"], totals["waiting"]
    if waiting >= max(count, running / 4):
        # At most twice as many at a time: a queue for slots shrinks faster than they grow.
        return max(target, math.ceil(count * min(2, 1 + waiting / max(running, 1))))
    return min(target, max(1, math.ceil(totals["used"] / _COMFORTABLE)))


class Policy:
    """The autoscaling policy that Serve calls. Serve adds the delays and the bounds."""

    def __init__(self, stages: int) -> None:
        """`stages` counts a pipeline's replicas, so each shard counts as one."""
        self._stages = stages

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        totals = {name: sum(of.values()) for name, of in (context.aggregated_metrics or {}).items()}
        target = context.target_num_replicas // self._stages
        return pipelines_wanted(totals, target) * self._stages, {}
