"""Serves 16 adapters of rank 16 on a model's shape, and prints the speed and what room is left.

python benchmarks/room.py configs/qwen3.5-27b --quantization fp8
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from lorafleet.cluster.bench.adapters import RandomAdapter, stock
from lorafleet.cluster.bench.driver import driving, store_of
from lorafleet.cluster.bench.rig import QUICK, Method, Rig, spread
from lorafleet.kernels.layout import PAGE
from lorafleet.registry.limits import GIB
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.spec import read_spec
from lorafleet.registry.models.weights import ModelFiles
from lorafleet.replicas.model import decoder

ADAPTERS, LANES = 16, 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--quantization")
    given, on_gpu = parser.parse_args(), torch.cuda.is_available()
    deployment = Deployment(
        ModelFiles(str(given.model)), read_spec(given.model), "bfloat16", max_rank=16,
        random_weights=True, saved_module_slots=0, quantize=given.quantization,
    )  # fmt: skip
    figures, load = {}, decoder.Weights.__init__

    def measured(weights, *arguments):
        load(weights, *arguments)
        figures["weights, GiB"] = weights.nbytes / GIB
        if on_gpu:
            figures["peak while loading, with the slots, GiB"] = (
                torch.cuda.max_memory_reserved() / GIB
            )

    decoder.Weights.__init__ = measured
    with tempfile.TemporaryDirectory() as work:
        device, method = (
            (torch.device("cuda:0"), Method()) if on_gpu else (torch.device("cpu"), QUICK)
        )
        rig = Rig(deployment, device, method, Path(work), None, print)
        refs = [*stock(deployment, store_of(rig), [RandomAdapter(0), RandomAdapter(1)], ADAPTERS)]
        sizes = {
            "max_loras": ADAPTERS,
            "max_num_seqs": LANES,
            "max_model_len": 32768 if on_gpu else None,
        }
        with driving(rig, deployment, **sizes) as driver:
            [prompt] = rig.prompts(1)
            first = [driver.request(ref, prompt, max_tokens=8) for ref in (None, *refs)]
            plain, *adapted = ([o.token for o in own] for own in driver.run(first).outputs.values())
            assert plain not in adapted, "an adapter changes nothing"
            driver.settle()
            figures["KV cache, tokens"] = (driver.engine.stage.most_pages - 1) * PAGE
            for count in (1, 32):
                seconds = driver.seconds(spread(refs, count), method.long, repeats=2)
                figures[f"{count} at once, tokens/s"] = count * method.long / seconds
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
