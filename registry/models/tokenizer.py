"""This module loads the base model's tokenizer, and extends it with an adapter's added tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer, models, pre_tokenizers

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.deployment import Deployment

SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "mask_token")


class AddedToken(msgspec.Struct, frozen=True):
    """An AddedToken is one entry of `added_tokens` in tokenizer.json."""

    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


@dataclass(frozen=True)
class BaseTokenizer:
    """This is the base model's tokenizer, with its special tokens and chat templates by name."""

    tokenizer: Tokenizer
    special: dict[str, str]
    templates: dict[str, str]


def base_tokenizer(deployment: Deployment) -> BaseTokenizer:
    """Returns the deployment's tokenizer, which each process loads only once."""
    folder = deployment.tokenizer_folder
    if any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        return _load(folder)
    if deployment.random_weights:
        return _numbers(deployment.spec.vocab)
    raise SetupError(f"{folder} holds no tokenizer. Name one with --tokenizer.")


def load_pretrained(folder: Path) -> Any:
    """Loads through transformers, which may override tokenizer.json with rules of its own."""
    from transformers import AutoTokenizer

    # With mistral-common installed, it would choose that library's tokenizer, which has no backend.
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    return loaded


def frame(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the tokens that the tokenizer puts before every text, and those after it."""
    probe = tokenizer.encode_batch(["a"])[0]
    own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return tuple(probe.ids[: own[0]]), tuple(probe.ids[own[-1] + 1 :])


@lru_cache(2)
def _load(folder: Path) -> BaseTokenizer:
    if (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists():
        _check_sentencepiece(folder / "tokenizer.model")
    try:
        loaded = load_pretrained(folder)
    except Exception as error:  # each tokenizer format has errors of its own
        raise SetupError(f"Cannot load the tokenizer in {folder}: {error}") from error
    tokenizer: Tokenizer = loaded.backend_tokenizer
    special = {k: v for k, v in loaded.special_tokens_map.items() if isinstance(v, str)}
    templates = loaded.chat_template or {}
    if (path := folder / "chat_template.json").exists():  # a processor's, which knows of images
        templates = json.loads(path.read_bytes())["chat_template"]
    return BaseTokenizer(
        tokenizer, special, {"default": templates} if isinstance(templates, str) else templates
    )


def _check_sentencepiece(path: Path) -> None:
    """Refuses what transformers would load as an empty vocabulary, or blame on tiktoken."""
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"{path} is damaged, or is no SentencePiece model. Add the model's tokenizer.json, or "
            "name a copy that has one with --tokenizer."
        ) from error


@lru_cache(1)
def _numbers(vocab: int) -> BaseTokenizer:
    """Makes a tokenizer that spells each token as its id, for a model that has only a config."""
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(vocab)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return BaseTokenizer(tokenizer, {}, {})


def with_tokens(base: Tokenizer, tokens: Sequence[AddedToken]) -> Tokenizer:
    """Returns a copy of `base` in which each token has exactly its id, be it new or reserved."""
    document = json.loads(base.to_str())
    added = {token["id"]: token for token in document["added_tokens"]}
    added |= {token.id: msgspec.structs.asdict(token) for token in tokens}
    document["added_tokens"] = [added[i] for i in sorted(added)]
    # The library numbers added tokens afresh, unless the model's own vocabulary has them.
    vocab = document["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab = {text: i for text, i in vocab.items() if i not in added}
        document["model"]["vocab"] = vocab | {token["content"]: i for i, token in added.items()}
    tokenizer = Tokenizer.from_str(json.dumps(document))
    for token in tokens:
        if tokenizer.token_to_id(token.content) != token.id:
            raise ValueError(f"{token.content!r} cannot take id {token.id}")
    return tokenizer
