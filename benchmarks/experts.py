"""Decoding on a mixture of experts: with adapters against without, and against its bytes.

python benchmarks/experts.py configs/qwen3-30b-a3b
"""

import argparse
import itertools
import math
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from engine import LONG, PROMPT, SHORT, Bench, store_adapter
from triton.testing import do_bench

from lorafleet.kernels.layout import PAGE
from lorafleet.registry.base import ModelFiles
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.model import read_spec
from lorafleet.registry.store import Store
from lorafleet.replicas.decoder import cache_shape
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.stage import Stage

ADAPTERS, RANK = 4, 16


def bandwidth() -> float:
    """Bytes a second, reading 4 GiB."""
    data = torch.ones(1 << 30, device="cuda")
    return data.nbytes / do_bench(data.sum, return_mode="median") * 1000


def experts_chosen(bench: Bench, adapters: list[Any]) -> float:
    """The mean number of different experts in a layer, over the steps that are timed."""
    stage, counts = bench.engine.stage, []
    route = stage.decoder.ops.route

    def counted(logits: torch.Tensor, *rest: Any) -> Any:
        routes = route(logits, *rest)
        if len(logits) == len(adapters):
            counts.append(routes.counts)
        return routes

    with (
        mock.patch.object(stage.runner, "_graphs", {}),
        mock.patch.object(stage.decoder.ops, "route", counted),
    ):
        bench.run(adapters, LONG)
    timed = counts[len(counts) * SHORT // LONG :]
    return (torch.stack(timed) > 0).sum(1).float().mean().item()


def step_bytes(deployment: Deployment, batch: int, chosen: float) -> float:
    """Each weight that the step needs once, and each request's keys and values."""
    spec, sites = deployment.spec, [s for s in deployment.sites.values() if s.kind != "embedding"]
    weights = sum(
        math.prod(s.weight_shape) * (chosen / s.experts if s.experts else 1) for s in sites
    )
    tokens = batch * (PROMPT + statistics.mean((SHORT, LONG)))
    return (
        weights + tokens * spec.layers * math.prod(cache_shape(spec, 1)) / PAGE
    ) * deployment.dtype.itemsize


def profile(bench: Bench, adapters: list[Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        bench.run(adapters, 2 * SHORT)
    for kernel in sorted(profiler.key_averages(), key=lambda k: -k.device_time_total)[:14]:
        print(f"  {kernel.key[:40]:40} {kernel.count:6} calls, {kernel.device_time:7.1f} us each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A folder with a config.json")
    parser.add_argument("--profile", action="store_true", help="Also list the slowest kernels")
    arguments = parser.parse_args()
    torch.set_num_threads(4)
    speed = bandwidth()
    print(f"{torch.cuda.get_device_name()} reads {speed / 1e12:.2f} TB/s", flush=True)
    files, spec = ModelFiles(str(arguments.model)), read_spec(arguments.model)
    deployment = Deployment(files, spec, "bfloat16", max_rank=RANK, random_weights=True)
    options = EngineOptions(
        PROMPT + LONG, max_num_seqs=32, max_loras=ADAPTERS, enable_prefix_caching=False
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ADAPTERS) as threads:
        store = Store(folder)
        storing = threads.map(
            lambda seed: store_adapter(deployment, store, seed, RANK), range(ADAPTERS)
        )
        bench, adapters = (
            Bench(Stage(deployment, 0, options, store, torch.device("cuda:0"))),
            list(storing),
        )
        torch.set_num_threads(1)
        bench.check_effect(adapters)
        for batch in (8, 32):
            plain, mixed = [None] * batch, list(itertools.islice(itertools.cycle(adapters), batch))
            base, adapted = bench.cell(plain)["step_ms"], bench.cell(mixed)["step_ms"]
            chosen = [experts_chosen(bench, load) for load in (plain, mixed)]
            floor = 1000 * step_bytes(deployment, batch, chosen[0]) / speed
            print(
                f"batch {batch}: base {base} ms with {chosen[0]:.1f} experts, {base / floor:.2f} "
                f"times its floor of {floor:.2f} ms; adapters {adapted} ms with {chosen[1]:.1f} "
                f"experts, {base / adapted:.1%} of the base's speed",
                flush=True,
            )
            if arguments.profile and batch == 8:
                profile(bench, plain)
                profile(bench, mixed)
        bench.engine.stop()


if __name__ == "__main__":
    main()
