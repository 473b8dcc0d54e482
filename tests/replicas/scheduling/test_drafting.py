"""Drafts cost a step little whatever the requests are, and one tenant's cost no other anything."""

from lorafleet.replicas.messages import Request, Sampling
from lorafleet.replicas.scheduling.drafting import Drafter, Habits
from support.paged_rig import PagedRig, answer
from support.rig import run


def right(request):
    return answer(request, request.sampling.max_tokens)[1]


def test_new_salts_wipe_out_no_other_tenants_habits():
    def ask(tenant, salt):
        return habits.of(Request("", tenant, [1], Sampling(), cache_salt=str(salt)))

    habits = Habits()
    kept, first = ask("quiet", 0), ask("salty", 0)
    latest = [ask("salty", salt) for salt in range(1, 3000)][-1]
    assert ask("quiet", 0) is kept and ask("salty", 2999) is latest and ask("salty", 0) is not first
    for tenant in range(3000):
        ask(str(tenant), 0)
    assert sum(map(len, habits._tenants.values())) == len(habits._tenants) == 1024


def test_a_full_batch_that_gains_room_does_not_go_over_its_answers_again(monkeypatch):
    rig = PagedRig(pages=2000, lanes=64, budget=512, longest=256, drafts=4)
    sent = [rig.submit(None, prompt=[i], tokens=200, predict=right) for i in range(64)]
    run(rig, 100, depth=1)
    extended, extend = [], Drafter.extend
    monkeypatch.setattr(Drafter, "extend", lambda *own: extended.append(extend(*own)))
    for request in sent[32:]:
        rig.scheduler.abort(request)
    before = rig.scheduler.counters()
    rig.turn()
    after = rig.scheduler.counters()
    assert sum(sequence.drafter is not None for sequence in rig.scheduler.running) == 8
    assert len(extended) <= after.generated_tokens - before.generated_tokens
    assert before.draft_tokens == 0 < after.accepted_drafts == after.draft_tokens
    rig.drain()
    for request in sent[:32]:
        rig.check(request)


def test_each_token_says_for_itself_whether_it_was_predicted():
    """The router stops counting at a stop string, which may come before a step's last token."""
    rig, heard = PagedRig(drafts=4), []
    rig.hear = heard.append
    rig.submit(None, tokens=9, predict=lambda request: [*right(request)[:4], 1, 1])
    run(rig, 2, depth=1)
    assert [output.predicted for output in heard] == [None, (1, 0), (1, 0), (1, 0), (0, 1)]
