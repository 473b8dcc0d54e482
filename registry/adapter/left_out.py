"""This module notes the files beside an adapter that may affect its answers but are not applied.

They are not stored, so the note is, and each plan of the version warns from it. It is no part of
the digest, and so it must never change what is served: only the warnings depend on it.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from lorafleet.registry import limits
from lorafleet.registry.adapter.file_names import MODEL_CONFIG, NOTE
from lorafleet.registry.documents import read_object
from lorafleet.registry.errors import Refusal, brief, some
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import base_tokenizer

_NAMES_KEPT = 64
# Trainers set these in their copy of config.json. None changes what the layers compute, or else
# the adapter's tensors show it.
_TRAINERS_OWN = (
    "_id", "dtype", "use_cache", "vocab_size", "architectures", "transformers_version", "dropout",
    "tie_word_embeddings", "max_position_embeddings", "initializer_range", "pretraining_tp",
    "loss_coef", "jitter_noise", "_name_or_path", "router_logits", "id2label", "label2id",
    "output_attentions", "output_hidden_states", "return_dict", "problem_type",
)  # fmt: skip


class Vocabulary(msgspec.Struct):
    """A Vocabulary stands for a list of tokens in the order of their ids."""

    size: int
    sha256: str

    @classmethod
    def of(cls, tokens: list[Any]) -> "Vocabulary":
        return cls(len(tokens), hashlib.sha256(json.dumps(tokens).encode()).hexdigest())


class LeftOut(msgspec.Struct):
    """This is what the note keeps of the files that were left out. It holds for any base."""

    names: list[str] = []  # the first few of those that were not read
    count: int = 0  # all of them
    model_config: str = ""  # config.json
    vocabularies: dict[str, Vocabulary] = {}  # by file name
    mix: dict[str, float] = {}  # of a mix: the weight of each version in it
    other_text: list[str] = []  # those of them whose text settings are not the first one's


def write_note(upload: Path, names: list[str], compared: list[Path]) -> None:
    """Notes the files of these names, and enough of those in `compared` to compare them later."""
    note, names = LeftOut(), list(names)
    for path in compared:
        try:
            if path.name == MODEL_CONFIG:
                note.model_config = json.dumps(read_object(path, limits.CONFIG_BYTES))
            else:
                note.vocabularies[path.name] = _read_vocabulary(path)
        except Refusal:  # then it cannot be shown to equal the base's
            names.append(path.name)
    note.names, note.count = [brief(name, 80) for name in sorted(names)[:_NAMES_KEPT]], len(names)
    if note != LeftOut():
        (upload / NOTE).write_bytes(msgspec.json.encode(note))


def read_note(upload: Path) -> LeftOut:
    if not (upload / NOTE).exists():
        return LeftOut()
    try:
        return msgspec.json.decode((upload / NOTE).read_bytes(), type=LeftOut)
    except (msgspec.DecodeError, UnicodeError):  # the adapter itself is whole, and still served
        return LeftOut(["some whose names were lost from the store"], 1)


def files_not_applied(upload: Path, deployment: Deployment) -> str | None:
    """Returns the warning for the files that were left out, unless all equal the base's."""
    note, sentences = read_note(upload), []
    if note.names:
        rest = f" and {note.count - 8} more" * (note.count > 8)
        sentences.append(
            f"These files beside the adapter are not applied: {', '.join(note.names[:8])}{rest}. "
            "If they hold trained weights, list those modules in modules_to_save and save again."
        )
    if note.model_config and (changed := _config_changes(note.model_config, deployment)):
        sentences.append(
            f"The {MODEL_CONFIG} beside the adapter is not applied, and differs from the base's "
            f"in {some(changed)}."
        )
    for name, vocabulary in note.vocabularies.items():
        if vocabulary not in _base_vocabularies(name, vocabulary.size, deployment):
            sentences.append(f"{name} is not applied, and has other tokens than the base's.")
    if note.other_text:
        first = next(iter(note.mix))
        sentences.append(
            f"The mix has the tokenizer, chat template and sampling defaults of {first}, and not "
            f"those of {some(note.other_text)}, which differ."
        )
    return " ".join(sentences) or None


def _read_vocabulary(path: Path) -> Vocabulary:
    import sentencepiece

    try:
        if path.suffix == ".json":
            ids = read_object(path, limits.TOKENIZER_BYTES)
            return Vocabulary.of(sorted(ids, key=ids.__getitem__))
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        return Vocabulary.of([model.id_to_piece(i) for i in range(len(model))])
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal("invalid_adapter", f"{path.name} holds no vocabulary.") from error


def _base_vocabularies(name: str, size: int, deployment: Deployment) -> Iterator[Vocabulary]:
    """Yields the base's first tokens, and its own file's, in which reserved ones may be unnamed."""
    if (path := deployment.tokenizer_folder / name).exists():
        with contextlib.suppress(Refusal):
            yield _read_vocabulary(path)
    tokenizer = base_tokenizer(deployment).tokenizer
    yield Vocabulary.of([tokenizer.id_to_token(i) for i in range(size)])


def _config_changes(text: str, deployment: Deployment) -> list[str]:
    """Names the options in which a model config differs from the base's, such as RoPE's.

    transformers reads both, since each of its versions spells the same options differently.
    """
    from transformers import AutoConfig

    base = AutoConfig.from_pretrained(deployment.files.folder(), trust_remote_code=False)
    given = json.loads(text)
    if given.get("model_type") != base.model_type:
        return ["model_type"] if "model_type" in given else []  # else it is a trainer's own file
    try:
        for name in base.sub_configs:  # so that a tenant does not choose which class is built
            kind = getattr(base, name).model_type
            given[name] = (given.get(name) or {}) | {"model_type": kind}
        return list(_changed_options(type(base).from_dict(given), base))
    except Exception as error:  # noqa: BLE001 (its validators raise many unrelated types)
        return [f"a way that transformers refuses ({brief(str(error))})"]


def _changed_options(own: Any, base: Any) -> Iterator[str]:
    # Those of the class, without any that a trainer added. An embedder may turn `is_causal` off.
    for name in {**type(base)().to_dict(), "is_causal": True}:
        ours, theirs = (getattr(c, name, name == "is_causal" or None) for c in (base, own))
        if name in base.sub_configs:
            yield from (f"{name}.{inner}" for inner in _changed_options(theirs, ours))
        elif not name.endswith(_TRAINERS_OWN) and _plain(ours) != _plain(theirs):
            yield name


def _plain(value: object) -> object:
    """Drops `type`, which older versions of transformers wrote beside `rope_type`."""
    return {k: v for k, v in value.items() if k != "type"} if isinstance(value, dict) else value
