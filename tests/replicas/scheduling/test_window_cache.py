"""Window pages at Gemma's sizes. The paged rig asserts that every window has its own tokens."""

import itertools

import pytest

from lorafleet.replicas.options import Window
from support.paged_rig import PagedRig
from support.rig import Clients, Rig, run

WINDOW, BUDGET = 1024, 2048
_tokens = itertools.count(1000)


def text(length):
    return list(itertools.islice(_tokens, length))


def sliding(kind=PagedRig, spare=0, stages=1, **more):
    """Its window pool has `spare` pages more than the least with which a pipeline starts."""
    window = Window(WINDOW, (stages + 1) * BUDGET)
    sizes = {"pages": 40_000, "longest": 110_000, "budget": BUDGET, "lanes": 64, "stages": stages}
    return kind(window=window, window_pages=window.least + spare + 1, **sizes | more)


def computed(rig, prompt, **more):
    rig.until_ended(sent := rig.submit(None, prompt=prompt, **more), depth=2)
    rig.check(sent)
    return rig.computed[sent]


@pytest.mark.parametrize("stages", [1, 4])
def test_long_prompt_runs_in_full_steps_on_a_few_windows_of_pages(stages):
    rig = sliding(Rig, stages=stages)
    sent = rig.submit(None, prompt=text(100_000), tokens=1)
    steps = [rig.turn(stages + 1) for _ in range(49)]
    assert [len(step.chunks[0].tokens) for step in steps] == [BUDGET] * 48 + [1696]
    assert len({page for step in steps for page in step.chunks[0].window_pages}) < 800
    rig.until_ended(sent)
    assert not rig.failures and rig.scheduler.counters().pages_held == 0


def test_next_turn_resumes_although_a_long_prompt_came_between():
    rig, first = sliding(spare=150), text(3003)
    assert computed(rig, first, tokens=200) == 3003
    answered = first + rig.answers["1"]
    computed(rig, text(20_000), tenant="other")
    assert computed(rig, answered + text(50)) == 3 + 50
    assert computed(rig, first[:-15] + text(100)) == 12 + 100  # its reasoning was left out


def test_system_prompt_is_kept_once_two_prompts_have_parted_there():
    rig, system = sliding(), text(2000)
    first, second, *later = (computed(rig, system + text(8000)) for _ in range(4))
    assert first == 10_000 and second > 8000 and later == [8000, 8000]


def test_system_prompt_is_reused_at_once_where_the_pool_has_room():
    rig, system = sliding(spare=400), text(2000)
    assert [computed(rig, system + text(8000)) for _ in range(2)] == [10_000, 8000]


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_share_one_window(reuse):
    rig, prompt = sliding(reuse_prefixes=reuse), text(4 * BUDGET + 9)
    sent = [rig.submit(None, prompt=prompt, tokens=40) for _ in range(32)]
    run(rig, 12)
    assert len(rig.scheduler.running) == 32
    rig.drain()
    assert [rig.computed[each] for each in sent] == [len(prompt)] + [9] * 31
    for each in sent:
        rig.check(each)


def test_requests_that_outgrow_the_pool_all_finish():
    rig = sliding()
    sent = [rig.submit(None, prompt=text(300), tokens=400) for _ in range(16)]
    rig.drain()
    assert rig.scheduler.preemptions
    for each in sent:
        rig.check(each)


@pytest.mark.parametrize(("length", "own_steps"), [(100, 1), (60_000, 211)])
def test_tenant_that_fills_the_window_pool_gives_way(length, own_steps):
    """Within 40 steps more than the prompt's own, in which late tokens count for eight."""
    rig = sliding(Rig, spare=600)
    hog = Clients(rig, 40, lambda: rig.submit(None, prompt=text(1100), tokens=5000, tenant="hog"))
    run(rig, 30, hog)
    seen = rig.scheduler.counters()
    assert seen.waiting and seen.pages_held > 0.9 * seen.pages
    sent = rig.submit(None, prompt=text(length), tenant="other")
    run(rig, 40 + own_steps, hog)
    assert sent in rig.ended and not rig.failures
