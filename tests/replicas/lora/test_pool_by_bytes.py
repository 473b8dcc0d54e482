"""A stage's pool by bytes: adapters of any size side by side, moved without a wrong answer."""

import itertools
import random
import threading

import pytest

from lorafleet.registry.limits import GIB
from lorafleet.replicas.lora import slot_pool
from lorafleet.replicas.lora.extents import Extents
from support import oracle
from support.models import deploy, prompt
from support.oracle import PROJECTIONS
from support.pipeline import Pipeline

FORMS = [
    {"r": 1},
    {"r": 3, "target_modules": ["lm_head", "embed_tokens"]},
    {"r": 8, "target_modules": PROJECTIONS},
    {"r": 5, "target_modules": PROJECTIONS, "use_dora": True},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["embed_tokens", "norm"], "layers_to_transform": [3]},
    {"r": 20, "target_modules": PROJECTIONS},
    {"r": 12, "layers_to_transform": [0]},
]


def test_extents_never_overlap_and_anything_fits_that_has_the_bytes():
    draw, extents, moves = random.Random(0), Extents(1000), 0
    for slot in range(3000):
        size = draw.choice([0, 1, 7, 20, 90, 400])
        while sum(map(len, extents.of.values())) + size > 1000:
            extents.free(draw.choice([*extents.of]))
        before = dict(extents.of)
        moved = dict(extents.place(slot, size))
        assert {own: run for own, run in before.items() if extents.of[own] != run} == moved
        assert all(extents.of[own].start < old.start for own, old in moved.items())
        runs = sorted((run.start, run.stop) for run in extents.of.values() if run)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise([*runs, (1000,)]))
        assert len(extents.of[slot]) == size
        moves += bool(moved)
    assert moves > 50


def test_the_fewest_bytes_are_moved():
    extents = Extents(100)
    extents.of = {1: range(10, 60), 2: range(70, 75), 3: range(85, 100)}
    assert extents.place(4, 20) == [(2, range(70, 75))] and extents.of[4] == range(65, 85)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    base = model("llama")
    folders = [
        oracle.save_adapter(base, tmp_path_factory.mktemp("a"), seed=seed, **form)
        for seed, form in enumerate(FORMS)
    ]
    return base, folders, [oracle.load_oracle(base, folder) for folder in folders]


@pytest.mark.parametrize(
    ("stages", "shards", "device"),
    [
        (1, 1, "cpu"),
        (2, 1, "cpu"),
        pytest.param(1, 2, "cpu", marks=pytest.mark.long),
        pytest.param(1, 1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_answers_stay_right_while_adapters_are_evicted_and_moved(
    adapters, monkeypatch, stages, shards, device
):
    (base, folders, oracles), draw, moved = adapters, random.Random(1), []
    move = slot_pool.SlotPool._move
    monkeypatch.setattr(slot_pool, "_MOVED_AT_ONCE", 20_000)
    monkeypatch.setattr(slot_pool.SlotPool, "_move", lambda *own: moved.append(move(*own)))
    sizes = {"lora_pool_gb": (470_000 if stages * shards == 1 else 260_000 * shards) / GIB}
    sizes |= {"max_loras": None, "tensor_parallel_size": shards}
    with Pipeline(deploy(base, stages=stages), device, **sizes) as pipeline:
        refs, asked = [pipeline.add(folder) for folder in folders], []
        for seed in range(60):
            i, tokens = draw.randrange(len(refs)), prompt(12, seed)
            request = pipeline.submit(tokens, refs[i], max_tokens=draw.randint(1, 12))
            asked.append((i, tokens, request))
            while len(asked) > (3 if seed < 59 else 0):
                i, tokens, request = asked.pop(0)
                answer = pipeline.answer(request)
                assert answer.failure is None
                oracle.assert_equals_oracle(oracles[i], tokens, answer.tokens, answer.logprobs)
        assert pipeline.engine.scheduler.counters().evictions > 10 and len(moved) > 3


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "qwen3_5-text", "deepseek-v3"])
@pytest.mark.parametrize("shards", [1, 2])
def test_an_adapter_takes_its_own_size(model, adapter, name, shards):
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    on = (
        experts
        if name == "qwen3-moe"
        else {"target_modules": r".*\.(in_proj_qkv|[qo]_(._)?proj|kv_b_proj)"}
    )
    with Pipeline(deploy(model(name)), max_loras=None, tensor_parallel_size=shards) as pipeline:
        ref = pipeline.add(adapter(model(name), r=32, **on))
        assert pipeline.ask(prompt(5), ref).failure is None
        held = pipeline.engine.stage.pool.contents[1].nbytes
        assert held <= pipeline.engine.scheduler.counters().pool_filled <= held + 64 * 1024
        assert shards > 1 or held == ref.sizes[0]


def test_a_move_waits_for_a_load_that_is_writing(adapters):
    base = adapters[0]
    with Pipeline(deploy(base), max_loras=None, lora_pool_gb=3072 / GIB) as pipeline:
        pool, order = pipeline.engine.stage.pool, []
        for slot in (1, 2, 3):
            pool.reserve(slot, 1024)
        with pool.writing(2):
            mover = threading.Thread(target=lambda: order.append(pool.reserve(4, 2048, (1, 3))))
            mover.start()
            mover.join(0.3)
            assert not order
        mover.join(10)
        assert order and pool._extents.of == {2: range(1024), 4: range(1024, 3072)}
