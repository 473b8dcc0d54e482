"""Times attention on a chunk of a prompt with other launch values, each checked against the twin.

python benchmarks/tune_attention.py [--heads 32] [--kv-heads 8] [--head-dim 128] [--latent]
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor
from torch.utils.benchmark import Timer
from triton.runtime.errors import OutOfResources

from lorafleet.kernels import attention
from lorafleet.kernels.layout import PAGE, cdiv, latent_group
from lorafleet.kernels.ops import Ops
from lorafleet.replicas.execution.batch import Batch
from lorafleet.replicas.messages import Chunk, Step

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
ROTATED = 64  # numbers at the end of a latent cache's row


def launches(sizes: argparse.Namespace) -> Iterator[attention._Launch]:
    for height, step, stages, diagonal in itertools.product(
        sizes.heights, sizes.steps, sizes.stages, (False, True)
    ):
        warps = 8 if height * sizes.head_dim >= 16384 else 4
        yield attention._Launch(height, step, warps, stages, 1, diagonal)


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
    lists = {"before": [0, 28_000], "heights": [64, 128], "steps": [64, 128], "stages": [3, 5]}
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
        for launch in launches(sizes):
            choose = mock.Mock(return_value=launch)
            with mock.patch.multiple(attention, _launch_for=choose, _prompt_launch_for=choose):
                report(launch, prepare(Ops(triton=True)), expected, flops)


if __name__ == "__main__":
    main()
