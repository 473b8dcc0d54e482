"""`lorafleet bench` on tiny models. No test here depends on how long anything takes."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from rich.console import Console

from lorafleet.cluster.bench import driver
from lorafleet.cluster.bench.figures import Figures, Target, read_targets
from lorafleet.cluster.bench.full_batch_runner import FullBatchRunner
from lorafleet.cluster.bench.rig import QUICK
from lorafleet.cluster.bench.server import Timing
from lorafleet.cluster.bench.workloads import WORKLOADS, draw_calls
from lorafleet.cluster.cli import main
from lorafleet.kernels import twins
from lorafleet.replicas.execution import memory
from lorafleet.replicas.lora.slot_pool import SlotPool
from support.models import EXPERT_MODELS, MORE_MODELS, save_model
from support.vision import MORE_VISION_MODELS, VISION_MODELS

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("small"), num_hidden_layers=2)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)


def bench(folder, tmp_path, *arguments):
    path = tmp_path / "figures.json"
    code = main(["bench", str(folder), "--quick", "--json", str(path), *map(str, arguments)])
    figures = json.loads(path.read_text())["figures"]
    return code, {name: figure["value"] for name, figure in figures.items()}


@pytest.mark.long
def test_engine_level_gives_figures_and_a_chart(small, tmp_path):
    code, values = bench(small, tmp_path, "--levels", "engine", "--chart", tmp_path / "chart.svg")
    assert code == 0
    assert values["engine, error over an adapter's effect"] < 0.01
    drawn = "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert f"{values['engine, batch 8, adapters 4, tokens/s']:,.0f}" in drawn


def test_floor_level_takes_a_recurrent_mixture(tmp_path):
    folder = save_model("qwen3_5-moe-text", tmp_path / "model")
    code, values = bench(folder, tmp_path, "--levels", "floor", "--load-format", "auto")
    assert code == 0
    assert values["floor, error over an adapter's effect"] < 0.01
    assert 2 <= values["floor, experts chosen in a layer"] <= 8
    assert values["floor, base over its floor"] > 0


def test_shard_level_counts_only_its_own_part(small, tmp_path):
    values = {}
    for shards in (1, 2):
        code, values = bench(small, tmp_path, "--levels", "shard", "--shards", shards)
        assert code == 0 and values[f"shard of {shards}, adapters over their floor"] > 0
    for kind, most in (("weights and cache", 0.55), ("adapters", 0.8)):
        whole, half = (values[f"shard of {n}, MB of {kind} in a step"] for n in (1, 2))
        assert whole / 2 <= half < most * whole


def test_a_full_step_is_timed_without_the_slow_launch_of_a_smaller_one(
    small, tmp_path, ahead, monkeypatch
):
    """On this clock, launching a full batch's graph takes 1 ms, and any other step 100."""
    clock, run = SimpleNamespace(now=0.0), FullBatchRunner.run

    def timed(runner, step, *more):
        full = [len(chunk.tokens) for chunk in step.chunks] == [1] * QUICK.batches[2]
        clock.now += 0.001 if full else 0.1
        return run(runner, step, *more)

    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(driver, "time", clock)
    monkeypatch.setattr(FullBatchRunner, "run", timed)
    staggered = replace(QUICK, prompt=200, long=32)  # so that the requests end in different steps
    monkeypatch.setattr("lorafleet.cluster.bench.rig.QUICK", staggered)
    _, values = bench(small, tmp_path, "--levels", "shard", "--shards", 2)
    assert [values[f"shard of 2, {own}, step ms"] for own in ("base", "adapters")] == [1, 1]


def test_nothing_is_timed_when_a_slot_holds_the_wrong_adapter(model, tmp_path, monkeypatch, capsys):
    fill, first = SlotPool.fill, {}
    monkeypatch.setattr(
        SlotPool, "fill", lambda pool, slot, share: fill(pool, slot, first.setdefault(0, share))
    )
    code, values = bench(model("mixtral"), tmp_path, "--levels", "experts")
    assert (code, [*values]) == (1, ["bandwidth, TB/s"])
    assert "wrong output at the level experts" in capsys.readouterr().err


def test_nothing_is_timed_when_adapters_change_nothing(small, tmp_path, monkeypatch):
    def expand(partials, delta, *rest):
        delta.zero_()

    monkeypatch.setattr(twins, "expand", expand)
    code, values = bench(small, tmp_path, "--levels", "kernels")
    assert (code, [*values]) == (1, ["bandwidth, TB/s"])


def test_a_missed_target_is_named_and_a_later_run_adds_to_the_file(tmp_path):
    targets = {"slow": Target(at_most=1), "few": Target(at_least=2), "odd": Target(at_least=0)}
    runs = [{"slow": 1.5, "few": 2}, {"odd": math.nan, "free": 9}]
    for run in runs:
        figures = Figures({"device": "CPU"}, targets, tmp_path / "f.json", Console(quiet=True))
        for name, value in run.items():
            figures.add(name, value)
    assert figures.missed == ["slow", "odd"]


def test_figures_of_another_card_are_not_mixed_in(small, tmp_path, capsys):
    path = tmp_path / "figures.json"
    Figures({"device": "H100"}, {}, path, Console(quiet=True)).add("kept", 1)
    assert bench(small, tmp_path) == (2, {"kept": 1})
    assert "holds figures of" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.glob("*/targets.yaml")), ids=lambda p: p.parent.name
)
def test_targets_hold_only_on_their_card(path):
    assert read_targets(path.parent, "NVIDIA H100 80GB HBM3") or read_targets(path.parent, "H200")
    assert not read_targets(path.parent, "CPU")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "level", "figure"),
    [
        ("llama", "kernels", "kernels, tokens 4, adapters 4, rank 64, base ms"),
        ("llama", "http", "http, stages 2, top-p, tokens/s"),
        ("llama", "loading", "engine, Zipf, store, a load, ms"),
        ("llama", "push", "push, until the first token, s"),
        ("llama", "pool", "pool, uniform, % of five"),
        ("llama", "drafts", "drafts, verifying over plain"),
        ("llama", "tasks", "tasks, classify, % of prefill"),
        ("llama", "modules", "modules, eager, o_proj, flag, ms a token"),
        ("llama", "flag", "eager, flag, a token, ms"),
        ("llama", "peft", "peft, adapters 16, PEFT, tokens/s"),
        ("qwen3_5-text", "kernels", "kernels, tokens 4, adapters 4, rank 64, base ms"),
        ("qwen3_5-text", "peft", "peft, adapters 16, PEFT, tokens/s"),
        ("deepseek-v2-lite", "experts", "experts, batch 4, chosen in a layer"),
    ],
)
def test_level(model, tmp_path, name, level, figure):
    code, values = bench(model(name), tmp_path, "--levels", level, "--load-format", "auto")
    assert code == 0
    assert values[figure] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [*EXPERT_MODELS, *MORE_MODELS, *VISION_MODELS, *MORE_VISION_MODELS]
)
def test_every_family_is_checked_and_timed(model, tmp_path, name):
    code, values = bench(model(name), tmp_path, "--levels", "floor", "--load-format", "auto")
    assert code == 0
    assert values["floor, error over an adapter's effect"] < 0.01


def test_workloads_are_the_calls_that_vllm_was_timed_on():
    drawn = draw_calls(151_936, 32)
    chat = drawn["chat"]
    assert [sum(len(call.prompt) for call in chat), sum(call.output for call in chat)] == [
        212_044,
        53_111,
    ]
    assert len({call.adapter for call in chat}) == 51
    assert {call.adapter for call in drawn["256 on 32"]} == set(range(1, 33))
    targets = read_targets(CONFIGS / "qwen3-8b", "H100")
    for name in drawn:
        target = targets[f"race, {name}, s"]
        assert target.vllm / target.at_most >= (0.97 if name.endswith("base") else 1.15), name


def test_a_named_workload_that_the_model_is_too_short_for_is_refused(small, tmp_path, capsys):
    assert bench(small, tmp_path, "--levels", "race", "--workloads", "30k") == (2, {})
    assert "'30k' needs 1876 positions" in capsys.readouterr().err


@pytest.mark.long
def test_race_level_times_what_fits_and_names_the_rest(small, tmp_path, capsys):
    code, values = bench(small, tmp_path, "--levels", "race")
    assert code == 0 and values["race, error over an adapter's effect"] < 0.01
    left_out = re.findall(r"The workload '(.*)' needs", capsys.readouterr().err)
    assert "30k" in left_out and "chat" not in left_out
    assert [name for name in WORKLOADS if not values.get(f"race, {name}, s")] == left_out


def test_an_answer_that_arrives_in_one_piece_can_be_compared():
    assert Timing(3, 2) / Timing(2, 0) == Timing(1.5, math.inf)


@pytest.mark.long
def test_pool_level_times_loads_from_host_memory_on_any_machine(small, tmp_path, monkeypatch):
    cached = []

    def count(rig, driver, stored):
        cached.append(len(driver.engine.stage.loader.cache.keys()) / len(stored))

    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 20))
    monkeypatch.setattr(memory, "_budget", lambda options, device: 1 << 30)
    monkeypatch.setattr("lorafleet.cluster.bench.pool._traffic", count)
    assert bench(small, tmp_path, "--levels", "pool")[0] == 0 and cached == [1]
