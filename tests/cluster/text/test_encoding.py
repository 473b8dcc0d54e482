"""Text that is tokenized in windows, or with an adapter's tokens, gives what the library gives."""

import asyncio
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.text import added_tokens, encoding, tokenization
from lorafleet.registry.adapter.tokenizer_files import TextSettings
from lorafleet.registry.models.tokenizer import AddedToken, with_tokens
from support.models import VOCAB, deploy, tokenizer

WORDS = [
    *("the", " user", " asks", " adapters", ".", "\n", " ", "é", "🙂", "漢字", "7", "12345"),
    *("<|im_end|>", "</s>", " " * 90 + "\n", "a" * 70, "1234567890" * 9, "'s", "e\u0301"),
]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"]


def like_llama_2():
    """It does not split words, puts a space before the text, and frames it with two tokens."""
    made = Tokenizer(models.BPE(byte_fallback=True))
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    special = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=special, show_progress=False)
    made.train_from_iterator(["the user asks adapters. aaaa 12345"] * 3, trainer)
    made.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return made


@pytest.fixture(params=["bytes", "llama", *(pytest.param(n, marks=pytest.mark.long) for n in REAL)])
def base(request):
    if request.param in REAL:
        return Tokenizer.from_file(hf_hub_download(request.param, "tokenizer.json"))
    return like_llama_2() if request.param == "llama" else tokenizer().backend_tokenizer


def encode(own, text, most=1 << 30, keep_end=False):
    return asyncio.run(encoding.encode(own, text, True, most, keep_end, True))


def encode_start(own, text, most):
    return asyncio.run(encoding.encode_start(own, text, True, most)).ids


def test_windows_give_the_tokens_of_the_whole_text(base, monkeypatch):
    monkeypatch.setattr(encoding, "WINDOW", 1500)
    monkeypatch.setattr(encoding, "_MARGIN", 200)
    for seed in range(10):
        text = "".join(random.Random(seed).choices(WORDS, k=800))
        whole, found = base.encode(text).ids, encode(base, text)
        assert found.ids == whole
        assert len(found.starts) == len(whole) and found.starts == sorted(found.starts)
        assert encode(base, text, 100, keep_end=True).ids[-100:] == whole[-100:]
        for most in (1, 100, 400):
            start = encode_start(base, text, most)
            assert start[:most] == whole[:most] and most < len(start) < len(whole)
        assert encode_start(base, text, len(whole)) == whole
        with pytest.raises(encoding.TooManyTokens):
            encode(base, text, 100)
        assert encode(base, text, len(whole)).ids == whole


@pytest.mark.parametrize("run", ["a", " ", "123", "漢", "\n ", "-="])
def test_long_run_is_tokenized_rightly_or_refused(base, monkeypatch, run):
    monkeypatch.setattr(encoding, "WINDOW", 1500)
    monkeypatch.setattr(encoding, "_MARGIN", 200)
    text = "the user" + run * 5001 + "\nasks"
    assert encode(base, text).ids == base.encode(text).ids
    assert encode(base, text, 9, keep_end=True).ids[-9:] == base.encode(text).ids[-9:]
    assert encode_start(base, text, 9)[:9] == base.encode(text).ids[:9]
    monkeypatch.setattr(encoding, "WIDEST", 3000)
    if run.isspace():
        with pytest.raises(ApiError, match="too long to tokenize at once"):
            encode(base, text)


def test_shared_vocabulary_gives_the_tokens_of_a_whole_copy(base):
    size = base.get_vocab_size()
    reserved = max(base.get_added_tokens_decoder())
    cases = [
        [AddedToken(size, "<new>", special=True), AddedToken(size + 1, "r ask", normalized=True)],
        [AddedToken(size, "<new>", lstrip=True, rstrip=True)],
        [AddedToken(reserved, "<new>", special=True), AddedToken(size, "<other>")],
        [AddedToken(size + 5, "<new>"), AddedToken(size + 9, "<other>", special=True)],
    ]
    text, unchanged = "<new> the user asks  <new> <other>é<|im_end|>a<new>", base.to_str()
    for tokens in cases:
        try:
            copy = with_tokens(base, tokens)
        except ValueError:  # registration refuses these tokens on this kind of tokenizer
            assert isinstance(base.model, models.Unigram)
            continue
        shared, ids = added_tokens.sharing_tokenizer(base, tokens), copy.encode(text).ids
        assert encode(shared, text).ids == ids
        for skip in (False, True):
            assert shared.decode([*ids, size + 1, size + 2], skip) == copy.decode(
                [*ids, size + 1, size + 2], skip
            )
        for token in (reserved, *range(size - 2, size + 11)):
            assert shared.id_to_token(token) == copy.id_to_token(token)
        for name in ("<new>", "<other>", base.id_to_token(reserved), base.id_to_token(270)):
            assert shared.token_to_id(name) == copy.token_to_id(name)
    assert base.to_str() == unchanged


def test_many_adapters_with_an_added_token_each_build_one_tokenizer_each(model, monkeypatch):
    built = []
    monkeypatch.setattr(
        tokenization,
        "sharing_tokenizer",
        lambda *given: built.append(1) or added_tokens.sharing_tokenizer(*given),
    )
    dialects = tokenization.Dialects(deploy(model("llama")), None)
    for i in [*range(170)] * 3:
        text = TextSettings(added=(AddedToken(VOCAB, f"<own {i}>"),))
        assert asyncio.run(dialects.of_adapter(text, VOCAB + 1).encode(f"<own {i}>", False)) == [
            VOCAB
        ]
    assert len(built) == 170
