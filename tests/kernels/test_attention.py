"""The attention kernels equal their twins. Only a GPU runs those for Hopper."""

import dataclasses

import pytest
import torch

from lorafleet.kernels.layout import PAGE, latent_group
from lorafleet.kernels.ops import Ops
from lorafleet.replicas.execution.batch import Batch
from lorafleet.replicas.messages import Chunk, Step
from support.kernels import DEVICE, PADDED, TOLERANCES, assert_same, both, random, written

# First position and tokens: around a step's border, and over more steps than there are buffers.
SPANS = [(0, 5), (126, 3), (127, 2), (128, 2), (240, 50), (63, 2), (1000, 2)]
ROTATED = 64


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [
        (3, 1, 24, 0),
        (2, 2, 64, 21),
        pytest.param(32, 8, 128, 0, marks=pytest.mark.gpu),
        pytest.param(28, 4, 128, 64, marks=pytest.mark.gpu),
        pytest.param(64, 64, 64, 0, marks=pytest.mark.gpu),
        pytest.param(4, 2, 256, 0, marks=pytest.mark.gpu),
    ],
)
def test_attend_reads_nothing_of_a_page_that_was_not_written(
    dtype, heads, kv_heads, head_dim, window
):
    q, cache = random(PADDED, heads, head_dim, dtype=dtype), written(kv_heads, head_dim, dtype)
    assert_same(
        *both(
            lambda ops, rows: ops.attend(q, cache, rows, window), heads // kv_heads, head_dim, dtype
        )
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [
        (8, 1, 16, 9),
        pytest.param(64, 8, 64, 0, marks=pytest.mark.gpu),
        pytest.param(16, 2, 512, 0, marks=pytest.mark.gpu),
    ],
)
def test_attend_with_sinks_and_whole_images_on_items_cut_for_other_heads(
    dtype, heads, kv_heads, head_dim, window
):
    q, cache = random(PADDED, heads, head_dim, dtype=dtype), written(kv_heads, head_dim, dtype)
    sinks, ahead = 2 + random(heads, dtype=torch.float32), torch.zeros(PADDED, device=DEVICE).int()
    ahead[7:37] = torch.arange(29, -1, -1)  # an image within the chunk of 37 tokens

    def compute(ops, rows):
        rows = dataclasses.replace(rows, prefill_height=ops.tiles(1, 16, dtype).prefill)
        return ops.attend(q, cache, rows, window, None, sinks, ahead)

    assert_same(*both(compute, 1, 16, dtype))


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [
        (4, 1, 128),
        *(
            pytest.param(*own, marks=pytest.mark.gpu)
            for own in [(32, 8, 128), (28, 4, 128), (2, 2, 128), (32, 8, 64), (16, 4, 256)]
        ),
        *(pytest.param(heads, 0, 512, marks=pytest.mark.gpu) for heads in (3, 32)),  # latent
    ],
)
def test_a_long_prompt_is_masked_wherever_its_diagonal_meets_a_step(
    dtype, heads, kv_heads, head_dim
):
    chunks = [Chunk(lane, 0, at, [0] * count) for lane, (at, count) in enumerate(SPANS)]
    assert_equals_twin(chunks, dtype, heads, kv_heads, head_dim)


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "short"),
    [
        (6, 2, 24, 0, 6),
        (2, 1, 16, 300, 1),
        *(
            pytest.param(*own, marks=pytest.mark.gpu)
            for own in [(32, 8, 128, 0, 40), (32, 8, 128, 0, 2), (64, 8, 64, 128, 40)]
        ),
        pytest.param(16, 4, 256, 0, 70, marks=pytest.mark.gpu),
        pytest.param(32, 0, 512, 0, 6, marks=pytest.mark.gpu),  # latent
    ],
)
def test_long_contexts_and_drafts_among_short_ones_are_split_and_merged(
    dtype, heads, kv_heads, head_dim, window, short
):
    spans = [(1000, 1), (639, 11), (126, 5), *((7 * i % 50, 1) for i in range(short))]
    chunks = [
        Chunk(lane, 0, at, [0] * count, drafts=count - 1) for lane, (at, count) in enumerate(spans)
    ]
    rows = assert_equals_twin(chunks, dtype, heads, kv_heads, head_dim, window)
    assert not len(rows.prefill_work)
    assert rows.key_work[:, 3].max() > 1
    assert not rows.arrivals.any()


def test_rows_without_key_work_are_attended_whole(dtype):
    q, cache = random(PADDED, 4, 16, dtype=dtype), written(2, 16, dtype)

    def compute(ops, rows):
        return ops.attend(q, cache, dataclasses.replace(rows, key_work=None), 0)

    assert_same(*both(compute, 2, 16, dtype))


def assert_equals_twin(chunks, dtype, heads, kv_heads, head_dim, window=0):
    """Without KV heads attention is latent. Returns the rows that the kernel had."""
    torch.manual_seed(0)
    pages = torch.randperm(64 * len(chunks), device=DEVICE).int().view(-1, 64)
    row = (kv_heads, head_dim) if kv_heads else (head_dim + ROTATED,)
    cache = torch.full((2, pages.numel() * PAGE, *row), torch.nan, device=DEVICE).to(dtype)
    for own, chunk in zip(pages, chunks, strict=True):
        places = (own[:, None] * PAGE + torch.arange(PAGE, device=DEVICE)).flatten()
        places = places[: chunk.start + len(chunk.tokens)]
        cache[:, places] = random(2, len(places), *row, dtype=dtype)
    tokens = sum(len(chunk.tokens) for chunk in chunks)
    q, turned = (2 * random(tokens, heads, size, dtype=dtype) for size in (head_dim, ROTATED))

    def compute(ops):
        group = heads // kv_heads if kv_heads else latent_group(heads)
        batch = Batch(Step(chunks), ops.tiles(group, head_dim, dtype))
        rows = batch.shape.rows(torch.from_numpy(batch.pack(batch.shape, 0)).to(DEVICE), pages)
        rows = dataclasses.replace(rows, arrivals=pages.new_zeros((batch.shape.keys, heads)))
        if kv_heads:
            return ops.attend(q, cache, rows, window), rows
        return ops.attend_latent(q, turned, cache[0], rows, head_dim**-0.5), rows

    tolerance = TOLERANCES[dtype]
    (found, rows), (expected, _) = compute(Ops(triton=True)), compute(Ops(triton=False))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return rows
