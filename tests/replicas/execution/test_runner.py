"""Whatever the scheduler puts into a step, what was recorded and compiled at start serves it."""

import functools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.kernels.ops import Ops
from lorafleet.replicas.execution.batch import Batch
from lorafleet.replicas.execution.stage import Stage
from lorafleet.replicas.lora.slot_pool import Mode
from lorafleet.replicas.messages import Chunk, Step
from lorafleet.replicas.options import LEAST_DRAFT_ROWS, EngineOptions
from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline
from support.site_kinds import save_on, site_kinds


@pytest.fixture(scope="module")
def runner_for(model):
    @functools.cache
    def build(sequences, tokens, slots, drafts=0):
        sizes = sequences, tokens, slots
        options = EngineOptions(64, *sizes, kv_cache_tokens=64, speculative_tokens=drafts)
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
    assert_fits(runner_for(*limits), chunks)


@settings(max_examples=200, deadline=None)
@given(st.sampled_from([(256, 2048, 32), (4, 2048, 1), (20, 40, 4)]), st.data())
def test_so_does_every_step_with_drafts(runner_for, limits, data):
    (sequences, budget, slots), draw = limits, data.draw(st.randoms(use_true_random=True))
    budget, chunks = min(budget, max(sequences, LEAST_DRAFT_ROWS)), []
    prompts = draw.choice([0, 0, 1])
    for lane in range(draw.randint(1, sequences)):
        if count := min(budget, draw.randint(1, 17)):
            drafts = 0 if lane < prompts else count - 1
            chunks.append(Chunk(lane, draw.randint(0, slots), 0, [0] * count, drafts=drafts))
            budget -= count
    assert_fits(runner_for(*limits, 16), chunks)


def assert_fits(runner, chunks):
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


def watch(ops, name):
    """The arguments of each call of a kernel."""
    calls, kernel = [], getattr(ops, name)
    setattr(ops, name, lambda *arguments: calls.append(arguments) or kernel(*arguments))
    return calls


def stand_in_for_graphs(runner):
    """Like a graph, each knows its shape and mode, and nothing of the step's adapters."""
    runner._graphs = {
        variant: SimpleNamespace(replay=functools.partial(runner._forward, *variant))
        for variant in runner._variants()
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v2-lite"])
def test_the_graph_chosen_for_a_lone_adapter_applies_it(model, tmp_path, name, device):
    base, tokens = model(name), prompt(21)
    with Pipeline(deploy(base), device, max_num_seqs=2) as pipeline:
        if device == "cpu":
            stand_in_for_graphs(pipeline.engine.stage.runner)
        for i, sites in enumerate(site_kinds(base).values()):
            folder = save_on(base, sites, tmp_path / str(i))
            answer, peft = (
                pipeline.ask(tokens, pipeline.add(folder)),
                oracle.load_oracle(base, folder),
            )
            oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)
        assert pipeline.engine.stage.runner.replays


@pytest.mark.parametrize(
    ("targets", "reached"),
    [(["q_proj", "v_proj", "lm_head"], "qo"), (["o_proj"], "qo"), (["down_proj"], "qogd")],
)
def test_graphs_skip_the_feed_forward_for_attention_adapters(model, adapter, targets, reached):
    base, ops = model("qwen3"), Ops(triton=False)
    calls = watch(ops, "shrink")
    with Pipeline(deploy(base), ops=ops) as pipeline:
        stage = pipeline.engine.stage
        stand_in_for_graphs(stage.runner)
        pipeline.ask(prompt(5), pipeline.add(adapter(base, target_modules=targets)))
    assert {stage.pool.sites[call[-1]].name[0] for call in calls} == set(reached)


@pytest.mark.parametrize(
    ("targets", "modes"),
    [
        (["o_proj"], [Mode.BASE, Mode.ATTENTION, Mode.EXTENDED]),
        (["down_proj"], [Mode.BASE, Mode.LORA, Mode.EXTENDED]),
        (["o_proj", "down_proj"], list(Mode)),
        (["lm_head"], [Mode.BASE]),
    ],
)
def test_graphs_are_recorded_for_what_the_flag_serves(model, adapter, targets, modes):
    base, tokens = model("qwen3"), prompt(5)
    with Pipeline(deploy(base, targets=tuple(targets))) as pipeline:
        runner = pipeline.engine.stage.runner
        stand_in_for_graphs(runner)
        assert sorted({mode for _, mode in runner._graphs}) == modes
        for dora in (False, True):
            folder = adapter(base, target_modules=targets, use_dora=dora)
            answer = pipeline.ask(tokens, pipeline.add(folder))
            peft = oracle.load_oracle(base, folder)
            oracle.assert_equals_oracle(peft, tokens, answer.tokens, answer.logprobs)


def test_warming_up_covers_routed_and_shared_experts_each_with_and_without_a_delta(model):
    ops, options = Ops(triton=False), EngineOptions(64, 2, 16, 1, kv_cache_tokens=64)
    calls = watch(ops, "combine")
    stage = Stage(deploy(model("deepseek-v2-lite")), 0, options, None, torch.device("cpu"), ops)
    stage.prepare(stage.most_pages)
    stage.runner.warm_up()
    assert len({(routed is None, shared is None) for _, routed, _, _, shared in calls}) == 4


def test_without_graphs_a_narrow_adapter_launches_what_it_would_under_the_flag(model, adapter):
    base, launches = model("qwen3"), []
    for flag in ({}, {"targets": ("o_proj",)}):
        ops = Ops(triton=False)
        calls = {name: watch(ops, name) for name in vars(ops)}
        with Pipeline(deploy(base, **flag), ops=ops) as pipeline:
            pipeline.ask(prompt(5), pipeline.add(adapter(base, target_modules=["o_proj"])))
        launches.append({name: len(own) for name, own in calls.items()})
    assert launches[0] == launches[1]
    assert launches[0]["shrink"] == launches[0]["attend"] > 0


def test_padding_keeps_nothing_of_an_earlier_steps_image(model):
    options = EngineOptions(64, 2, 16, 1, kv_cache_tokens=64)
    stage = Stage(deploy(model("qwen3_5")), 0, options, None, torch.device("cpu"))
    stage.prepare(stage.most_pages)
    image = [(at, at, at, 9 - at) for at in range(9)]
    stage.runner.run(Step([Chunk(0, 0, 0, [0] * 9, pages=[1], coordinates=image)]), None, None)
    stage.runner.run(Step([Chunk(1, 0, 0, [0] * 2, pages=[2])]), None, None)
    assert not stage.runner._images.coordinates[:, 3].any()
