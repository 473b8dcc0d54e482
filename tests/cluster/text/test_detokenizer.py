"""Streamed text never holds half a character, or part of a stop string."""

from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.cluster.text.detokenizer import Detokenizer, StopStrings, token_bytes
from support.models import tokenizer

TOKENIZER = tokenizer().backend_tokenizer


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_pieces_are_whole_characters_and_add_up_to_the_text(text):
    tokens, detokenizer = (
        TOKENIZER.encode(text).ids,
        Detokenizer(TOKENIZER, TOKENIZER.encode("é").ids, False),
    )
    assert "".join(map(detokenizer.add, tokens)) == text
    assert b"".join(token_bytes(TOKENIZER, token) for token in tokens) == text.encode()


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2)
)
def test_text_ends_before_the_first_stop_string_however_it_is_cut(pieces, stops):
    whole, finder, shown = "".join(pieces), StopStrings(stops, keep=False), ""
    for piece in pieces:
        shown += finder.add(piece)
        if finder.found:
            break
    hits = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert shown + finder.flush() == (whole[: min(hits)[1]] if hits else whole)
