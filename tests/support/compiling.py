"""Compiles, for a card that is not there, the kernels that a stage would launch on it.

The real decoder warms up on torch's meta device, where tensors have shapes and no memory. It is a
program of its own, since a process that has turned on Triton's interpreter cannot compile.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

# The shared memory that one program may have, from the CUDA programming guide's table.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
_CONFIGS = Path(__file__).parents[2] / "configs"
_META = torch.device("meta")
# These place a tile or count the tiles. Launches that differ only in them are compiled once.
_NOT_OF_A_TILE = {
    "K", "N", "N0", "N1", "N2", "SITES", "SPLITS", "E", "E_PADDED", "FAN", "CHOSEN", "KV_HEADS",
    "TILES", "TOKENS", "GROUP", "WINDOW",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Case:
    """A model in configs/ or among the published ones, and the flags that it is served with."""

    model: str
    layers: int = 1  # the first so many have every kind of block
    quantize: str | None = None
    max_rank: int = 64
    kv_cache_dtype: str = "auto"
    only: str = ""  # what a kernel's name must contain


def compiled(capability, dtype, cases):
    """Lists each kernel that the cases launch: name, settings, shared bytes and tensor memory."""
    order = json.dumps([capability, dtype, [dataclasses.asdict(case) for case in cases]])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "support.compiling", order],
        cwd=Path(__file__).parents[1],
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def _deployment(case, dtype, folder):
    from support.models import deploy
    from support.published_configs import PUBLISHED, published

    if case.model in PUBLISHED:
        published(case.model, folder)
    else:
        folder = _CONFIGS / case.model
    flags = {"quantize": case.quantize, "max_rank": case.max_rank}
    return deploy(folder, dtype, random_weights=True, **flags)


def _warm_up(case, deployment):
    from lorafleet.kernels.ops import Ops
    from lorafleet.replicas.execution.runner import Runner
    from lorafleet.replicas.lora.slot_pool import SlotPool
    from lorafleet.replicas.model.decoder import Decoder
    from lorafleet.replicas.options import EngineOptions

    ops, options, positions = Ops(triton=True), EngineOptions(max_num_batched_tokens=2048), 8192
    cache = torch.float8_e4m3fn if case.kv_cache_dtype == "fp8" else None
    pool = SlotPool(deployment, range(-1, case.layers), options.max_loras, _META)
    decoder = Decoder(deployment, pool, ops, positions, cache)
    decoder.allocate_states(options.max_num_seqs, 4)
    runner = Runner(decoder, pool, options, positions)
    runner.allocate_cache(8)
    runner.warm_up()
    weights = torch.empty(2, deployment.spec.vocab, device=_META)
    each = weights.new_empty(2)
    ops.penalise(weights, weights.int(), weights.long(), weights)
    ops.weigh(weights, each)
    ops.cutoff(weights, each, each)
    ops.draw(weights, each, each)


def _settings(kernel, arguments, options):
    """What decides a launch's tiles. Of a kernel without products, one launch is enough."""
    settings = dict(options)
    tiled = "tl.dot" in kernel.src or {"HEIGHT", "STEPS", "BUFFERS"} & {*kernel.arg_names}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        if isinstance(value, torch.Tensor):
            settings[parameter.name] = str(value.dtype).removeprefix("torch.")
        elif tiled and parameter.is_constexpr and parameter.name not in _NOT_OF_A_TILE:
            settings[parameter.name] = value
    if not tiled:
        return {"types": sorted({value for value in settings.values() if isinstance(value, str)})}
    return settings


def _main(capability, dtype, cases):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    seen = set()

    def instead_of_launching(kernel, grid):
        def compile_once(*arguments, **options):
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
            settings = _settings(kernel, arguments, options)
            if case.only in name and (key := (name, repr(settings))) not in seen:
                seen.add(key)
                needs = kernel.warmup(*arguments, grid=grid, **options).metadata
                print(json.dumps([name, settings, needs.shared, needs.tmem_size or 0]), flush=True)

        return compile_once

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    card = SimpleNamespace(shared_memory_per_block_optin=SHARED_KIB[capability] << 10)
    for case in (Case(**fields) for fields in cases):
        with tempfile.TemporaryDirectory() as folder:
            deployment = _deployment(case, dtype, Path(folder))
            with (
                patch.object(JITFunction, "__getitem__", instead_of_launching, create=True),
                patch("torch.cuda.is_available", return_value=True),
                patch("torch.cuda.get_device_properties", return_value=card),
                patch("torch.cuda.get_device_capability", return_value=divmod(capability, 10)),
                torch.no_grad(),
            ):
                _warm_up(case, deployment)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
