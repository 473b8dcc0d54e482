"""Drives one engine in the benchmark's own process, without Ray or HTTP."""

import contextlib
import gc
import itertools
import queue
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lorafleet.cluster.bench.adapters import RandomAdapter
from lorafleet.cluster.bench.reference import FORCED, PROMPT, Reference, WrongOutput
from lorafleet.cluster.bench.rig import Rig
from lorafleet.cluster.common.memory import tune_collector
from lorafleet.kernels.ops import Ops
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.storage.store import Store
from lorafleet.replicas.collectives import Collectives
from lorafleet.replicas.execution.runner import Runner
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.messages import AdapterRef, Output, Request, Sampling
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.pipeline.engine import Engine

Load = Sequence[AdapterRef | None]  # a request for each


@dataclass
class Run:
    """The outputs of some requests that ran together, and how long they took."""

    seconds: float = 0.0
    outputs: dict[str, list[Output]] = field(default_factory=dict)
    gaps: list[float] = field(default_factory=list)  # between two tokens of one request
    times: dict[str, list[float]] = field(default_factory=dict)  # of each request's tokens


def store_of(rig: Rig) -> Store:
    return Store(str(rig.work / "store"))


@contextlib.contextmanager
def driving(
    rig: Rig,
    deployment: Deployment,
    ops: Ops | None = None,
    runner: Callable[[Stage], Runner] | None = None,
    collectives: Collectives | None = None,
    **options: Any,
) -> Iterator["Driver"]:
    """Starts a one-stage engine with these EngineOptions, and frees its memory afterwards.

    `runner` makes a runner to take the place of the stage's own. With `collectives`, it is a shard.
    """
    rig.doing("Starting an engine")
    method = rig.method
    longest = max(method.prompt + 2 * method.long, PROMPT + FORCED)
    usual = EngineOptions(longest, max(method.batches), enable_prefix_caching=False)
    chosen = replace(usual, **options)
    stage = Stage(deployment, 0, chosen, store_of(rig), rig.device, ops, collectives=collectives)
    if runner:
        stage.runner = runner(stage)
    driver = Driver(rig, stage)
    del stage  # so that only the engine holds its memory
    thresholds = gc.get_threshold()
    tune_collector()
    try:
        yield driver
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        driver.engine.stop()
        del driver.engine
        gc.collect()
        if rig.device.type == "cuda":
            torch.cuda.empty_cache()


class Driver:
    """Submits requests to an engine, and notes when each of their tokens arrives."""

    def __init__(self, rig: Rig, stage: Stage) -> None:
        self._ids = map(str, itertools.count())
        self._prompts = rig.prompts(max(rig.method.batches))
        self._arrivals: queue.SimpleQueue[tuple[float, list[Output]]] = queue.SimpleQueue()
        self.engine = Engine(stage, None, lambda o: self._arrivals.put((time.perf_counter(), o)))
        self.engine.start()

    def request(self, adapter: AdapterRef | None, prompt: list[int], **sampling: Any) -> Request:
        return Request(next(self._ids), "bench", prompt, Sampling(**sampling), adapter)

    def requests(self, load: Load, lengths: Sequence[int]) -> list[Request]:
        return [
            self.request(adapter, prompt, max_tokens=length)
            for adapter, prompt, length in zip(
                load, itertools.cycle(self._prompts), itertools.cycle(lengths), strict=False
            )
        ]

    def run(self, requests: Sequence[Request], at_once: int | None = None) -> Run:
        """Runs the requests to their ends: all together, or `at_once` at a time."""
        run, waiting = Run(outputs={request.id: [] for request in requests}), iter(requests)
        began, unfinished = time.perf_counter(), len(requests)
        self.engine.submit(*itertools.islice(waiting, at_once))
        while unfinished:
            now, outputs = self._arrivals.get(timeout=600)
            for output in outputs:
                if output.failure:
                    raise WrongOutput(f"A request failed: {output.failure.message}")
                run.outputs[output.id].append(output)
                if times := run.times.setdefault(output.id, []):
                    run.gaps.append(now - times[-1])
                times.append(now)
                if output.finish:
                    unfinished -= 1
                    if following := next(waiting, None):
                        self.engine.submit(following)
        run.seconds = time.perf_counter() - began
        return run

    def seconds(self, load: Load, tokens: int, repeats: int = 1) -> float:
        """Returns the median time in which every request of the load generates `tokens`."""
        runs = (self.run(self.requests(load, [tokens])) for _ in range(repeats))
        return statistics.median(run.seconds for run in runs)

    def settle(self) -> None:
        """Waits until the engine has page-locked its adapters, which would slow a timed one."""
        while self.engine.stage.loader.to_lock:
            self.engine.check_health()
            time.sleep(0.05)

    def check(
        self, reference: Reference, adapters: Mapping[AdapterRef, RandomAdapter], load: Load = ()
    ) -> float:
        """Checks the base and these adapters in one batch, and returns the largest error.

        A `load` says otherwise which requests the batch has.
        """
        load = load or [None, *adapters]
        options = {"max_tokens": FORCED, "logit_bias": {reference.token: 100.0}}
        requests = [
            self.request(adapter, reference.prompt, logprobs=0, prompt_logprobs=0, **options)
            for adapter in load
        ]
        scores = (
            [s.logprob for o in outputs for s in (*o.prompt_scores, o.scored) if s]
            for outputs in self.run(requests).outputs.values()
        )
        self.settle()
        contents = [None if ref is None else adapters[ref] for ref in load]
        return reference.check(zip(contents, scores, strict=True))


def in_turns(loads: Sequence[tuple[Driver, Load]], tokens: int, repeats: int) -> list[float]:
    """Returns each load's median seconds. The loads take turns, since a card's speed drifts."""
    rounds = [[driver.seconds(load, tokens) for driver, load in loads] for _ in range(repeats)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def speeds(rig: Rig, loads: Mapping[str, tuple[Driver, Load]]) -> list[float]:
    """Adds each load's speed to the figures, under its name. Returns the ms of their steps."""
    rig.doing(f"Timing {'; '.join(loads)}")
    method, each, found = rig.method, [*loads.values()], []
    in_turns(each, 2, 1)
    longs, shorts = (in_turns(each, n, method.repeats) for n in (method.long, method.short))
    for (name, (_, load)), long, short in zip(loads.items(), longs, shorts, strict=True):
        step = 1000 * (long - short) / (method.long - method.short)
        found.append(rig.figures.add(f"{name}, step ms", step))
        rig.figures.add(f"{name}, tokens/s", len(load) * method.long / long)
    return found
