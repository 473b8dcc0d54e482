"""Whatever the scheduler puts into a step, a CUDA graph that was recorded at start has room."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.kernels.ops import Ops
from lorafleet.replicas.batch import Batch
from lorafleet.replicas.messages import Chunk, Step
from lorafleet.replicas.options import EngineOptions
from lorafleet.replicas.stage import Stage
from support.models import deploy


@pytest.fixture(scope="module")
def runner_for(model):
    @functools.cache
    def build(sequences, tokens, slots):
        options = EngineOptions(64, sequences, tokens, slots, kv_cache_tokens=64)
        deployment = deploy(model("qwen3"), max_rank=1, saved_module_slots=0)
        return Stage(deployment, 0, options, None, torch.device("cpu"), Ops(triton=True)).runner

    return build


@settings(max_examples=500, deadline=None)
@given(st.sampled_from([(256, 2048, 32), (600, 700, 1), (20, 390, 4), (40, 24, 2)]), st.data())
def test_every_step_fits_a_recorded_shape(runner_for, limits, data):
    (sequences, budget, slots), draw = limits, data.draw(st.randoms(use_true_random=True))
    used = draw.sample(range(slots + 1), min(slots + 1, draw.choice([1, 2, 3, slots + 1])))
    longest, chunks = draw.choice([1, 1, 3, 40, budget]), []
    for lane in range(draw.choice([sequences, draw.randint(1, sequences)])):
        if count := min(budget, draw.randint(1, longest)):
            chunks.append(Chunk(lane, draw.choice(used), 0, [0] * count))
            budget -= count
    runner = runner_for(*limits)
    needed = Batch(Step(sorted(chunks, key=lambda chunk: chunk.slot)), runner._tiles).shape
    shape = runner._bucket(needed)
    assert shape in dict(runner._variants())
    assert (
        shape.lora_height
        == needed.lora_height
        == runner._tiles.lora(shape.tokens, needed.lora_height == 32)
    )
    for work in ("tokens", "lora", "decode", "prefill"):
        assert getattr(shape, work) >= getattr(needed, work)
