"""Command lines written for vLLM and SGLang, and the base's several names."""

import os
import shlex

import pytest

from lorafleet.cluster.cli import main
from lorafleet.cluster.config.flags import add_serve_flags, as_flag, command_parser, serve_settings
from lorafleet.cluster.config.foreign_flags import ALIASES, FOREIGN_FLAGS
from lorafleet.cluster.config.settings import Settings
from lorafleet.registry.errors import SetupError

PARSER = command_parser("serve", "")
add_serve_flags(PARSER)


def read(line):
    return serve_settings(PARSER.parse_args(shlex.split(line)))


def chosen(line):
    return read(line).model_dump(exclude_defaults=True)


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LORAFLEET_")]:
        monkeypatch.delenv(name)


def test_a_vllm_line_is_honoured_and_each_flag_without_effect_gets_a_line():
    idle = "--seed 0 --trust-remote-code --swap-space 4 --task auto --disable-log-requests"
    line = "org/m --dtype half --max_model_len=8k --served-model-name a b -tp 1 -pp 2 --enable-lora"
    assert chosen(f"{line} {idle}") == {
        "model": "org/m",
        "dtype": "float16",
        "max_model_len": 8000,
        "served_model_name": ["a", "b"],
        "pipeline_parallel_size": 2,
    }
    noted = {note.partition(" has no effect here: ")[0] for note in read(f"{line} {idle}").notes}
    assert noted == {word for word in idle.split() if word.startswith("--")}
    assert read(line).notes == []


def test_an_sglang_line_is_honoured():
    assert chosen(
        "--model-path org/m --tp 1 --dp-size 2 --context-length 4K --mem-fraction-static 0.8 "
        "--disable-radix-cache --disable-cuda-graph --max-running-requests 32 --log-level info"
    ) == {
        "model": "org/m",
        "pipelines": 2,
        "max_model_len": 4096,
        "gpu_memory_utilization": 0.8,
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "max_num_seqs": 32,
    }


@pytest.mark.parametrize(
    ("flag", "given", "value"),
    [
        ("dtype", "float", "float32"),
        ("dtype", "bf16", "bfloat16"),
        ("load_format", "safetensors", "auto"),
        ("max_model_len", "8K", 8192),
        ("max_model_len", "32.3k", 32300),
        ("max_model_len", "auto", None),
        ("max_model_len", "-1", None),
        ("kv_cache_tokens", "1M", 1 << 20),
        ("max_image_pixels", "1.5m", 1_500_000),
        ("max_num_batched_tokens", "2K", 2048),
        ("max_num_seqs", "1k", 1000),
    ],
)
def test_a_value_reads_the_same_as_flag_variable_and_key(tmp_path, monkeypatch, flag, given, value):
    (tmp_path / "c.yaml").write_text(f"{flag}: {given}")
    assert getattr(read(f"m {as_flag(flag)} {given}"), flag) == value
    assert getattr(read(f"m --config {tmp_path}/c.yaml"), flag) == value
    monkeypatch.setenv(f"LORAFLEET_{flag.upper()}", given)
    assert getattr(read("m"), flag) == value


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-model-len 1.5K", "Did you mean 1.5k"),
        ("--max-model-len 8kb", "--max-model-len: .*integer"),
        ("--max-model-len 1", "--max-model-len: .*2"),
        ("--kv-cache-tokens 0k", "--kv-cache-tokens: .*16"),
        ("--generation-config vllm", "--generation-config can only be auto"),
        ("--limit-mm-per-prompt.image 2", "use --max-images"),
        ("--enable-expert-parallel", "use --tensor-parallel-size"),
        ("--allowed-origins a b --download-dir /d", "HF_HUB_CACHE.*proxy"),
        ("--tp 1 --tp-size 2", "another name"),
        ("--served-model-name a b --lora-modules b=x", "the base model's name"),
        ("--served-model-name a ''", "none of them empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_what_to_do(flags, words):
    with pytest.raises(SetupError, match=words):
        read(f"m {flags}")


def test_no_flag_of_theirs_passes_in_silence():
    assert not FOREIGN_FLAGS.keys() & {*Settings.model_fields, *ALIASES}
    for name, flag in FOREIGN_FLAGS.items():
        try:
            (said,) = read(f"m {as_flag(name)}" + " 7" * flag.takes_value).notes
        except SetupError as error:
            said = str(error)
        assert said.startswith(f"{as_flag(name)} ") and flag.why in said


def test_their_keys_in_a_file_are_judged_like_their_flags(tmp_path):
    (file := tmp_path / "c.yaml").write_text("model: m\ntrust-remote-code: true\ntp: 1")
    assert read(f"--config {file}").notes[0].startswith(f"trust-remote-code in {file} has no")
    file.write_text("model: m\nenable-sleep-mode: yes")
    with pytest.raises(SetupError, match=r"enable-sleep-mode in .* is not supported"):
        read(f"--config {file}")


@pytest.mark.parametrize(
    ("line", "in_variable", "model", "names"),
    [
        ("m --served-model-name a", None, "m", ["a"]),
        ("--served-model-name a m", None, "m", ["a"]),
        ("--served-model-name a b m --port 1", None, "m", ["a", "b"]),
        ("--served-model-name a org/b --model m", None, "m", ["a", "org/b"]),
        ("--served-model-name a m --served-model-name b", None, "m", ["b"]),
        ("--served-model-name a b", "m", "m", ["a", "b"]),
        ("--served-model-name a org/m", "org/m", "org/m", ["a", "org/m"]),
        ("--served-model-name a org/other", "m", "org/other", ["a"]),
    ],
)
def test_the_model_is_told_from_the_names(monkeypatch, line, in_variable, model, names):
    if in_variable:
        monkeypatch.setenv("LORAFLEET_MODEL", in_variable)
    assert (read(line).model, read(line).base_names) == (model, names)


@pytest.mark.parametrize(
    ("text", "value"),
    [("My Model", "My Model"), ("[eu] m", "[eu] m"), ("12", "12"), ('["a", "b"]', ["a", "b"])],
)
def test_a_variable_holds_one_name_unless_it_is_an_array(monkeypatch, text, value):
    monkeypatch.setenv("LORAFLEET_SERVED_MODEL_NAME", text)
    assert read("m").served_model_name == value


def test_an_adapter_is_found_behind_any_of_the_names():
    settings = read("m --served-model-name llama llama:8b")
    for model in ("llama:mine@2", "llama:8b:mine@2", "mine@2"):
        assert settings.without_base(model) == "mine@2"


def test_check_takes_its_adapter_after_the_names(capsys):
    assert main(["check", "--model", "m", "--served-model-name", "a", "/no/such"]) == 2
    assert "no folder or file '/no/such'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["--runner pooling --convert classify", "--task embed", "--is-embedding"]
)
def test_a_line_for_embedders_or_classifiers_starts(flags):
    notes = read(f"org/m {flags}").notes
    assert notes and all("generates and embeds" in note for note in notes)
