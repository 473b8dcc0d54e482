"""This module compares how an adapter's tokenizer and the base's turn text into tokens.

The files do not tell that: transformers rebuilds many tokenizers from tokenizer_config.json, and
each of its versions saves the same rules differently. So both are loaded, and tried on text.
"""

import hashlib
import json
import re
import tempfile
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from lorafleet.registry import limits
from lorafleet.registry.adapter.tokenizer_samples import difference
from lorafleet.registry.errors import brief
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import (
    SPECIAL_NAMES,
    AddedToken,
    base_tokenizer,
    frame,
    load_pretrained,
)

_CONFIG, _TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_TOKEN_FILES = ("added_tokens.json", "special_tokens_map.json")
# transformers is given only these of a tenant's settings, since others name files or code.
_SWITCHES = re.compile(
    r"legacy|add_prefix_space|split_special_tokens|fix_mistral_regex|do_lower_case|\w+_token"
)
_TOKEN_LISTS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
_CLASS = re.compile(r"(?!Auto)\w+Tokenizer(Fast)?")
_FRAMING = ("add_bos_token", "add_eos_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class Rules:
    """These are the ways in which an adapter tokenizes otherwise than the base."""

    added: tuple[AddedToken, ...]  # new tokens, and those of the base that have other flags
    prefix: tuple[int, ...] | None = None  # the tokens put before a prompt, if not the base's
    special: dict[str, str] = field(default_factory=dict)  # the named tokens that its config sets
    unapplied: list[str] = field(default_factory=list)
    suffix: tuple[int, ...] = ()  # the tokens put after a text, if not the base's


def compare_rules(
    files: dict[str, Any], added: tuple[AddedToken, ...], deployment: Deployment
) -> Rules:
    """Returns what differs, given the upload's JSON files and the new tokens that they list.

    It refuses nothing, because the base's rules serve most such adapters well.
    """
    if not files.keys() & {_CONFIG, _TOKENIZER, *_TOKEN_FILES}:
        return Rules(added)
    try:
        return _compare(files, added, deployment)
    except BaseException as error:  # a panic in the tokenizers library is no Exception
        if isinstance(error, MemoryError | KeyboardInterrupt) or getattr(error, "errno", None):
            raise  # this says nothing of the files, so no plan may keep it
        cause = f"the tokenizer's rules, which transformers cannot load ({brief(str(error))})"
        return Rules(added, unapplied=[cause])


def _compare(files: dict[str, Any], added: tuple[AddedToken, ...], deployment: Deployment) -> Rules:
    base = base_tokenizer(deployment).tokenizer
    path = deployment.tokenizer_folder / _CONFIG
    base_config = json.loads(path.read_bytes()) if path.exists() else {}
    loaded, same_merges = _load(files, base_config, deployment)
    own: Tokenizer = loaded.backend_tokenizer
    rules = Rules(_with_own_flags(added, own, base, deployment.spec.vocab))
    # A token that the config sets to null is undefined in a template, and so renders as nothing.
    named = {name: "" for name in SPECIAL_NAMES if name in files.get(_CONFIG, {})}
    for name, token in loaded.special_tokens_map.items():
        if isinstance(token, str) and (name in named or name not in SPECIAL_NAMES):
            named[name] = token
    rules.special = named

    before, after = frame(own)
    if (before, after) != frame(base):
        new = {token.id for token in added}
        known = all(token < deployment.spec.vocab or token in new for token in before)
        if not known or len(before) > limits.PREFIX_TOKENS:
            rules.unapplied.append("the tokens that the tokenizer puts before a text")
        elif (before, ()) != frame(base):
            rules.prefix = before
        rules.suffix = after
    for switch, tokens in zip(_FRAMING, (before, after), strict=True):
        if _disagrees(switch, bool(tokens), files.get(_CONFIG, {}), base_config):
            rules.unapplied.append(f"{switch}, which transformers too ignores beside {_TOKENIZER}")
    if files.get(_CONFIG, {}).get("sanitize_control_tokens"):
        rules.unapplied.append("sanitize_control_tokens")

    if rule := difference(own, base, same_merges):
        # Beside a model's config.json, transformers may choose another class for the same files.
        # So a copy of the base's files can load with other rules than the base, and is no change.
        copy = _load({}, base_config, deployment)[0].backend_tokenizer
        rules.unapplied += [rule] if difference(own, copy, same_merges) else []
    return rules


def _load(
    files: dict[str, Any], base_config: dict[str, Any], deployment: Deployment
) -> tuple[Any, bool]:
    """Loads the adapter's tokenizer, with the base's files and switches for those that it lacks.

    transformers loses some switches when it saves, so a mere re-save would differ without them.
    It also returns whether the merges are the base's. Those are shared, since they load slowly.
    """
    base, own_config = base_tokenizer(deployment), files.get(_CONFIG, {})
    settings = base_config | base.special | own_config
    config = {name: value for name, value in settings.items() if _SWITCHES.fullmatch(name)}
    config |= {name: own_config[name] for name in _TOKEN_LISTS if name in own_config}
    kind = own_config.get("tokenizer_class") or base_config.get("tokenizer_class") or ""
    config["tokenizer_class"] = kind if _CLASS.fullmatch(kind) else "TokenizersBackend"
    of_base = _base_document(deployment.tokenizer_folder / _TOKENIZER, base.tokenizer)
    slim, model = _split_merges(files[_TOKENIZER]) if _TOKENIZER in files else of_base
    same_merges = model == of_base[1]
    written = {
        _TOKENIZER: slim if same_merges else files[_TOKENIZER],
        "added_tokens.json": files.get("added_tokens.json", {}),
    }
    named = files.get("special_tokens_map.json", {}).items()
    written["special_tokens_map.json"] = {
        k: v for k, v in named if k.endswith("_token") or k in _TOKEN_LISTS
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, document in (written | {_CONFIG: config}).items():
            (folder / name).write_text(json.dumps(document))
        loaded = load_pretrained(folder)
    if same_merges:
        loaded.backend_tokenizer.model = base.tokenizer.model
    if _TOKENIZER not in files:
        # transformers ignored these two because of tokenizer.json, which was not the adapter's.
        bases = dict(zip(_FRAMING, map(bool, frame(base.tokenizer)), strict=True))
        asked = {
            k: own_config[k] for k in _FRAMING if _disagrees(k, bases[k], own_config, base_config)
        }
        for switch, value in (bases | asked).items() if asked else ():
            setattr(loaded, switch, value)
    return loaded, same_merges


def _disagrees(switch: str, acts: bool, own: dict[str, Any], base: dict[str, Any]) -> bool:
    """Whether the adapter's config sets a switch against what happens, and not as a mere copy."""
    return own.get(switch) not in (None, acts, base.get(switch))


def _with_own_flags(
    added: tuple[AddedToken, ...], own: Tokenizer, base: Tokenizer, vocab: int
) -> tuple[AddedToken, ...]:
    """Returns the tokens that the base lacks or flags otherwise, as transformers flags them."""
    tokens = {token.id: token for token in added}
    new_ids = {token.content: token.id for token in added}
    known = base.get_added_tokens_decoder()
    telling = [flag for flag in _FLAGS if flag != "normalized" or base.normalizer]
    for token in own.get_added_tokens_decoder().values():
        i = new_ids.get(token.content, base.token_to_id(token.content))
        if i is None or (token.content not in new_ids and (i >= vocab or i in tokens)):
            continue  # the weights have no row for it, or another token has taken its id
        if i in tokens or any(getattr(token, f) != getattr(known.get(i), f, None) for f in telling):
            tokens[i] = AddedToken(i, token.content, *(getattr(token, flag) for flag in _FLAGS))
    return tuple(tokens[i] for i in sorted(tokens))


def _split_merges(document: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Returns a tokenizer.json without its merges, and a hash of its model in any spelling."""
    model = {name: value for name, value in sorted(document["model"].items()) if value}
    if merges := model.get("merges"):
        model["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
        document = document | {"model": document["model"] | {"merges": []}}
    return document, hashlib.sha256(msgspec.json.encode(model)).digest()


@lru_cache(1)
def _base_document(path: Path, base: Tokenizer) -> tuple[dict[str, Any], bytes]:
    return _split_merges(json.loads(path.read_bytes() if path.exists() else base.to_str()))
