"""`lorafleet check`, as a person and a script call it."""

import json
import subprocess

import pytest

from support.cluster import COMMAND


@pytest.fixture
def check(model, adapter, tmp_path):
    """Against the model's config alone: there are no weights to read."""
    (tmp_path / "config.json").write_bytes((model("llama") / "config.json").read_bytes())
    folder = adapter(
        model("llama"),
        target_modules=["q_proj", "up_proj"],
        layers_to_transform=[1, 2, 3],
        rank_pattern={"3.mlp.up_proj": 6},
    )

    def run(*flags, source=folder):
        command = [*COMMAND, "check", str(source), "--model", str(tmp_path), *flags]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_picture_shows_layers_by_modules_with_borders_ranks_and_bytes(check):
    done = check(
        "--lora-target-modules", "q_proj,layers.3.mlp.up_proj", "--pipeline-parallel-size", "2"
    )
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0, done.stderr
    assert lines[0] == "Accepted: partial coverage"
    assert {"q_proj ·█│██ rank 4", "k_proj ··│··", "up_proj ·x│x█ rank 4-6"} <= set(lines)
    assert "Stage 0: 1 modules, 2.0 kB" in lines


def test_refusal_exits_with_1_and_json_is_the_rest_body_alone(check):
    done = check("--lora-target-modules", "o_proj", "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["code"], len(error["report"]["skipped"])) == (
        1,
        "applies_nowhere",
        6,
    )


def test_wrong_call_exits_with_2(check, tmp_path):
    done = check(source=tmp_path / "absent")
    assert (done.returncode, done.stdout) == (2, "")
    assert "absent" in done.stderr
