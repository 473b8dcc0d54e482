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
    special: dict[str, str] = field(default_factory=dict)  # all its named tokens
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
    loaded = _load(files, base, base_config, deployment)
    own: Tokenizer = loaded.backend_tokenizer
    rules = Rules(_with_own_flags(added, own, base, deployment.spec.vocab))
    rules.special = {k: v for k, v in loaded.special_tokens_map.items() if isinstance(v, str)}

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
    for switch, acts in (("add_bos_token", before), ("add_eos_token", after)):
        given = files.get(_CONFIG, {}).get(switch)
        if given not in (None, bool(acts), base_config.get(switch)):
            rules.unapplied.append(f"{switch}, which transformers too ignores beside {_TOKENIZER}")

    served = with_tokens(base, rules.added) if rules.added else base
    rules.unapplied += _differences(own, served)
    return rules


def _load(
    files: dict[str, Any], base: Tokenizer, base_config: dict[str, Any], deployment: Deployment
) -> Any:
    """Loads the adapter's tokenizer, with the base's files and switches for those that it lacks.

    transformers chooses the class by the model's config.json too, and loses some switches when it
    saves. Without the base's, a mere copy of its tokenizer could load with other rules.
    """
    own_config = files.get(_CONFIG, {})
    config = {k: v for k, v in (base_config | own_config).items() if _SWITCHES.fullmatch(k)}
    config |= {name: own_config[name] for name in _TOKEN_LISTS if name in own_config}
    if kind := own_config.get("tokenizer_class") or base_config.get("tokenizer_class"):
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
        if _TOKENIZER not in files:
            base.save(str(folder / _TOKENIZER))
        if (path := deployment.tokenizer_folder / "config.json").exists():
            shutil.copyfile(path, folder / path.name)
        loaded = load_pretrained(folder)
    if _TOKENIZER not in files and own_config.keys() & {"add_bos_token", "add_eos_token"}:
        # transformers ignored these two because of tokenizer.json, which was not the adapter's.
        for switch, acts in zip(("add_bos_token", "add_eos_token"), frame(base), strict=True):
            setattr(loaded, switch, own_config.get(switch, bool(acts)))
    return loaded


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


def _differences(own: Tokenizer, served: Tokenizer) -> Iterator[str]:
    """Yields a description of each rule that gives other tokens, or other text, on a sample."""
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
            yield f"the tokenizer's {what}, by which {brief(text, 60)} has other tokens"
            return
    if own.decode_batch(own_ids, False) != served.decode_batch(served_ids, False):
        yield "the tokenizer's decoder"


def _strings(node: object) -> Iterator[str]:
    """Yields the texts in a tokenizer's rules, such as one that its normalizer replaces."""
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _strings(child)
    elif isinstance(node, str):
        yield node[:200]
