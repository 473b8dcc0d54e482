"""A long prompt takes larger steps while nobody else has a use for the pipeline."""

from pathlib import Path

import pytest
import torch

from lorafleet.registry.limits import GIB
from lorafleet.replicas.execution.memory import StageMemory
from lorafleet.replicas.options import EngineOptions
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline
from support.rig import Rig

CONFIGS = Path(__file__).parents[3] / "configs"


def sizes(rig, steps):
    return [sum(len(chunk.tokens) for chunk in rig.turn().chunks) for _ in range(steps)]


@pytest.fixture
def rig():
    return Rig(budget=32, large_step=128, longest=1024, pages=200)


def test_large_steps_are_never_padded(rig):
    rig.submit(None, length=300)
    assert sizes(rig, 5) == [128, 128, 32, 12, 1]


def test_they_wait_until_nobody_decodes(rig):
    rig.submit(None, length=4, tokens=3)
    rig.turn()
    rig.submit(None, length=500)
    assert sizes(rig, 3) == [32, 32, 128]


def test_they_end_when_another_tenant_comes_and_stay_away_after_it_has_left(rig):
    rig.submit(None, length=1000)
    assert sizes(rig, 1) == [128]
    neighbour = rig.submit(None, length=4, tokens=1, tenant="other")
    assert sizes(rig, 5) == [32] * 5 and neighbour in rig.ended


@pytest.mark.parametrize(
    ("shape", "card", "stages", "options", "expected"),
    [
        ("qwen3-8b", 80, 1, {}, 4096),
        ("qwen3-8b", 24, 1, {}, 0),
        ("qwen3-8b", 80, 2, {}, 0),
        ("qwen3-8b", 80, 1, {"max_num_batched_tokens": 2048}, 0),
        ("qwen3-8b", 80, 1, {"max_model_len": 4096}, 0),
        ("gemma-4-e4b", 80, 1, {}, 0),
    ],
)
def test_who_has_them(shape, card, stages, options, expected):
    deployment = deploy(CONFIGS / shape, "bfloat16", stages=stages, random_weights=True)
    memory = StageMemory(deployment, 0, EngineOptions(**options), torch.device("cuda"), card * GIB)
    assert memory.options.large_step == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_answer_equals_peft(model, adapter, device):
    base, tokens = model("llama"), prompt(230)
    folder = adapter(base)
    with Pipeline(deploy(base), device, large_step=96) as pipeline:
        answer = pipeline.answer(pipeline.submit(tokens, pipeline.add(folder), max_tokens=2))
        assert pipeline.engine.scheduler.counters().steps == 4
    expected = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(expected, tokens, answer.tokens, answer.logprobs)
