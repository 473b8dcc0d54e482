"""However long the contexts of a step are, no program of attention is left with most keys."""

from hypothesis import given
from hypothesis import strategies as st

from lorafleet.replicas.execution.key_work import divide_keys


def items(lengths, room, filling=32):
    flat = divide_keys([(keys, row, 1) for row, keys in enumerate(lengths)], room, filling)
    return [tuple(flat[at : at + 4]) for at in range(0, len(flat), 4)]


@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=64), st.integers(0, 40))
def test_every_row_has_all_its_parts_in_a_run_and_the_largest_lead(lengths, spare):
    work = items(lengths, len(lengths) + spare)
    assert len(work) <= len(lengths) + spare
    rows = {row: parts for row, _, _, parts in work}
    assert sorted(rows) == [*range(len(lengths))]
    assert work == [(row, 1, part, parts) for row, parts in rows.items() for part in range(parts)]
    sizes = [-(-lengths[row] // parts) for row, parts in rows.items()]
    assert sizes == sorted(sizes, reverse=True)


def test_one_long_context_takes_all_the_spare_items():
    work = items([300] * 31 + [30_000], 40)
    assert work[:9] == [(31, 1, part, 9) for part in range(9)]


def test_like_lengths_that_fill_the_card_stay_whole():
    assert {parts for *_, parts in items(range(4000, 4320, 10), 40)} == {1}
