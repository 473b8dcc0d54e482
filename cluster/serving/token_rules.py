"""Turns `allowed_token_ids` and `bad_words` into the tokens that a stage may and may not choose."""

from dataclasses import replace

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.params.generation import Options
from lorafleet.cluster.text.tokenization import Dialect

Runs = tuple[tuple[int, ...], ...]


async def token_rules(
    dialect: Dialect, options: Options, has_grammar: bool
) -> tuple[tuple[int, ...], Runs]:
    """Returns `Sampling.allowed` and `Sampling.banned`, unless they could leave no token at all."""
    allowed, words = tuple(options.allowed_token_ids), options.bad_words
    if has_grammar and (allowed or words):
        name = "allowed_token_ids" if allowed else "bad_words"
        message = f"{name} cannot go with a format or a forced call, whose grammar limits tokens."
        raise ApiError(400, "invalid_request", message, name)
    # A word has other tokens at the start of a text than after a space.
    spellings = sorted({space + word.lstrip() for word in words for space in ("", " ")})
    whole = replace(dialect, max_len=None, truncates=False)
    banned = tuple([tuple(run) for text in spellings if (run := await whole.encode(text, False))])
    barred = {run[-1] for run in banned}
    if options.min_tokens:
        barred |= {*dialect.stop_ids, *options.stop_token_ids}
    if allowed and barred.issuperset(allowed):
        message = "bad_words and min_tokens could rule out every one of allowed_token_ids."
        raise ApiError(400, "invalid_request", message, "allowed_token_ids")
    return allowed, banned
