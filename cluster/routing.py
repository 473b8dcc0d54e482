"""The choice among pipelines, on plain data."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import AdapterRef, Residency

# What a load costs, in requests that one would rather run beside. Past that, an adapter spreads.
_FROM_HOST, _FROM_STORE, _NO_IDLE_SLOT = 4, 6, 8
_WHEN_BUSY = 1.25  # among pipelines with hundreds of requests, a few more are only noise
_QUEUED = 2  # added for each request that is ahead in the queue for a lane


@dataclass(eq=False, kw_only=True)
class Standing:
    """What a router knows of a pipeline."""

    load: int = 0  # requests running or waiting
    residency: Residency = field(default_factory=Residency)
    counters: Counters = field(default_factory=Counters)
    expected: Counter[str] = field(default_factory=Counter)  # this router's requests, by adapter

    def cost(self, adapter: AdapterRef | None) -> float:
        counters, residency = self.counters, self.residency
        load = self.load + _QUEUED * max(0, self.load + 1 - counters.lanes)
        if adapter is None or adapter.key in residency.slots or adapter.key in self.expected:
            return load
        move = _FROM_HOST if adapter.key in residency.host else _FROM_STORE
        return _WHEN_BUSY * load + move + _NO_IDLE_SLOT * (counters.slots_leased >= counters.slots)


_P = TypeVar("_P", bound=Standing)


def cheapest(pipelines: Iterable[_P], adapter: AdapterRef | None) -> _P | None:
    return min(pipelines, key=lambda p: (p.cost(adapter), random.random()), default=None)
