"""This module tries two tokenizers on sample text, to tell whether their rules act alike.

The same rules have many spellings, so a difference between the files alone proves nothing.
"""

import json
from collections.abc import Iterator

from tokenizers import Tokenizer

from lorafleet.registry.errors import brief

_STEPS = {"normalizer": "normalizer", "pre_tokenizer": "pre-tokenizer", "decoder": "decoder"}
_SAMPLES = (
    "The quick brown Fox's 1234567 jumps, DON'T they?! $3.50 (a+b)==c_d/e",
    " one space first",
    "  two first,  two within,   three, a\ttab and two last  ",
    "\nlines\r\nof\n\n\n    indented text \n",
    "caf\u00e9 cafe\u0301 \ufb01n \uff21\u2460 \u0130\u00df\u00a0x \u200b\x07",
    "\u6771\u4eac\u306e\u7a7a \ud55c\uae00 \u041c\u0438\u0440 \u0939\u093f\u0902 \U0001f642",
)


def difference(own: Tokenizer, base: Tokenizer, same_merges: bool) -> str | None:
    """Describes the rule by which `own` gives other tokens, or other text, than the base's rules.

    Its added tokens are no difference, since those are applied.
    """
    served = _under_rules_of(base, own)
    steps = {step: (_state(own, step), _state(base, step)) for step in _STEPS}
    differing = [step for step, (theirs, ours) in steps.items() if theirs != ours]
    for samples in _batches(served, list(steps.values()), bool(differing) or not same_merges):
        own_ids, served_ids = (
            [each.ids for each in tokenizer.encode_batch_fast(samples, add_special_tokens=False)]
            for tokenizer in (own, served)
        )
        for text, found, expected in zip(samples, own_ids, served_ids, strict=True):
            if list(map(own.id_to_token, found)) != list(map(served.id_to_token, expected)):
                names = " and ".join(_STEPS[step] for step in differing if step != "decoder")
                what = names or ("handling of special tokens" if same_merges else "merges")
                return f"the tokenizer's {what}, by which {brief(text, 60)} has other tokens"
        if own.decode_batch(own_ids, False) != served.decode_batch(served_ids, False):
            return "the tokenizer's decoder"
    return None


def _under_rules_of(base: Tokenizer, own: Tokenizer) -> Tokenizer:
    """Returns a tokenizer with the base's rules, and the added tokens of both."""
    served = Tokenizer(base.model)
    for step in _STEPS:
        if (rule := getattr(base, step)) is not None:
            setattr(served, step, rule)
    served.encode_special_tokens = base.encode_special_tokens
    added = base.get_added_tokens_decoder() | own.get_added_tokens_decoder()
    served.add_tokens([added[i] for i in sorted(added)])
    return served


def _state(tokenizer: Tokenizer, step: str) -> object:
    rule = getattr(tokenizer, step)
    return None if rule is None else json.loads(rule.__getstate__())


def _batches(served: Tokenizer, rules: object, thorough: bool) -> Iterator[list[str]]:
    """Yields the samples, the cheapest first."""
    added = [token.content for token in served.get_added_tokens_decoder().values()]
    yield [*_SAMPLES, *(f"{token}a{token} b {token}\n" for token in added)]
    if thorough:
        yield [f"a {text} b" for text in _strings(rules)]
        words = served.decode_batch([[i] for i in range(served.get_vocab_size(False))])
        yield [" ".join(words[i : i + 8]) for i in range(0, len(words), 8)]


def _strings(node: object) -> Iterator[str]:
    """Yields the texts in a tokenizer's rules, such as one that its normalizer replaces."""
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _strings(child)
    elif isinstance(node, str):
        yield node[:200]
