"""The benchmark's workloads: seeded calls that arrive together. docs/performance.md lists them.

Other servers were timed on these very calls, so neither the order of the table nor that of the
draws may change. Add a new workload at the end.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_FIRST_TOKEN = 10  # lower ones are often special
_SPREAD = 0.8  # of the logarithm of a length that varies


@dataclass(frozen=True)
class Varying:
    """A length that is drawn log-normally, from 8 up to `most`."""

    median: int
    most: int


@dataclass(frozen=True)
class Workload:
    """So many calls on the base, on one adapter, on one for each slot in turn, or by popularity."""

    calls: int
    adapters: Literal["none", "one", "slots", "zipf"]
    prompt: int | Varying = 256
    output: int | Varying = 128
    sampling: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    adapter: int  # from 1; 0 is the base
    prompt: list[int]
    output: int


_PENALISED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
WORKLOADS = {
    "1 request": Workload(1, "slots"),
    "32 on 32": Workload(32, "slots"),
    "256 on the base": Workload(256, "none"),
    "256 on 32": Workload(256, "slots"),
    "256 on 1": Workload(256, "one"),
    "chat": Workload(256, "zipf", Varying(600, 4000), Varying(160, 600)),
    "rollouts": Workload(256, "one", sampling={"temperature": 1.0, "logprobs": 0}),
    "penalties": Workload(128, "slots", sampling=_PENALISED),
    "8k on the base": Workload(1, "none", 8192, 1),
    "8k": Workload(1, "slots", 8192, 1),
    "30k on the base": Workload(1, "none", 30_000, 1),
    "30k": Workload(1, "slots", 30_000, 1),
    "documents": Workload(32, "slots", 4096, 32),
}


def count_adapters(slots: int) -> int:
    """Returns how many adapters the workloads call: more than fit, so that some are loaded."""
    return 2 * slots


def draw_calls(vocab: int, slots: int, divisor: int = 1) -> dict[str, list[Call]]:
    """Returns each workload's calls. `divisor` makes them fewer and shorter."""
    draw, ranked = random.Random(0), range(1, count_adapters(slots) + 1)
    popularity = [1 / rank for rank in ranked]

    def length(wanted: int | Varying) -> int:
        if isinstance(wanted, Varying):
            drawn = round(wanted.median * draw.lognormvariate(0, _SPREAD))
            wanted = min(max(drawn, 8), wanted.most)
        return max(1, wanted // divisor)

    def call(workload: Workload, index: int) -> Call:
        if workload.adapters == "zipf":
            (adapter,) = draw.choices(ranked, popularity)
        else:
            adapter = {"none": 0, "one": 1, "slots": 1 + index % slots}[workload.adapters]
        prompt = [draw.randrange(_FIRST_TOKEN, vocab) for _ in range(length(workload.prompt))]
        return Call(adapter, prompt, length(workload.output))

    return {
        name: [call(workload, index) for index in range(length(workload.calls))]
        for name, workload in WORKLOADS.items()
    }
