"""The base model's files: its tokenizer in each published form, and its download."""

import dataclasses
import json
import pickle
import shutil

import pytest
import sentencepiece
from huggingface_hub import constants, hf_hub_download
from transformers import AutoTokenizer

from lorafleet.registry.errors import Outage, SetupError
from lorafleet.registry.models.tokenizer import base_tokenizer
from lorafleet.registry.models.weights import WEIGHT_FILES, ModelFiles
from support.hub import local_hub
from support.models import deploy, tokenizer
from support.sentencepieces import model_bytes, write_slow

TEXT = "the user asks about  é and 東"
COMMIT = "a" * 40


@pytest.fixture
def bare(base, tmp_path):
    """A model's folder that has no tokenizer yet."""
    shutil.copy(base / "config.json", tmp_path)
    return tmp_path


def test_lone_sentencepiece_model_gives_sentencepieces_tokens(bare):
    own = base_tokenizer(deploy(write_slow(bare))).tokenizer
    expected = sentencepiece.SentencePieceProcessor(model_proto=model_bytes()).encode(TEXT)
    assert own.encode(TEXT).ids == [1, *expected]
    assert own.decode(expected) == TEXT


@pytest.mark.parametrize("content", [b"IQ== 0\nIg== 1\n", b"version https://git-lfs", b""])
def test_other_tokenizer_model_asks_for_tokenizer_json(bare, content):
    (write_slow(bare) / "tokenizer.model").write_bytes(content)
    with pytest.raises(SetupError, match=r"Add the model's tokenizer\.json"):
        base_tokenizer(deploy(bare))


def test_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(bare):
    """DeepSeek-R1-Distill-Llama's is such, and transformers before 5.22 rebuilt it as Llama 2's."""
    tokenizer().save_pretrained(bare)
    (bare / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    assert base_tokenizer(deploy(bare)).tokenizer.encode(TEXT).ids == tokenizer().encode(TEXT)


def test_mistral_commons_tokenizer_is_never_chosen(model, tmp_path, monkeypatch):
    from transformers.integrations.mistral import tokenizer as integration
    from transformers.models.auto import tokenization_auto

    folder = shutil.copytree(model("mistral"), tmp_path / "mistral")
    (folder / "tekken.json").write_text("{}")
    for module in (integration, tokenization_auto):
        monkeypatch.setattr(module, "is_mistral_common_available", lambda: True, raising=False)
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    with pytest.raises((ImportError, NameError, KeyError)):  # left to itself, it turns to that
        AutoTokenizer.from_pretrained(folder)
    assert base_tokenizer(deploy(folder)).tokenizer.encode(TEXT).ids == tokenizer().encode(TEXT)


@pytest.fixture
def hub(base, monkeypatch):
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    with local_hub(monkeypatch, {"main": files}) as running:
        yield running


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives this process the hub cache of the machine with that name."""
    return lambda name: monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / name))


@pytest.mark.parametrize("cached", ["config.json", "tokenizer_config.json"])
def test_one_cached_file_does_not_pass_for_all(base, hub, machine, cached):
    machine("head")
    found = ModelFiles.find("org/repo")
    small = {path.name for path in base.iterdir()} - {"model.safetensors"}
    for name, files in {"worker": found, "other": ModelFiles("org/repo", COMMIT)}.items():
        machine(name)
        hf_hub_download("org/repo", cached, revision=COMMIT)
        assert {path.name for path in files.folder().iterdir()} == small


def test_whole_cache_needs_no_hub(hub, machine):
    machine("head")
    files = ModelFiles.find("org/repo")
    folder = files.folder(WEIGHT_FILES)
    hub.requests.clear()
    assert (files.folder(), files.folder(WEIGHT_FILES), hub.requests) == (folder, folder, [])


def test_shards_are_fetched_by_the_names_in_the_index(base, machine, monkeypatch):
    """Some repositories name them for their layers. Weights in other layouts are not fetched."""
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    files["layers-0.safetensors"] = files["consolidated.safetensors"] = files["model.safetensors"]
    del files["model.safetensors"]
    index = {"weight_map": {"model.norm.weight": "layers-0.safetensors"}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    machine("head")
    with local_hub(monkeypatch, {"main": files}):
        found = ModelFiles.find("org/repo")
        deployment = dataclasses.replace(deploy(found.folder()), files=found)
        assert deployment.base_identity == deploy(base).base_identity
        assert not (found.folder() / "consolidated.safetensors").exists()


def test_interrupted_download_is_named_while_the_hub_is_away(hub, machine, monkeypatch):
    machine("head")
    files = ModelFiles.find("org/repo")
    (files.folder() / "chat_template.jinja").unlink()
    assert json.loads((files.folder() / "config.json").read_text())  # it is mended from the hub
    (template := files.folder() / "chat_template.jinja").resolve().unlink()
    template.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for attempt in (files.folder, lambda: ModelFiles.find("org/repo")):
        with pytest.raises(SetupError, match="did not deliver"):
            attempt()


def test_a_machine_with_its_own_cache_downloads_the_weights_that_another_hashed(
    hub, machine, tmp_path
):
    machine("head")
    files = ModelFiles.find("org/repo")
    deployment = dataclasses.replace(deploy(files.folder()), files=files)
    _ = deployment.fingerprint
    expected, sent = deployment.base.read("model.norm.weight"), pickle.dumps(deployment)
    shutil.rmtree(tmp_path / "head")
    machine("worker")
    assert pickle.loads(sent).base.read("model.norm.weight").equal(expected)


@pytest.mark.parametrize(("status", "passes"), [(503, True), (401, False), (404, False)])
def test_a_hub_that_is_away_is_told_from_a_wrong_name_or_token(hub, machine, status, passes):
    machine("head")
    hub.failing = status
    with pytest.raises(SetupError, match="did not deliver") as raised:
        ModelFiles.find("org/repo")
    assert isinstance(raised.value, Outage) == passes


def test_a_missing_folder_and_offline_mode_are_no_outage(hub, machine, monkeypatch):
    machine("head")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("/no/such/folder", "org/repo"):
        with pytest.raises(SetupError) as raised:
            ModelFiles.find(name)
        assert not isinstance(raised.value, Outage)
