"""Times attention on a chunk of a prompt by each kernel, checked against the twin.

python benchmarks/tune_attention.py [--heads 32] [--kv-heads 8] [--head-dim 128] [--latent]
"""

import argparse
import itertools
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor
from torch.utils.benchmark import Timer
from triton.runtime.errors import OutOfResources

from lorafleet.kernels import hopper_attention
from lorafleet.kernels.layout import PAGE, cdiv, latent_group
from lorafleet.kernels.ops import Ops
from lorafleet.replicas.execution.batch import Batch
from lorafleet.replicas.messages import Chunk, Step

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
ROTATED = 64  # numbers at the end of a latent cache's row


def chunk(sizes: argparse.Namespace, before: int) -> Callable[[Ops], Callable[[], Tensor]]:
    """Makes random queries, and a cache whose pages are shuffled, with `before` earlier tokens."""
    pages = torch.randperm(cdiv(before + sizes.tokens, PAGE), device=DEVICE).int()[None]
    places, heads, width = pages.shape[1] * PAGE, sizes.heads, sizes.head_dim
    shapes = (
        [(sizes.tokens, heads, width), (sizes.tokens, heads, ROTATED), (places, width + ROTATED)]
        if sizes.latent
        else [(sizes.tokens, heads, width), (2, places, sizes.kv_heads, width)]
    )
    tensors = [torch.randn(shape, dtype=DTYPE, device=DEVICE) for shape in shapes]
    group = latent_group(heads) if sizes.latent else heads // sizes.kv_heads

    def prepare(ops: Ops) -> Callable[[], Tensor]:
        batch = Batch(
            Step([Chunk(0, 0, before, [0] * sizes.tokens)]), ops.tiles(group, width, DTYPE)
        )
        packed = torch.from_numpy(batch.pack(batch.shape, 0)).to(DEVICE)
        rows = batch.shape.rows(packed, pages)
        if sizes.latent:
            return lambda: ops.attend_latent(*tensors, rows, width**-0.5)
        return lambda: ops.attend(*tensors, rows, 0)

    return prepare


def report(name: object, run: Callable[[], Tensor], expected: Tensor, flops: float) -> None:
    try:
        error = float((run().float() - expected).norm() / expected.norm())
    except OutOfResources as full:
        print(f"  {name}: too large for the card's {full.name}")
        return
    seconds = Timer("run()", globals={"run": run}).blocked_autorange().median
    speed = f"{flops / seconds / 1e12:.0f} TFLOP/s" if error < 0.01 else "WRONG"
    print(f"  {name}: {speed}, relative error {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"heads": 32, "kv-heads": 8, "head-dim": 128, "tokens": 2048}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    lists = {"before": [0, 6000, 28_000], "steps": [64, 128], "buffers": [2, 3]}
    for flag, defaults in lists.items():
        parser.add_argument(f"--{flag}", type=int, nargs="+", default=defaults)
    parser.add_argument("--latent", action="store_true")
    sizes = parser.parse_args()
    for before in sizes.before:
        prepare = chunk(sizes, before)
        expected = prepare(Ops(triton=False))().float()
        pairs = sizes.tokens * (before + (sizes.tokens + 1) / 2) * sizes.heads
        flops = pairs * (4 * sizes.head_dim + 2 * ROTATED * sizes.latent)
        print(f"{sizes.tokens} tokens after {before}")
        report("as served", prepare(Ops(triton=True)), expected, flops)
        with mock.patch.dict(hopper_attention.LAUNCHES, clear=True):
            report("in plain Triton", prepare(Ops(triton=True)), expected, flops)
        if (head := (sizes.head_dim, ROTATED * sizes.latent)) in hopper_attention.LAUNCHES:
            for step, buffers in itertools.product(sizes.steps, sizes.buffers):
                with mock.patch.dict(hopper_attention.LAUNCHES, {head: (step, buffers)}):
                    name = f"{buffers} buffers of {step} keys"
                    report(name, prepare(Ops(triton=True)), expected, flops)


if __name__ == "__main__":
    main()
