"""Images whose tokens see each other both ways. The rig asserts that no chunk ends inside one."""

import pytest

from lorafleet.replicas.messages import Task
from support.paged_rig import PagedRig
from support.rig import Clients, Rig, run

SIZES = {"pages": 40_000, "longest": 8192, "budget": 300, "lanes": 256, "reuse_prefixes": False}


def pictures(rig, count, size, **more):
    images = [(5 + i * (size + 2), 5 + i * (size + 2) + size) for i in range(count)]
    return rig.submit(None, images[-1][1] + 5, images=images, **more)


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("tenant", ["busy", "other"])
@pytest.mark.parametrize("size", [256, 300])
def test_image_gets_its_step_beside_decoding_and_other_prompts(stages, tenant, size):
    rig = Rig(stages=stages, tick=1, **SIZES)
    crowds = (
        Clients(rig, 200, lambda: rig.submit(None, tokens=4000, tenant="busy")),
        Clients(rig, 2, lambda: rig.submit(None, 60, tokens=1, tenant="reader")),
    )
    run(rig, 30, *crowds, depth=stages + 1)
    before, asked = crowds[0].tokens, pictures(rig, 3, size, tenant=tenant)
    run(rig, 45, *crowds, depth=stages + 1)
    assert asked in rig.first and asked not in rig.failures
    assert crowds[0].tokens - before > 45 * 25


def test_tenant_of_images_and_tenant_of_decoding_share_the_steps_evenly():
    rig = Rig(**SIZES | {"budget": 200})
    decoding = Clients(rig, 220, lambda: rig.submit(None, tokens=4000, tenant="a"))
    looking = Clients(rig, 4, lambda: pictures(rig, 10, 200, tenant="b", tokens=1))
    run(rig, 400, decoding, looking)
    assert 0.45 < decoding.tokens / (400 * 200) < 0.65
    assert sum(sent in rig.ended for sent in looking.sent) >= 12


@pytest.mark.parametrize("task", [Task.GENERATE, Task.PROBE])
def test_chunks_end_only_between_images(task):
    rig = Rig(**SIZES)
    pictures(rig, 2, 298, task=task)
    assert [len(rig.turn().chunks[0].tokens) for _ in range(4)] == [5, 300, 300, 3]


def test_request_may_start_inside_an_image_that_is_cached():
    rig = PagedRig(budget=48)
    for _ in range(2):
        rig.until_ended(sent := rig.submit(None, 44, images=[(2, 42)]))
        rig.check(sent)
    assert rig.computed[sent] == 12


def test_image_larger_than_a_step_fails_at_once_and_names_the_flag():
    rig = Rig(**SIZES)
    pictures(rig, 1, 301)
    [output] = rig.scheduler.outputs
    assert output.failure.code == "context_length_exceeded" and rig.scheduler.idle
    assert "301 tokens, and the server's --max-num-batched-tokens is 300" in output.failure.message
