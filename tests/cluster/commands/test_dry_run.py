"""`lorafleet serve --dry-run` sizes a deployment as its stages would, from config.json alone."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from lorafleet.cluster.cli import main
from lorafleet.kernels.layout import PAGE
from lorafleet.registry.limits import GIB
from lorafleet.replicas.execution.memory import count_pages
from lorafleet.replicas.options import EngineOptions
from support.models import deploy

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture
def dry_run(capsys, tmp_path):
    def run(model, *flags):
        """Returns the exit status, each row's figures from the budget on, and all that was said."""
        folder = tmp_path / model
        folder.mkdir(exist_ok=True)
        shutil.copy(CONFIGS / model / "config.json", folder)
        state = tmp_path / "state"
        status = main(["serve", str(folder), "--state-dir", str(state), *map(str, flags)])
        said = "".join(capsys.readouterr())
        assert not state.exists()
        rows = re.findall(r"^S.* \d+-\d+ +(.*)$", said, re.M)
        return status, [[float(figure) for figure in row.split()] for row in rows], said

    return run


def test_the_cache_is_what_the_tightest_stage_would_find(dry_run, monkeypatch):
    status, rows, said = dry_run("qwen3-32b", "--dry-run", "--card-memory-gb", 48, "-pp", 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (48 * GIB, 48 * GIB))
    deployment, card = deploy(CONFIGS / "qwen3-32b", "bfloat16", stages=3), torch.device("cuda")
    options = EngineOptions(max_loras=None)
    pages = min(count_pages(deployment, stage, options, card) for stage in range(3))
    assert status == 0 and f"at most {(pages - 1) * PAGE:,} tokens" in said
    assert sum(row[1] for row in rows) == pytest.approx(32.76e9 * 2 / GIB, abs=0.05)
    assert min(budget - sum(parts) for budget, *parts in rows) == pytest.approx(0, abs=0.03)


def test_the_70b_example_fits_four_cards_and_not_two(dry_run):
    flags = ["--config", CONFIGS / "four-gpus.yaml", "--dry-run", "--card-memory-gb", 79]
    status, rows, said = dry_run("llama-3.3-70b", *flags)
    assert status == 0 and "up to 32,768 each" in said
    assert [row[1] for row in rows] == pytest.approx([70.55e9 * 2 / 4 / GIB] * 4, abs=0.05)
    status, rows, said = dry_run("llama-3.3-70b", *flags, "-tp", 2)
    assert (status, len(rows)) == (2, 2) and "does not fit in its 71.1 GiB" in said


def test_it_says_when_the_pool_is_smaller_than_an_adapter_may_be(dry_run):
    flags = "qwen3-8b", "--dry-run", "--card-memory-gb"
    assert "0.90 GiB for adapters, and these flags allow one of 2.70" in dry_run(*flags, 22)[2]
    assert "for adapters" not in dry_run(*flags, 22, "--saved-module-slots", 0)[2]
    assert "for adapters" not in dry_run(*flags, 24)[2]  # where the default pool grows to hold one


def test_a_quantised_checkpoint_is_sized_without_its_weights(dry_run):
    flags = "--dry-run", "--card-memory-gb", 24
    small, large = (dry_run(model, *flags)[1][0][1] for model in ("qwen3-8b-w4a16", "qwen3-8b"))
    ends = 2 * 151936 * 4096 * 2 / GIB  # the embedding and the head stay in 16 bits
    assert small - ends == pytest.approx((large - ends) / 4, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--card-memory-gb", 80], "is for --dry-run"),
        (["--dry-run"], "Give their --card-memory-gb"),
        (["--dry-run", "--card-memory-gb", 0], "above 0"),
        (["--dry-run", "--card-memory-gb", "nan"], "above 0"),
        (["--dry-run", "--card-memory-gb", 1e308], "in GiB"),
        (["--dry-run", "--card-memory-gb", 80, "--lora-pool-gb", 1e308], "--lora-pool-gb"),
        (["--dry-run", "--card-memory-gb", 80, "--device", "cpu"], "--device is cpu"),
        (["--dry-run", "--card-memory-gb", 80, "-tp", 3], "It can be 1, 2, 4"),
    ],
)
def test_what_cannot_be_sized_is_refused_by_name(dry_run, monkeypatch, flags, named):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    status, _, said = dry_run("qwen3-8b", *flags)
    assert status == 2 and named in said
