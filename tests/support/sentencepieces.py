"""A tiny SentencePiece tokenizer of Llama 2's kind, and its files as transformers 4 wrote them."""

import functools
import io
import json

import sentencepiece

from support.models import VOCAB

_TEXT = "the user asks the assistant about adapters, and the assistant answers with many tokens"
_SPACE = "\u2581"


@functools.cache
def model_bytes(text=_TEXT):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_slow(folder, **changes):
    """Writes what a slow tokenizer saves: tokenizer.model and its config, but no tokenizer.json."""
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False}
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "add_eos_token": False,
        "legacy": False,
        "clean_up_tokenization_spaces": False,
        "sp_model_kwargs": {},
        **{name: {"__type": "AddedToken", "content": t, **flags} for name, t in names.items()},
    }
    (folder / "tokenizer.model").write_bytes(model_bytes())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    return folder


def as_in_transformers_4(folder):
    """Respells tokenizer.json as Llama 2's is published: a normalizer does what Metaspace does."""
    document = json.loads((folder / "tokenizer.json").read_text())
    steps = [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ]
    document |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return folder
