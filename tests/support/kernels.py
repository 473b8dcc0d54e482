"""One step's rows and a pool of slots, on which a Triton kernel is compared with its twin."""

import itertools

import pytest
import torch

from lorafleet.kernels import layout
from lorafleet.kernels.layout import PAGE, Pool
from lorafleet.kernels.ops import Ops
from lorafleet.replicas.execution.batch import Batch, BatchShape
from lorafleet.replicas.messages import LATEST, Chunk, Step

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
LONG_IF_INTERPRETED = [] if GPU else [pytest.mark.long]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# slot, first position, tokens: prompts and single tokens, the base among them
CHUNKS = [(0, 0, 3), (0, 70, 1), (1, 5, 37), (1, 0, 1), (2, 149, 1), (3, 100, 18), (3, 16, 1)]
TOKENS = sum(count for _, _, count in CHUNKS)
PADDED = TOKENS + 5


def random(*shape, dtype):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_same(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found[:TOKENS], expected[:TOKENS], rtol=tolerance, atol=tolerance)


def make_rows(tiles):
    tokens = itertools.cycle([*range(20), LATEST])
    chunks = [
        Chunk(lane, slot, start, list(itertools.islice(tokens, count)))
        for lane, (slot, start, count) in enumerate(CHUNKS)
    ]
    batch = Batch(Step(chunks), tiles)
    shape = BatchShape(
        PADDED,
        batch.shape.lora + 2,
        batch.shape.decode + 2,
        batch.shape.prefill + 1,
        batch.shape.lora_height,
    )
    pages = torch.randperm(10 * len(CHUNKS), generator=torch.Generator().manual_seed(0)) + 1
    pages = torch.cat([pages, torch.zeros(10)]).view(-1, 10).int().to(DEVICE)
    return shape.rows(torch.from_numpy(batch.pack(shape, len(CHUNKS))).to(DEVICE), pages)


def make_pool(parts, dtype):
    """parts[slot, site] maps columns to tensors. All the rest of the arena is NaN."""
    arena = torch.full((1 << 23,), 0xFF, dtype=torch.uint8, device=DEVICE)
    table, offset = torch.full((4, 4, layout.COLUMNS), layout.ABSENT), 256
    table[..., : layout.A] = 0
    for (slot, site), columns in parts.items():
        for column, tensor in columns.items():
            arena[offset : offset + tensor.nbytes] = tensor.flatten().view(torch.uint8)
            table[slot, site, column] = offset // tensor.itemsize
            offset += tensor.nbytes + 256 + -tensor.nbytes % 256
        table[slot, site, layout.RANK] = len(columns.get(layout.B, ()))
    views = (arena.view(kind) for kind in (dtype, torch.float32, torch.int32))
    return Pool(*views, table.to(DEVICE), 64)


def written(kv_heads, head_dim, dtype):
    """A cache that holds the chunks and all before them, and NaN elsewhere."""
    cache = torch.full((2, 71 * PAGE, kv_heads, head_dim), torch.nan, dtype=dtype, device=DEVICE)
    pages = make_rows(layout.Tiles(lambda *load: 1, 1)).pages
    for lane, (_, start, count) in enumerate(CHUNKS):
        positions = torch.arange(start + count, device=DEVICE)
        places = pages[lane, positions // PAGE] * PAGE + positions % PAGE
        cache[:, places] = random(2, start + count, kv_heads, head_dim, dtype=dtype)
    return cache


def both(compute, group=1, head_dim=16, dtype=torch.float32):
    return [
        compute(ops, make_rows(ops.tiles(group, head_dim, dtype)))
        for ops in (Ops(triton=True), Ops(triton=False))
    ]
