"""A session stays on one version, and moves only to a version whose weight has grown."""

from collections import Counter

import pytest

from lorafleet.cluster.serving.canary import draw_version

SESSIONS = [f"user-{i}" for i in range(10_000)]


def draws(traffic, name="a"):
    return [draw_version(traffic, name, session) for session in SESSIONS]


def test_sessions_divide_by_weight_and_differently_for_each_name():
    traffic = {1: 60, 2: 30, 7: 10}
    shares = {number: count / 100 for number, count in Counter(draws(traffic)).items()}
    assert shares == pytest.approx(traffic, abs=1.5)
    assert draws(traffic) == draws(dict(reversed(traffic.items()))) != draws(traffic, "b")


@pytest.mark.parametrize(
    ("before", "after", "raised"),
    [
        ({1: 90, 2: 10}, {1: 50, 2: 50}, 2),
        ({1: 10, 2: 90}, {1: 30, 2: 70}, 1),
        ({1: 60, 2: 30, 3: 10}, {1: 60, 2: 90, 3: 10}, 2),
        ({1: 60, 2: 40}, {1: 54, 2: 36, 3: 10}, 3),
    ],
)
def test_raising_a_share_moves_sessions_only_to_it(before, after, raised):
    assert {new for old, new in zip(draws(before), draws(after), strict=True) if old != new} == {
        raised
    }


def test_a_call_without_a_session_is_drawn_anew():
    assert {draw_version({1: 1, 2: 1}, "a", None) for _ in range(100)} == {1, 2}
