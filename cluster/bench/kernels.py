"""The level `kernels` times a few of the model's layers in a CUDA graph, without a scheduler."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import store_of
from lorafleet.cluster.bench.reference import MOST_ERROR, WrongOutput
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.bench.step_cost import cache_bytes
from lorafleet.kernels.layout import PAGE
from lorafleet.kernels.ops import Ops
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.lora.host_cache import read_share
from lorafleet.replicas.messages import Chunk, Step
from lorafleet.replicas.options import EngineOptions

_LAYERS = 9  # far more than any cache holds
_PROMPTS = 8


@dataclass(frozen=True)
class Case:
    """A batch to time: how many requests, on how many adapters of which rank."""

    requests: int
    adapters: int  # 0 for the base
    rank: int = 16
    tokens: int = 1  # of each request
    context: int = 0  # the method's prompt, unless given

    @property
    def name(self) -> str:
        return f"tokens {self.requests * self.tokens}, adapters {self.adapters}, rank {self.rank}"


def cases(rig: Rig) -> list[Case]:
    method, slots = rig.method, rig.method.slots
    prompts = method.adapters_for(_PROMPTS)
    return [
        *(Case(batch, method.adapters_for(batch)) for batch in method.batches),
        Case(slots, 1),
        Case(slots, slots, 64),
        Case(prompts, prompts, tokens=method.prompt),
    ]


class Layers:
    """A stage with only the model's first layers, whose times are scaled up to all of them."""

    def __init__(self, rig: Rig, layers: int = _LAYERS) -> None:
        rig.doing("Loading layers")
        self._rig, method, whole = rig, rig.method, rig.deployment.spec
        attending = next(i for i in range(whole.layers) if whole.paged([i]))
        spec = replace(whole, layers=min(max(layers, attending + 1), whole.layers))
        deployment, store = replace(rig.deployment, spec=spec, max_rank=64), store_of(rig)
        longest, lanes = max(method.context, method.prompt), max(method.batches)
        options = EngineOptions(longest, lanes, _PROMPTS * method.prompt, method.slots)
        self.stage = stage = Stage(deployment, 0, options, store, rig.device)
        self.scale = whole.layers / spec.layers
        pages = max(method.slots * _pages(longest), 2 * lanes * _pages(method.prompt))
        stage.decoder.allocate_cache(1 + pages)
        for cache in stage.decoder.caches.values():
            cache.normal_()
        self._state = 0.1 * torch.randn_like(stage.decoder.states.rows[0])
        self.shares = {}
        for rank in (16, 64):
            stored = stock(deployment, store, [RandomAdapter(seed, rank) for seed in range(2)], 2)
            self.shares[rank] = [
                read_share(store, deployment, deployment.stage_layers[0], ref.key) for ref in stored
            ]
        self._rank = 0

    def step(self, case: Case) -> Step:
        """Returns the case's step, after filling the slots with adapters of its rank."""
        if case.adapters and case.rank != self._rank:
            self._rank = case.rank
            for slot in range(1, 1 + self._rig.method.slots):
                self.stage.pool.fill(slot, self.shares[case.rank][slot % 2])
        context = case.context or self._rig.method.prompt
        pages = _pages(context)
        # Prompts have pages of their own, or they would change what the other cases read.
        start = 1 + pages * max(self._rig.method.batches) * (case.tokens > 1)
        return Step(
            [
                Chunk(
                    lane,
                    1 + lane * case.adapters // case.requests if case.adapters else 0,
                    context - case.tokens,
                    tokens,
                    pages=[*range(start + lane * pages, start + (lane + 1) * pages)],
                )
                for lane, tokens in enumerate(self._rig.prompts(case.requests, case.tokens))
            ]
        )

    def output(self, case: Case) -> torch.Tensor:
        self.stage.decoder.states.rows[:] = self._state  # every step changes a recurrent state
        return self.stage.runner.run(self.step(case), None, None).float().clone()

    def expect(self, cases: Sequence[Case]) -> dict[Case, torch.Tensor]:
        """Returns the outputs of the kernels' torch references. Call it before `capture`."""
        decoder = self.stage.decoder
        own, decoder.ops = decoder.ops, Ops(triton=False)
        expected = {each: self.output(each) for case in cases for each in (case, base_of(case))}
        decoder.ops = own
        return expected

    def capture(self, cases: Sequence[Case]) -> None:
        if self._rig.device.type == "cuda":
            self.stage.runner.capture(map(self.step, cases))

    def check(self, case: Case, expected: dict[Case, torch.Tensor]) -> float:
        """Returns the worst row's error as a fraction of the adapter's effect, or raises."""
        effect = (expected[case] - expected[base_of(case)]).norm(dim=1)
        error: float = ((self.output(case) - expected[case]).norm(dim=1) / effect).max().item()
        if not error < MOST_ERROR:
            raise WrongOutput(
                f"At {case.name}, a row is off by {error:.2g} of the adapter's effect."
            )
        return error

    def milliseconds(self, *cases: Case) -> list[float]:
        """Returns each case's time for all layers. They take turns, as a hot card slows down."""
        rounds = [[*map(self._time, cases)] for _ in range(1 + 2 * self._rig.method.repeats)]
        return [1000 * self.scale * statistics.median(own) for own in zip(*rounds[1:], strict=True)]

    def _time(self, case: Case) -> float:
        runner, step, count = self.stage.runner, self.step(case), 3 if case.tokens > 1 else 12
        runner.run(step, None, None).sum().item()  # .item() waits for the device
        for chunk in step.chunks:
            chunk.pages = []
        began = time.perf_counter()
        for _ in range(count):
            hidden = runner.run(step, None, None)
        hidden[0, 0].item()
        return (time.perf_counter() - began) / count


def base_of(case: Case) -> Case:
    """Returns the same batch without adapters."""
    return replace(case, adapters=0, rank=16)


def _pages(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


@torch.no_grad()
def measure(rig: Rig) -> None:
    bandwidth, layers, add, method = rig.bandwidth(), Layers(rig), rig.figures.add, rig.method
    adapted, cut = cases(rig), layers.stage.deployment
    contexts = [
        (Case(batch, 0, context=method.context), Case(batch, 0, context=1))
        for batch in method.batches
        if batch <= method.slots
    ]
    rig.doing("Checking the kernels")
    expected = layers.expect(adapted)
    layers.capture([*expected, *(case for pair in contexts for case in pair)])
    add("kernels, error over an adapter's effect", max(layers.check(c, expected) for c in adapted))
    for case in adapted:
        rig.doing(f"Timing {case.name}")
        with_lora, base = layers.milliseconds(case, base_of(case))
        floor = case.adapters * layers.scale * len(layers.shares[case.rank][0].data) / bandwidth
        add(f"kernels, {case.name}, base ms", base)
        add(f"kernels, {case.name}, added ms", with_lora - base)
        add(f"kernels, {case.name}, floor ms", 1000 * floor)
    for long, short in contexts:
        rig.doing(f"Timing long contexts at batch {long.requests}")
        slow, fast = layers.milliseconds(long, short)
        more = cache_bytes(cut, method.context) - cache_bytes(cut, 1)
        speed = long.requests * layers.scale * more / (slow - fast) * 1000
        add(f"kernels, KV cache, batch {long.requests}, % of bandwidth", 100 * speed / bandwidth)
