"""Flags, variables and the --config file."""

import os
import pickle

import pytest

from lorafleet.cluster.cli import main
from lorafleet.cluster.config.blueprint import engine_options
from lorafleet.cluster.config.settings import load_settings
from lorafleet.registry.errors import SetupError

CONFIG = """# a comment, with é
model: org/model
max-loras: 3
max_lora_rank: 16
lora-target-modules: [q_proj, "re:a{1,2}"]
lora-modules:
  - one=org/first
  - {name: two, path: org/second}
api-key: 0123
enforce-eager: yes
tokenizer:
"""


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LORAFLEET_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_reads_the_same_from_any_editor(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    assert load_settings({}, str(tmp_path / "c.yaml")).model_dump(exclude_defaults=True) == {
        "model": "org/model",
        "max_loras": 3,
        "max_lora_rank": 16,
        "lora_target_modules": ["q_proj", "re:a{1,2}"],
        "lora_modules": {"one": "org/first", "two": "org/second"},
        "api_key": "0123",
        "enforce_eager": True,
    }


def test_flag_beats_variable_beats_file(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text(CONFIG)
    monkeypatch.setenv("LORAFLEET_MAX_LORAS", "5")
    monkeypatch.setenv("LORAFLEET_MAX_LORA_RANK", "32")
    monkeypatch.setenv("LORAFLEET_LORA_MODULES", 'a=x {"name": "b", "path": "y"}')
    settings = load_settings({"max_loras": "7"}, str(tmp_path / "c.yaml"))
    assert (settings.max_loras, settings.max_lora_rank, settings.model) == (7, 32, "org/model")
    assert settings.lora_modules == {"a": "x", "b": "y"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"max-lora: 3", "unknown key 'max-lora'. Did you mean max-loras"),
        (b"max-loras: 3\nmax_loras: 4", "twice"),
        (b"port: 1\nport: 2", "twice, again on line 2"),
        (b"max-loras: many", "max-loras in .*integer"),
        (b"api-key:", "empty api-key"),
        (b"- a", "key: value"),
        (b"port: 1\n\tmax-loras: 2", "line 2"),
        ("# é\n".encode("latin-1"), "not UTF-8"),
    ],
)
def test_wrong_file_is_named_with_its_cause(tmp_path, content, words):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(SetupError, match=words):
        load_settings({"model": "m"}, str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--api-key, or else --allow-anonymous"),
        (["--tensor-parallel-size", "0"], "--tensor-parallel-size: "),
        (["--stage-transport", "mpi"], "--stage-transport: "),
        (["--stage-transport", "nccl", "--device", "cpu"], "nccl needs GPUs"),
        (["--max-loras", "0"], "--max-loras"),
        (["--api-key", ""], "--api-key"),
        (["--lora-modules", "a b=c"], "no adapter name"),
        (["--lora-modules", "a"], "NAME=SOURCE"),
        (["--no-enable-lora"], "--enable-lora"),
        (["--max-loras-per-batch", "0"], "--max-loras-per-batch"),
        (["--max-loras-per-batch", "2", "--max-loras", "3"], "another name for --max-loras"),
        (["--pipelines", "2", "--max-pipelines", "1"], "less than --pipelines"),
        (["--api-key", "k", "--admin-key", "k"], "must differ"),
    ],
)
def test_wrong_call_exits_with_2_and_says_why(capsys, flags, words):
    assert main(["serve", "model", *flags]) == 2
    assert words in capsys.readouterr().err


def test_sglang_names_are_flags_variables_and_keys_with_the_same_precedence(tmp_path, monkeypatch):
    entry = '{"lora_name": "a", "lora_path": "x", "pinned": false}'
    (tmp_path / "c.yaml").write_text(f"model: m\nmax-loras: 3\nlora-paths: [{entry}, org/b]")
    monkeypatch.setenv("LORAFLEET_MAX_LORAS_PER_BATCH", "5")
    settings = load_settings({}, str(tmp_path / "c.yaml"))
    assert (settings.max_loras, settings.lora_modules) == (5, {"a": "x", "org/b": "org/b"})
    assert load_settings({"max_loras": "7"}, str(tmp_path / "c.yaml")).max_loras == 7


def test_a_count_of_lanes_that_is_given_is_exact_even_if_it_is_the_default(monkeypatch):
    def may_lower(**flags):
        settings = pickle.loads(pickle.dumps(load_settings({"model": "m"} | flags)))
        return engine_options(settings, 1.0).may_lower_lanes

    assert may_lower()
    assert not (may_lower(max_num_seqs="256") or may_lower(max_running_requests="256"))
    monkeypatch.setenv("LORAFLEET_MAX_NUM_SEQS", "256")
    assert not may_lower()


@pytest.mark.parametrize(
    ("flags", "noted"),
    [
        ({"stage_transport": "gloo"}, ["--stage-transport"]),
        ({"stage_transport": "gloo", "tp": 2}, []),
        ({"saved_module_slots": 2, "lora_pool_gb": 1}, ["--saved-module-slots"]),
        ({"saved_module_slots": 0, "lora_pool_gb": 1}, []),
        ({"saved_module_slots": 2, "max_loras": 4}, []),
    ],
)
def test_a_flag_that_others_leave_without_effect_is_noted(flags, noted):
    assert [note.split()[0] for note in load_settings({"model": "m"} | flags).notes] == noted
