"""An adapter's tokenizer gives the tokens that transformers gives, or its owner is warned."""

import json
import shutil

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from lorafleet.registry.adapter.tokenizer_files import TextSettings, read_text_files
from lorafleet.registry.models.chat_template import render
from support.models import VOCAB, deploy, tokenizer
from support.plans import dialect_of, plan_of, served_tokens, warnings_of
from support.sentencepieces import as_in_transformers_4, model_bytes, write_slow

TEXTS = ["The tide", "", " the <|im_end|> user<|im_start|>  asks</s> <s>the", "the " * 3000]


def edit(path, change):
    document = json.loads(path.read_text())
    path.write_text(json.dumps(change(document) or document))


def adding(single):
    own = tokenizer()
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=single, special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)]
    )
    return own


def assert_tokenizes_as_transformers(folder, deployment):
    assert warnings_of(plan_of(folder, deployment)) == {}
    oracle = AutoTokenizer.from_pretrained(folder)
    for special in (True, False):
        expected = oracle(TEXTS, add_special_tokens=special).input_ids
        assert served_tokens(folder, deployment, TEXTS, special) == expected


@pytest.fixture(scope="module")
def llama2(base, tmp_path_factory):
    """The tiny model with Llama 2's kind of tokenizer, in the files that Llama 2 comes with."""
    folder = tmp_path_factory.mktemp("llama2")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(base / name, folder)
    AutoTokenizer.from_pretrained(write_slow(folder)).save_pretrained(folder)
    return deploy(write_slow(as_in_transformers_4(folder)), names=(str(base),))


def test_bos_is_added_on_a_base_that_adds_none(deployment, plain):
    adding("<|endoftext|> $A").save_pretrained(plain)
    assert_tokenizes_as_transformers(plain, deployment)
    assert served_tokens(plain, deployment, ["the"], True)[0][0] == 0


def test_bos_may_be_a_token_that_the_adapter_added(base, deployment, adapter):
    folder, own = adapter(base, vocab=VOCAB + 1), tokenizer()
    own.add_special_tokens({"bos_token": "<new>"})
    own.add_bos_token = True
    own.save_pretrained(folder)
    assert_tokenizes_as_transformers(folder, deployment)
    assert served_tokens(folder, deployment, ["the"], True)[0][0] == VOCAB


@pytest.mark.parametrize("slow", [True, False])
def test_bos_is_left_out_on_a_base_that_adds_it(llama2, plain, slow):
    write_slow(plain, add_bos_token=False)
    if not slow:
        AutoTokenizer.from_pretrained(plain).save_pretrained(plain)
    assert_tokenizes_as_transformers(plain, llama2)
    assert read_text_files(plain, llama2).prefix == ()


def test_eos_is_not_put_after_a_prompt_and_the_owner_is_told(deployment, plain):
    adding("<|endoftext|> $A <|im_end|>").save_pretrained(plain)
    assert (
        "'<|im_end|>' at the end" in warnings_of(plan_of(plain, deployment))["settings_not_applied"]
    )
    assert served_tokens(plain, deployment, ["the"], True) == [[0, *tokenizer().encode("the")]]


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_other_flags_on_a_token_of_the_base_are_applied(deployment, plain, flag):
    own = tokenizer()
    own.add_tokens([AddedToken(t, special=True, **{flag: True}) for t in own.get_added_vocab()])
    own.save_pretrained(plain)
    assert own(TEXTS).input_ids != tokenizer()(TEXTS).input_ids
    assert_tokenizes_as_transformers(plain, deployment)


def test_flags_on_a_token_without_a_row_refuse_nothing(base, plain, tmp_path):
    for folder, lstrip in ((shutil.copytree(base, tmp_path / "base"), False), (plain, True)):
        own = tokenizer()
        own.add_tokens([AddedToken("<pad>", lstrip=lstrip)])
        own.save_pretrained(folder)
    assert plan_of(plain, deploy(tmp_path / "base")).is_full


def _normalizer(step):
    return lambda own: setattr(own.backend_tokenizer, "normalizer", step)


def _prefix_space(own):
    own.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (_normalizer(normalizers.Lowercase()), "normalizer"),
        (_normalizer(normalizers.NFC()), "normalizer"),
        (_normalizer(normalizers.Replace("zebra", "horse")), "zebra"),
        (_prefix_space, "pre-tokenizer"),
    ],
)
def test_other_steps_are_a_warning_and_no_refusal(deployment, plain, change, word):
    change(own := tokenizer())
    own.save_pretrained(plain)
    plan = plan_of(plain, deployment)
    assert plan.verdict(strict=True) is None
    assert word in warnings_of(plan)["settings_not_applied"]


@pytest.mark.parametrize(
    ("name", "change", "word"),
    [
        ("tokenizer.json", lambda d: d["model"]["merges"].pop() and None, "merges"),
        ("tokenizer.json", lambda d: d | {"decoder": {"type": "Fuse"}}, "decoder"),
        ("tokenizer.json", lambda d: d | {"normalizer": {"type": "Unknown"}}, "cannot load"),
        ("tokenizer_config.json", lambda d: d | {"split_special_tokens": True}, "special tokens"),
        ("tokenizer_config.json", lambda d: d | {"add_bos_token": True}, "add_bos_token"),
    ],
)
def test_edited_files_are_a_warning_and_no_refusal(deployment, plain, name, change, word):
    tokenizer().save_pretrained(plain)
    edit(plain / name, change)
    plan = plan_of(plain, deployment)
    assert plan.verdict(strict=True) is None
    assert word in warnings_of(plan)["settings_not_applied"]


def test_the_same_rules_in_another_spelling_are_no_warning(deployment, plain):
    own = tokenizer()
    backend = own.backend_tokenizer
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer])
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    own.save_pretrained(plain)
    assert read_text_files(plain, deployment) == TextSettings()


def _resaved(folder, base):
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def _for_training(folder, base):
    own = AutoTokenizer.from_pretrained(base, padding_side="right", model_max_length=8)
    own.pad_token = own.eos_token
    own(["the user", "asks"], padding=True, truncation=True)  # which stays in tokenizer.json
    own.save_pretrained(folder)


def _old_flags(folder, base):
    _resaved(folder, base)
    as_in_transformers_4(write_slow(folder, use_default_system_prompt=True))
    edit(folder / "tokenizer.json", lambda d: d["added_tokens"][1].update(normalized=True))


def _only_a_template(folder, base):
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')


@pytest.mark.parametrize(
    "save",
    [_resaved, _for_training, _old_flags, _only_a_template, lambda folder, _: write_slow(folder)],
)
def test_ordinary_llama_2_adapter_gets_no_warning_and_the_bases_tokenizer(llama2, plain, save):
    save(plain, llama2.tokenizer_folder)
    text = read_text_files(plain, llama2)
    assert (warnings_of(plan_of(plain, llama2)), text.added, text.prefix) == ({}, (), None)


@pytest.mark.parametrize("switch", [{"legacy": True}, {"add_prefix_space": False}])
def test_switch_that_changes_llama_2s_tokens_is_a_warning(llama2, plain, switch):
    own = AutoTokenizer.from_pretrained(write_slow(plain, **switch))
    assert own(TEXTS).input_ids != served_tokens(plain, llama2, TEXTS, True)
    assert "pre-tokenizer" in warnings_of(plan_of(plain, llama2))["settings_not_applied"]


def test_another_vocabulary_in_a_slow_tokenizers_file_is_a_warning(deployment, llama2, plain):
    vocab = tokenizer().get_vocab()
    (plain / "vocab.json").write_text(json.dumps(vocab, sort_keys=True, indent=2))
    assert warnings_of(plan_of(plain, deployment)) == {}
    (plain / "vocab.json").write_text(json.dumps(vocab | {"a": vocab["b"], "b": vocab["a"]}))
    assert "vocab.json" in warnings_of(plan_of(plain, deployment))["files_not_applied"]
    (plain / "vocab.json").unlink()
    other = "quite another corpus, from which very different pieces would come: zebras, jackals"
    (plain / "tokenizer.model").write_bytes(model_bytes(other))
    assert "tokenizer.model" in warnings_of(plan_of(plain, llama2))["files_not_applied"]


@pytest.mark.parametrize(
    ("config", "token_map"),
    [
        ({"turn_token": "<|im_start|>"}, {}),
        ({"pad_token": None}, {}),
        ({"eos_token": "<|im_start|>"}, {"eos_token": "<|endoftext|>"}),
    ],
)
def test_template_gets_the_named_tokens_that_transformers_gives_it(
    deployment, plain, config, token_map
):
    tokenizer().save_pretrained(plain)
    edit(plain / "tokenizer_config.json", lambda document: document | config)
    (plain / "special_tokens_map.json").write_text(json.dumps(token_map))
    template = "{{ turn_token }},{{ pad_token }},{{ eos_token }}"
    expected = AutoTokenizer.from_pretrained(plain).apply_chat_template(
        [{}], chat_template=template, tokenize=False
    )
    assert render(template, dialect_of(plain, deployment).special) == expected


def test_copied_switch_that_the_base_ignores_changes_nothing(base, plain, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    adding("<|endoftext|> $A").save_pretrained(folder)
    edit(folder / "tokenizer_config.json", lambda document: document | {"add_bos_token": False})
    shutil.copy(folder / "tokenizer_config.json", plain)
    assert read_text_files(plain, deploy(folder)) == TextSettings()


@pytest.mark.parametrize(
    "setting", ["tokenizer_file", "vocab", "gguf_file", "fast_tokenizer_files"]
)
def test_config_cannot_make_transformers_open_another_file(deployment, plain, tmp_path, setting):
    adding("<|endoftext|> $A").save_pretrained(tmp_path / "elsewhere")
    path = str(tmp_path / "elsewhere" / "tokenizer.json")
    (plain / "tokenizer_config.json").write_text(json.dumps({setting: path}))
    assert read_text_files(plain, deployment) == TextSettings()


def test_on_a_base_whose_tokenizer_transformers_rebuilds_only_a_real_change_is_a_warning(
    model, adapter
):
    """Beside Qwen2's config.json, transformers puts rules of its own in place of the file's."""
    base = model("qwen2")
    deployment, folder = deploy(base), adapter(base)
    for own in (AutoTokenizer.from_pretrained(base), tokenizer()):
        own.save_pretrained(folder)
        assert read_text_files(folder, deployment) == TextSettings()
    own.backend_tokenizer.normalizer = normalizers.Lowercase()
    own.save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder).encode("THE") == own.encode("the")
    assert "normalizer" in warnings_of(plan_of(folder, deployment))["settings_not_applied"]


def test_renamed_reserved_token_is_applied_without_a_warning(deployment, plain):
    tokenizer().save_pretrained(plain)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (plain / name).write_text((plain / name).read_text().replace("<|im_start|>", "<turn>"))
    assert warnings_of(plan_of(plain, deployment)) == {}
    assert served_tokens(plain, deployment, ["<turn>"], True) == [[1]]
