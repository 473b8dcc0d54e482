"""Defines what every level works with: the model, the device, the sizes and the figures."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from lorafleet.cluster.bench.figures import Figures
from lorafleet.registry.models.deployment import Deployment

_T = TypeVar("_T")


@dataclass(frozen=True)
class Method:
    """The sizes of the loads that are timed. docs/performance.md describes the defaults."""

    prompt: int = 256
    long: int = 128  # tokens generated; a step is (long run - short run) / (long - short)
    short: int = 16
    repeats: int = 3
    batches: tuple[int, ...] = (1, 8, 32, 128)
    slots: int = 32
    context: int = 8000
    soak: int = 20_000  # requests
    arrivals: float = 2.0  # a second, where requests come at random
    divisor: int = 1  # of the counts and lengths in the workloads of the level `race`
    resident: int = 512  # adapters that the level `pool` holds at once
    fleet: int = 2000  # and that it calls, with room for a quarter

    def adapters_for(self, batch: int) -> int:
        return min(batch, self.slots)


QUICK = Method(16, 8, 2, 1, (1, 2, 4, 8), 4, 200, 60, 50.0, 16, 16, 40)


@dataclass(frozen=True)
class Rig:
    """What a level is given to measure with. `work` is a temporary folder of its own."""

    deployment: Deployment
    device: torch.device
    method: Method
    work: Path
    figures: Figures
    doing: Callable[[str], None]  # shows progress
    shards: int = 4  # of which the level `shard` runs one
    workloads: Sequence[str] = ()  # those that the level `race` is to run, if not all

    def prompts(self, count: int, length: int | None = None) -> list[list[int]]:
        draw, spec = random.Random(0), self.deployment.spec
        tokens: Sequence[int] = range(spec.vocab)
        if spec.vision:
            tokens = [token for token in tokens if token != spec.vision.image_token]
        return [draw.choices(tokens, k=length or self.method.prompt) for _ in range(count)]

    def bandwidth(self) -> float:
        """Measures the device's bytes a second, by summing a tensor that no cache holds."""
        from torch.utils.benchmark import Timer

        data = torch.ones(1 << (30 if self.device.type == "cuda" else 24), device=self.device)
        seconds = Timer("data.sum()", globals={"data": data}).timeit(20).median
        self.figures.add("bandwidth, TB/s", data.nbytes / seconds / 1e12)
        return float(data.nbytes / seconds)


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """Returns `count` items, repeating the given ones in turn."""
    return list(itertools.islice(itertools.cycle(items), count))
