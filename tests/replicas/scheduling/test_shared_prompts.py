"""The choices of one call compute their prompt once, whatever happens to the first of them."""

import pytest

from lorafleet.kernels.layout import PAGE
from support.paged_rig import OVERFLOWS, PagedRig

PROMPT = [i % 499 for i in range(2005)]
ONCE = len(PROMPT) + 15 * (len(PROMPT) % PAGE)  # and each further choice's last page

each_mode = pytest.mark.parametrize(
    ("stages", "reuse", "scored"), [(1, True, None), (1, False, 0), (2, True, 0), (4, False, None)]
)


def sixteen(stages=1, reuse=True, scored=None, prompt=PROMPT, tokens=4, **sizes):
    sizes = {"pages": 400, "budget": 256, "lanes": 32, "longest": 2100} | sizes
    rig = PagedRig(stages=stages, reuse_prefixes=reuse, **sizes)
    asked = {"prompt": prompt, "tokens": tokens, "prompt_logprobs": scored}
    return rig, [rig.submit("a", **asked) for _ in range(16)]


@each_mode
@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_prompt_is_computed_once_but_for_its_last_page(stages, reuse, scored, lanes):
    rig, choices = sixteen(stages, reuse, scored, lanes=lanes)
    rig.drain(stages + 1)
    seen = rig.scheduler.counters()
    assert rig.computed.total() == ONCE == seen.prompt_tokens - seen.cached_tokens
    for choice in choices:
        rig.check(choice)


@each_mode
@pytest.mark.parametrize("after", [0, 4, 9])
def test_next_choice_carries_on_where_an_aborted_first_one_stopped(stages, reuse, scored, after):
    rig, (first, *others) = sixteen(stages, reuse, scored)
    for _ in range(after):
        rig.turn(stages + 1)
    rig.scheduler.abort(first)
    rig.drain(stages + 1)
    assert rig.computed.total() <= ONCE
    for choice in others:
        rig.check(choice)


@each_mode
def test_preempted_choices_do_not_compute_it_again(stages, reuse, scored):
    rig, choices = sixteen(stages, reuse, scored, tokens=60, pages=160)
    rig.drain(stages + 1)
    assert (preemptions := rig.scheduler.preemptions) > 0
    assert rig.computed.total() <= ONCE + preemptions * PAGE
    for choice in choices:
        rig.check(choice)


def test_pages_from_an_overflow_on_are_given_to_nobody():
    rig, choices = sixteen(prompt=[*PROMPT[:1900], OVERFLOWS, *PROMPT[:50]])
    sound = rig.submit("a", prompt=PROMPT)
    rig.drain()
    assert rig.failures == dict.fromkeys(choices, "non_finite_logits")
    assert not rig.spoilt_pages_on_offer()
    rig.check(sound)


def test_without_prefix_caching_a_later_call_shares_nothing():
    rig, _ = sixteen(reuse=False)
    rig.drain()
    later = [rig.submit("a", prompt=PROMPT) for _ in range(2)]
    rig.drain()
    assert [rig.computed[each] for each in later] == [len(PROMPT), len(PROMPT) % PAGE]


def test_other_tenants_and_other_adapters_share_nothing():
    rig = PagedRig(slots=2, pages=600, budget=256, longest=2100)
    askers = [("a", "t"), ("b", "t"), (None, "t"), (None, "u")]
    sent = [rig.submit(key, prompt=PROMPT, tenant=tenant) for key, tenant in askers]
    rig.drain()
    assert [rig.computed[each] for each in sent] == [len(PROMPT)] * 4
