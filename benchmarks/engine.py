"""Times one engine, without Ray or HTTP, by the method in docs/performance.md.

python benchmarks/engine.py configs/qwen3-8b --json figures.json
"""

import argparse
import itertools
import json
import queue
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lorafleet.registry.base import ModelFiles
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.model import read_spec
from lorafleet.registry.planner import make_plan
from lorafleet.registry.store import Store, adapter_key, packed_folder
from lorafleet.replicas.engine import Engine
from lorafleet.replicas.messages import AdapterRef, Output, Request, Sampling
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.stage import Stage

PROMPT, LONG, SHORT, REPEATS = 256, 128, 16, 3


def write_adapter(deployment: Deployment, folder: Path, seed: int, rank: int) -> None:
    """On every projection, and on all experts; not on a router."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    sites = [
        s
        for s in deployment.sites.values()
        if s.kind in ("linear", "experts") and "_proj" in s.name
    ]
    for site in sites:
        module, stacked = site.path, rank * (site.experts or 1)
        if site.experts:
            module = site.group + ".base_layer" * (site.halves == 2)
        for factor, shape in (("A", (stacked, site.inputs)), ("B", (site.outputs, stacked))):
            values = torch.randn(shape, generator=generator).mul(0.02).bfloat16()
            tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": "all-linear",
        "target_parameters": [site.path for site in sites if site.experts],
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


def store_adapter(deployment: Deployment, store: Store, seed: int, rank: int) -> AdapterRef:
    with tempfile.TemporaryDirectory() as upload, tempfile.TemporaryDirectory() as packed:
        write_adapter(deployment, Path(upload), seed, rank)
        plan = make_plan(Path(upload), deployment, Path(packed))
        assert plan.is_full and plan.digest, plan.refused
        key = adapter_key("bench", plan.digest)
        store.put(Path(packed), packed_folder(key, deployment.fingerprint))
    return AdapterRef(key, (len(plan.applied),))


class Bench:
    def __init__(self, stage: Stage) -> None:
        self._news: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()
        self._ids = map(str, itertools.count())
        generator = torch.Generator().manual_seed(0)
        vocab = stage.deployment.spec.vocab
        self._prompts = torch.randint(
            vocab, (stage.options.max_num_seqs, PROMPT), generator=generator
        ).tolist()
        self.engine = Engine(stage, None, self._news.put)
        self.engine.start()

    def run(self, adapters: list[AdapterRef | None], tokens: int) -> tuple[float, list[list[int]]]:
        """One request for each entry. Returns the seconds taken, and each one's tokens."""
        requests = [
            Request(next(self._ids), "bench", prompt, Sampling(max_tokens=tokens), adapter)
            for prompt, adapter in zip(self._prompts, adapters, strict=False)
        ]
        answers: dict[str, list[int]] = {request.id: [] for request in requests}
        began, unfinished = time.perf_counter(), len(requests)
        for request in requests:
            self.engine.submit(request)
        while unfinished:
            for output in self._news.get(timeout=600):
                assert output.token is not None, output.failure
                answers[output.id].append(output.token)
                unfinished -= output.finish is not None
        return time.perf_counter() - began, list(answers.values())

    def check_effect(self, adapters: list[AdapterRef]) -> None:
        base, adapted = (self.run(list(each), 8)[1] for each in ([None] * len(adapters), adapters))
        assert all(map(list.__ne__, base, adapted)), "an adapter has no effect"

    def median(self, adapters: list[AdapterRef | None], tokens: int) -> float:
        return statistics.median(self.run(adapters, tokens)[0] for _ in range(REPEATS))

    def cell(self, adapters: list[AdapterRef | None]) -> dict[str, float]:
        self.run(adapters, 2)
        long, short = self.median(adapters, LONG), self.median(adapters, SHORT)
        return {
            "step_ms": round(1000 * (long - short) / (LONG - SHORT), 2),
            "tokens_per_s": round(len(adapters) * LONG / long),
        }

    def first_token_ms(self, adapters: list[AdapterRef]) -> dict[str, float]:
        """`adapters` is one more than there are slots."""

        def after_eviction(from_store: bool) -> float:
            if from_store:
                self.engine.forget(adapters[0].key)
            self.run([*adapters[1:]], 1)
            return self.run([adapters[0]], 1)[0]

        self.run([adapters[0]], 1)
        seconds = {"base": self.median([None], 1), "resident": self.median([adapters[0]], 1)}
        for name, from_store in (("host_cache", False), ("store", True)):
            seconds[name] = statistics.median(after_eviction(from_store) for _ in range(REPEATS))
        return {name: round(1000 * value, 1) for name, value in seconds.items()}


def measure(bench: Bench, adapters: list[AdapterRef], batches: list[int]) -> dict[str, Any]:
    resident = adapters[:-1]
    bench.check_effect(resident)
    figures: dict[str, Any] = {}
    for batch in batches:
        loads = {"base": [None], "one_adapter": resident[:1], "many_adapters": resident}
        figures[f"batch_{batch}"] = row = {
            name: bench.cell(list(itertools.islice(itertools.cycle(pool), batch)))
            for name, pool in loads.items()
        }
        print(f"batch {batch}: {row}", flush=True)
    figures["first_token_ms"] = bench.first_token_ms(adapters)
    print(f"first token, ms: {figures['first_token_ms']}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A folder with a config.json")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--adapters", type=int, default=32)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    deployment = Deployment(
        ModelFiles(str(arguments.model)),
        read_spec(arguments.model),
        "bfloat16" if on_gpu else "float32",
        max_rank=arguments.rank,
        random_weights=True,
    )
    options = EngineOptions(
        max_model_len=PROMPT + LONG,
        max_num_seqs=max(*arguments.batches, arguments.adapters),
        max_loras=arguments.adapters,
        enable_prefix_caching=False,
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(8) as threads:
        store = Store(folder)
        adapters = list(
            threads.map(
                lambda seed: store_adapter(deployment, store, seed, arguments.rank),
                range(arguments.adapters + 1),
            )
        )
        began = time.perf_counter()
        bench = Bench(
            Stage(deployment, 0, options, store, torch.device("cuda:0" if on_gpu else "cpu"))
        )
        print(f"started in {time.perf_counter() - began:.0f} s", flush=True)
        try:
            figures = measure(bench, adapters, arguments.batches)
        finally:
            bench.engine.stop()
    if arguments.json:
        figures |= {
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "torch": torch.__version__,
        }
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
