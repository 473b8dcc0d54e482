"""Tries other launch values for the LoRA kernels, one at a time, at each load of the kernel level.

python benchmarks/tune_lora.py configs/qwen3-8b [VALUE...]
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from rich.console import Console

from lorafleet.cluster.bench.figures import Figures
from lorafleet.cluster.bench.kernels import Layers, base_of, cases
from lorafleet.cluster.bench.rig import Method, Rig
from lorafleet.kernels import tuning
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.spec import read_spec
from lorafleet.registry.models.weights import ModelFiles

CHOICES = {
    "splits": (1, 2, 4, 8),
    "step": (128, 256, 512),
    "shrink_stages": (3, 4, 5),
    "wide": (128, 256, 512),
    "expand_warps": (2, 4, 8),
}


def search(layers: Layers, rig: Rig, names: list[str]) -> None:
    """Prints the time that LoRA adds with each choice for the named launch values."""
    expected, usual = layers.expect(cases(rig)), tuning.tuning
    layers.capture([*expected])
    for case in cases(rig):
        for change in ({name: value} for name in names for value in CHOICES[name]):
            with mock.patch.object(
                tuning,
                "tuning",
                lambda *load, change=change: dataclasses.replace(usual(*load), **change),
            ):
                layers.capture([case])
            layers.check(case, expected)
            adapted, base = layers.milliseconds(case, base_of(case))
            rig.figures.add(f"{case.name}, {change}, added ms", adapted - base)


def main() -> None:
    model, *names = sys.argv[1:]
    files, spec = ModelFiles(model), read_spec(Path(model))
    deployment = Deployment(files, spec, "bfloat16", random_weights=True)
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        figures = Figures({}, {}, None, Console())
        rig = Rig(deployment, torch.device("cuda:0"), Method(), Path(work), figures, print)
        search(Layers(rig), rig, names or [*CHOICES])


if __name__ == "__main__":
    main()
