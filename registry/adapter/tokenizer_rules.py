"""This module compares how an adapter's tokenizer and the base's turn text into tokens.

The files do not tell that: transformers rebuilds many tokenizers from tokenizer_config.json, and
each of its versions saves the same rules differently. So both are loaded, and tried on text.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorafleet.registry import limits
from lorafleet.registry.errors import brief
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import (
    SPECIAL_NAMES,
    AddedToken,
    base_tokenizer,
    frame,
    load_pretrained,
    with_tokens,
)

_CONFIG, _TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_TOKEN_FILES = ("added_tokens.json", "special_tokens_map.json")
# transformers is given only these of a tenant's settings, since others name files or code.
_SWITCHES = re.compile(
    r"legacy|add_prefix_space|split_special_tokens|fix_mistral_regex|do_lower_case|\w+_token"
)
_TOKEN_LISTS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
_CLASS = re.compile(r"(?!Auto)\w+Tokenizer(Fast)?")
_STEPS = {"normalizer": "normalizer", "pre_tokenizer": "pre-tokenizer", "model": "merges"}
_FRAMING = ("add_bos_token", "add_eos_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SAMPLES = (
    "The quick brown Fox's 1234567 jumps, DON'T they?! $3.50 (a+b)==c_d/e",
    " one space first",
    "  two first,  two within,   three, a\ttab and two last  ",
    "\nlines\r\nof\n\n\n    indented text \n",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21\u2460 \u0130\u00df\u00a0x \u200b\x07",
    "\u6771\u4eac\u306e\u7a7a \ud55c\uae00 \u041c\u0438\u0440 \u0939\u093f\u0902 \U0001f642",
)


@dataclass
class Rules:
    """These are the ways in which an adapter tokenizes otherwise than the base."""

    added: tuple[AddedToken, ...]  # new tokens, and those of the base that have other flags
    prefix: tuple[int, ...] | None = None  # the tokens put before a prompt, if not the base's
    special: dict[str, str] = field(default_factory=dict)  # the named tokens that its config sets
    unapplied: list[str] = field(default_factory=list)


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
    loaded = _load(files, base_config, deployment)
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
        if after:  # in training it ended an example; after a prompt it would end the answer
            ending = brief(own.decode(list(after), skip_special_tokens=False), 40)
            rules.unapplied.append(f"the tokenizer's {ending} at the end of every text")
    for switch, tokens in zip(_FRAMING, (before, after), strict=True):
        if _disagrees(switch, bool(tokens), files.get(_CONFIG, {}), base_config):
            rules.unapplied.append(f"{switch}, which transformers too ignores beside {_TOKENIZER}")
    if files.get(_CONFIG, {}).get("sanitize_control_tokens"):
        rules.unapplied.append("sanitize_control_tokens")

    if difference := _difference(own, base, rules.added):
        # Beside a model's config.json, transformers may choose another class for the same files.
        # So a copy of the base's files can load with other rules than the base, and is no change.
        copy = _load({}, base_config, deployment).backend_tokenizer
        rules.unapplied += [difference] if _difference(own, copy, rules.added) else []
    return rules


def _load(files: dict[str, Any], base_config: dict[str, Any], deployment: Deployment) -> Any:
    """Loads the adapter's tokenizer, with the base's files and switches for those that it lacks.

    transformers loses some switches when it saves, so a mere re-save would differ without them.
    """
    base, own_config = base_tokenizer(deployment), files.get(_CONFIG, {})
    settings = base_config | base.special | own_config
    config = {name: value for name, value in settings.items() if _SWITCHES.fullmatch(name)}
    config |= {name: own_config[name] for name in _TOKEN_LISTS if name in own_config}
    kind = own_config.get("tokenizer_class") or base_config.get("tokenizer_class") or ""
    config["tokenizer_class"] = kind if _CLASS.fullmatch(kind) else "TokenizersBackend"
    written = {name: files[name] for name in (_TOKENIZER, "added_tokens.json") if name in files}
    named = files.get("special_tokens_map.json", {}).items()
    written["special_tokens_map.json"] = {
        k: v for k, v in named if k.endswith("_token") or k in _TOKEN_LISTS
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, document in (written | {_CONFIG: config}).items():
            (folder / name).write_text(json.dumps(document))
        if _TOKENIZER not in files and (deployment.tokenizer_folder / _TOKENIZER).exists():
            shutil.copyfile(deployment.tokenizer_folder / _TOKENIZER, folder / _TOKENIZER)
        elif _TOKENIZER not in files:
            base.tokenizer.save(str(folder / _TOKENIZER))
        loaded = load_pretrained(folder)
    if _TOKENIZER not in files:
        # transformers ignored these two because of tokenizer.json, which was not the adapter's.
        bases = dict(zip(_FRAMING, map(bool, frame(base.tokenizer)), strict=True))
        asked = {
            k: own_config[k] for k in _FRAMING if _disagrees(k, bases[k], own_config, base_config)
        }
        for switch, value in (bases | asked).items() if asked else ():
            setattr(loaded, switch, value)
    return loaded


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


def _difference(own: Tokenizer, base: Tokenizer, added: tuple[AddedToken, ...]) -> str | None:
    """Describes the rule by which a sample has other tokens, or other text, than on the base."""
    served = with_tokens(base, added) if added else base
    ours, theirs = json.loads(served.to_str()), json.loads(own.to_str())
    for document in (ours, theirs):
        del document["model"]["vocab"]  # it has been compared, and holds some added tokens
    differing = [step for step in _STEPS if ours[step] != theirs[step]]
    samples = list(_SAMPLES)
    for token in served.get_added_tokens_decoder().values():
        samples.append(f"{token.content}a{token.content} b {token.content}\n")
    if differing or ours["decoder"] != theirs["decoder"]:  # they may still act alike
        steps = [d[step] for d in (ours, theirs) for step in ("normalizer", "pre_tokenizer")]
        samples += [f"a {text} b" for text in _strings(steps)]
        words = served.decode_batch([[i] for i in range(served.get_vocab_size())])
        samples += [" ".join(words[i : i + 8]) for i in range(0, len(words), 8)]

    def encode(tokenizer: Tokenizer) -> list[list[int]]:
        return [each.ids for each in tokenizer.encode_batch_fast(samples, add_special_tokens=False)]

    # transformers closes any gaps between the ids of added tokens. The files' ids are served.
    ids = {i: served.token_to_id(t.content) for i, t in own.get_added_tokens_decoder().items()}
    own_ids, served_ids = encode(own), encode(served)
    for text, found, expected in zip(samples, own_ids, served_ids, strict=True):
        if [ids.get(i, i) for i in found] != expected:
            names = [_STEPS[step] for step in differing if step != "model" or len(differing) == 1]
            what = " and ".join(names) or "handling of special tokens"
            return f"the tokenizer's {what}, by which {brief(text, 60)} has other tokens"
    if own.decode_batch(own_ids, False) != served.decode_batch(served_ids, False):
        return "the tokenizer's decoder"
    return None


def _strings(node: object) -> Iterator[str]:
    """Yields the texts in a tokenizer's rules, such as one that its normalizer replaces."""
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _strings(child)
    elif isinstance(node, str):
        yield node[:200]
