"""This module chooses a pipeline for a request, from plain data.

Every cost is counted in requests: a cost of 4 is as bad as running beside four more of them.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import AdapterRef, Residency

_QUEUED = 2  # added for each request that is ahead in the queue for a lane
_SECOND_COPY, _FROM_STORE, _NO_IDLE_SLOT = 6, 4, 32
_NOISE = 1.25  # among pipelines with hundreds of requests, a few more mean nothing
_MEMORY, _PER_RECENT = 100, 0.25  # requests for each pipeline that count as recent; what one costs


@dataclass(eq=False, kw_only=True)
class PipelineLoad:
    """This is what a router knows of how busy a pipeline is and which adapters it holds."""

    load: int = 0  # requests running or waiting
    residency: Residency = field(default_factory=Residency)
    counters: Counters = field(default_factory=Counters)
    loss: float | None = 0.0  # recent uses of the adapter that a load would evict; None if all busy
    expected: Counter[str] = field(default_factory=Counter)  # this router's requests, by adapter
    recent: float = 0.0  # this router's latest requests, each counting less as it ages

    @property
    def crowding(self) -> int:
        """The cost of the requests that are there already; queued ones count extra."""
        return self.load + _QUEUED * max(0, self.load + 1 - self.counters.lanes)

    def holds(self, key: str) -> bool:
        return key in self.residency.slots or key in self.expected

    def cost_of_loading(self, key: str, pressure: float) -> float:
        """Returns the cost of serving an adapter here that is not in a slot yet.

        Counting the evicted adapter's `loss` makes all pipelines' slots act as one cache, and
        `recent` spreads the requests evenly. Both matter only under `pressure`, from 0 to 1.
        """
        cost = self.crowding if key in self.residency.host else _NOISE * self.crowding + _FROM_STORE
        loss = _NO_IDLE_SLOT if self.loss is None else min(self.loss, _NO_IDLE_SLOT)
        return cost + pressure * (loss + _PER_RECENT * self.recent)


_P = TypeVar("_P", bound=PipelineLoad)


def route(pipelines: Sequence[_P], adapter: AdapterRef | None) -> _P | None:
    """Returns the cheapest pipeline for a request, and notes the choice in `recent`."""
    if len(pipelines) < 2:
        return pipelines[0] if pipelines else None
    pipelines = random.sample(pipelines, len(pipelines))  # so that routers break ties differently
    chosen = _for_adapter(pipelines, adapter.key) if adapter else min(pipelines, key=_crowding)
    fading = 1 - 1 / (_MEMORY * len(pipelines))
    for pipeline in pipelines:
        pipeline.recent *= fading
    chosen.recent += 1
    return chosen


def _for_adapter(pipelines: list[_P], key: str) -> _P:
    """Prefers a pipeline that holds the adapter, unless a second copy is clearly cheaper."""
    others = pipelines
    if holder := min((p for p in pipelines if p.holds(key)), key=_crowding, default=None):
        others = [
            p
            for p in pipelines
            if _NOISE * p.crowding + _SECOND_COPY * (2 if p.loss is None else 1) < holder.crowding
        ]
        if not others:
            return holder
    # In a quiet cluster only the time of this one load matters.
    pressure = min(1.0, sum(p.load for p in pipelines) / (2 * len(pipelines)))
    return min(others, key=lambda p: p.cost_of_loading(key, pressure))


def _crowding(pipeline: PipelineLoad) -> int:
    return pipeline.crowding
