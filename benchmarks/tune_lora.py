"""Searches the LoRA kernels' tuning, one value at a time, on a few layers of a model's shape.

It prints the milliseconds that LoRA would add to the whole model's step, for each load.

python benchmarks/tune_lora.py configs/qwen3-8b
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import torch
from engine import store_adapter

from lorafleet.kernels import lora
from lorafleet.registry.base import ModelFiles
from lorafleet.registry.deployment import Deployment
from lorafleet.registry.model import read_spec
from lorafleet.registry.store import Store
from lorafleet.replicas.batch import Batch
from lorafleet.replicas.messages import Chunk, Step
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.pool import Mode
from lorafleet.replicas.shares import read_share
from lorafleet.replicas.stage import Stage

LAYERS, SLOTS, REPLAYS = 6, 32, 40
DECODING = [
    (1, 1, 1),
    (8, 8, 1),
    (32, 1, 1),
    (32, 32, 1),
    (128, 32, 1),
]  # requests, adapters, tokens
PREFILL = [(8, 8, 256)]
CHOICES = {
    "expand_stages": (1, 3),
    "shrink_stages": (1, 2, 3),
    "wide": (128, 256, 512, 1024),
    "expand_warps": (2, 4, 8),
    "step": (128, 256, 512),
    "splits": (1, 2, 4, 8, 16),
    "shrink_warps": (1, 2, 4),
}


def step_ms(stage: Stage, load: tuple[int, int, int], mode: Mode) -> float:
    (requests, adapters, tokens), runner = load, stage.runner
    chunks = [
        Chunk(
            i,
            1 + i * adapters // requests,
            256 - tokens,
            [i] * tokens,
            0,
            [*range(1 + 16 * i, 17 + 16 * i)],
        )
        for i in range(requests)
    ]
    batch = Batch(Step(chunks), runner._tiles)
    shape = runner._bucket(batch.shape)
    runner._send(batch, shape)
    runner._map_pages(Step(chunks))
    runner._forward(shape, mode)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        runner._forward(shape, mode)
    events = [
        torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS // (4 if tokens > 1 else 1))
    ]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(torch.tensor([*map(torch.cuda.Event.elapsed_time, events, events[1:])]).median())


def search(stage: Stage, loads: list[tuple[int, int, int]], scale: float) -> None:
    base = [step_ms(stage, load, Mode.BASE) for load in loads]
    print(f"loads {loads}: the layers take {[round(ms * scale, 2) for ms in base]} ms")
    costs: dict[lora.Tuning, float] = {}
    best = lora.tuning(loads[0][0] * loads[0][2], loads[0][1])
    for name, values in CHOICES.items():
        for tried in (dataclasses.replace(best, **{name: value}) for value in values):
            if tried not in costs:
                with mock.patch.object(lora, "tuning", return_value=tried):
                    added = [
                        (step_ms(stage, load, Mode.LORA) - ms) * scale
                        for load, ms in zip(loads, base, strict=True)
                    ]
                costs[tried] = sum(added)
                print(dataclasses.astuple(tried), [round(ms, 2) for ms in added], flush=True)
        best = min(costs, key=costs.__getitem__)
    print(f"best: {best}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A folder with a config.json")
    model = parser.parse_args().model
    spec = read_spec(model)
    few = dataclasses.replace(spec, layers=LAYERS)
    deployment = Deployment(
        ModelFiles(str(model)), few, "bfloat16", max_rank=16, random_weights=True
    )
    options = EngineOptions(256, max_num_seqs=128, max_loras=SLOTS, enforce_eager=True)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        stage = Stage(deployment, 0, options, store, torch.device("cuda:0"))
        stage.prepare(stage.most_pages)
        key = store_adapter(deployment, store, 0, 16).key
        share = read_share(store, deployment, deployment.stage_layers[0], key, pin=True)
    for slot in range(1, SLOTS + 1):
        stage.pool.fill(slot, share)
    for cache in stage.decoder._caches.values():
        cache.normal_()
    for loads in (DECODING, PREFILL):
        search(stage, loads, spec.layers / LAYERS)


if __name__ == "__main__":
    main()
